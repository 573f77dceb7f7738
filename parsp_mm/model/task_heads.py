"""One head per task, as further rows of a classifier's last layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.errors import ParspError, require

Classes = tuple[str, ...]


class TaskHeads:
    """A head is known by its classes. The checkpoint's own rows stay in front of them, unchanged."""

    def __init__(self, layer: nn.Linear, config: Any) -> None:
        self.layer = layer
        self.classes: list[Classes] = []
        self.asked: int | None = None
        """The head of the batch that is running, for a method that needs the task id."""
        self._config = config
        self._own_names = [str(config.id2label.get(row, row)) for row in range(layer.out_features)]

    @property
    def names(self) -> list[str]:
        return [*self._own_names, *(name for classes in self.classes for name in classes)]

    def first_row(self, head: int) -> int:
        return len(self._own_names) + sum(map(len, self.classes[:head]))

    def find(self, classes: Classes) -> int | None:
        """The head of just these classes, or else the newest that has them all."""
        if classes in self.classes:
            return self.classes.index(classes)
        having = [head for head, own in enumerate(self.classes) if classes and set(classes) <= set(own)]
        return max(having, default=None)

    def rows_for(self, classes: Classes) -> range:
        """The rows that compete. Without classes, those of all tasks."""
        if (head := self.find(classes)) is not None:
            return range(self.first_row(head), self.first_row(head + 1))
        if not classes:
            return range(len(self._own_names) if self.classes else 0, self.layer.out_features)
        if not set(classes) <= set(self._own_names):
            raise ParspError(f"no head has the classes {', '.join(classes[:20])}: a task must learn them first")
        return range(len(self._own_names))

    def values(self) -> Tensor:
        """The tasks' rows in fp32, with the bias as a last column."""
        whole = torch.cat([self.layer.weight.detach(), self.layer.bias.detach()[:, None]], dim=1)
        return whole[len(self._own_names) :].to("cpu", torch.float32, copy=True)

    def put(self, classes: Sequence[Classes], values: Tensor) -> None:
        layer, own = self.layer, len(self._own_names)
        shape = (sum(map(len, classes)), layer.in_features + 1)
        require(values.shape == shape, f"the stored heads have shape {tuple(values.shape)}, not {shape}")
        for name, added in (("weight", values[:, :-1]), ("bias", values[:, -1])):
            old = getattr(layer, name)
            setattr(layer, name, nn.Parameter(torch.cat([old.detach()[:own], added.to(old)]), old.requires_grad))
        self.classes, layer.out_features = list(classes), len(layer.weight)
        self._config.id2label, self._config.label2id = dict(enumerate(self.names)), None

    @contextmanager
    def replaced(self, classes: Sequence[Classes], values: Tensor, *, keep: bool) -> Iterator[None]:
        """The old heads come back if the block fails or `keep` is off."""
        before, finished = (self.classes, self.values()), False
        try:
            self.put(classes, values)
            yield
            finished = True
        finally:
            if not (finished and keep):
                self.put(*before)


def nearest_mean_head(features: Tensor, targets: Tensor, count: int) -> Tensor:
    """A head that picks the nearest class mean, with logits of unit spread. Attribution needs one to look through."""
    centre = features.mean(dim=0)
    members = nn.functional.one_hot(targets, count).to(features)
    means = members.T @ (features - centre) / members.sum(dim=0).clamp(min=1)[:, None]
    head = torch.cat([means, (-means @ centre - means.square().sum(dim=1) / 2)[:, None]], dim=1)
    spread = ((features - centre) @ means.T).square().mean().sqrt()
    return head / spread if spread > 0 else torch.zeros_like(head)
