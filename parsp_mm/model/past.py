"""The keys and values of a tree's earlier passes, as [1, heads, tokens, width] for each attention module."""

import torch
from torch import Tensor, nn

GROWTH = 1.25


class Past:
    """It grows in place, since copying all of it in each pass would cost the square of the tokens."""

    def __init__(self) -> None:
        self.buffers: dict[nn.Module, list[Tensor]] = {}
        self._sizes: dict[nn.Module, int] = {}
        self._reserved = 0

    def reserve(self, tokens: int) -> None:
        """So many more are to come."""
        self._reserved = max(self._sizes.values(), default=0) + tokens

    def before(self, module: nn.Module, *new: Tensor) -> list[Tensor]:
        """Adds a pass's keys and values, and returns them after those of all earlier ones."""
        start = self._sizes.get(module, 0)
        end = self._sizes[module] = start + new[0].shape[2]
        # By token first, as attention gathers them.
        added = [one[0].transpose(0, 1) for one in new]
        buffers = self.buffers.setdefault(module, [one[:0] for one in added])
        for at, one in enumerate(added):
            if len(buffers[at]) < end:
                larger = one.new_empty(self._reserved if end <= self._reserved else int(GROWTH * end), *one.shape[1:])
                larger[:start] = buffers[at][:start]
                buffers[at] = larger
            buffers[at][start:end] = one
        return [one[:end].transpose(0, 1)[None] for one in buffers]


class Chosen(Past):
    """Some tokens of another. A pass adds nothing to it, so checkpointing can run a layer twice."""

    def __init__(self, past: Past, tokens: Tensor) -> None:
        super().__init__()
        self.buffers, self._tokens = past.buffers, tokens

    def before(self, module: nn.Module, *new: Tensor) -> list[Tensor]:
        if module not in self.buffers:
            return list(new)
        old = [one.index_select(0, self._tokens.to(one.device)) for one in self.buffers[module]]
        return [
            torch.cat([kept, own[0].transpose(0, 1)]).transpose(0, 1)[None] for kept, own in zip(old, new, strict=True)
        ]
