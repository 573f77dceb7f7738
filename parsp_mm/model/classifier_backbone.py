"""The backbone of an image classifier: a row is a picture, and its one target a class of its task's head."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parsp_mm.console import without_library_bars
from parsp_mm.data.examples import Example
from parsp_mm.data.media.cache import content_key
from parsp_mm.data.media.images import image_file, load_image
from parsp_mm.data.metric import Prediction
from parsp_mm.errors import ParspError, require, unknown
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, Medium, Span, plan_passes
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.lens import Lens
from parsp_mm.model.task_heads import TaskHeads, nearest_mean_head
from parsp_mm.model.weights import Kernel, Weight

PIXEL_CACHE_BYTES = 2**30
WITH_RUNNING_STATISTICS = (nn.modules.batchnorm._BatchNorm, nn.modules.instancenorm._InstanceNorm)


class ClassifierBackbone(Backbone):
    """Every plain convolution and linear layer but the head is a matrix."""

    task_heads: TaskHeads

    def _find_parts(self) -> None:
        self.decoder_module = self._from_model("decoder") or self.model
        self.head_module = self._from_model("head")
        if not isinstance(self.head_module, nn.Linear) or self.head_module.bias is None:
            raise AdapterError("`head`", "it must name a linear layer with a bias that gives the logits", self.model)
        self.task_heads = TaskHeads(self.head_module, self.model.config)
        self.layouts, self.blocks = [], []
        if self.has_units:
            self._find_layers()
        else:
            self.size = sum(matrix.rows * matrix.columns for matrix in self.matrices)

    @cached_property
    def matrices(self) -> list[Matrix]:
        found = {matrix.module: matrix for block in self.blocks for matrix in block.matrices}
        for path, module in self.decoder_module.named_modules():
            # Not subclasses, which may pad or standardise in ways that a patch does not show.
            is_kernel = type(module) is nn.Conv2d and module.groups == 1
            if (is_kernel or type(module) is nn.Linear) and module not in found and module is not self.head_module:
                weight = Kernel(module.weight) if is_kernel else Weight(module.weight)
                found[module] = Matrix(f"{len(self.layouts)}.{path}", f"{len(self.layouts)}.{path}", module, weight)
        return list(found.values())

    @property
    def unprotectable(self) -> list[str]:
        """Grouped and other convolutions that are not one matrix over patches."""
        known = {matrix.module for matrix in self.matrices}
        modules = self.decoder_module.named_modules()
        return [path for path, one in modules if isinstance(one, nn.modules.conv._ConvNd) and one not in known]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        found = {matrix.key: matrix.weight for matrix in self.matrices}
        seen = {id(weight.parameter) for weight in found.values()} | set(map(id, self.head_module.parameters()))
        others = self.decoder_module.named_parameters(prefix="decoder")
        return found | {name: Weight(parameter) for name, parameter in others if id(parameter) not in seen}

    def set_training(self, mode: bool) -> None:
        """Running statistics never move: they would change every old task, and no null space could prevent it."""
        super().set_training(mode)
        for module in self.decoder_module.modules():
            if isinstance(module, WITH_RUNNING_STATISTICS):
                module.eval()

    def encode(self, example: Example, max_text_tokens: int | None = None, cut: str = "middle") -> Encoded:
        where, classes = example.origin or "the prompt", tuple(sorted(set(example.choices)))
        if example.image is None or example.audio or example.request in ("box", "affordance"):
            raise ParspError(f"{where}: a classifier takes one image and answers with its class")
        if classes and example.answer and example.answer not in classes:
            raise ParspError(f"{where}: {unknown('class', example.answer, classes)}")
        target = classes.index(example.answer) if example.answer in classes else 0
        medium = Medium("image", str(example.image), content_key(example.image))
        span = Span(medium, tuple(range(self.positions)))
        return Encoded.of((medium.symbol,) * self.positions, (target,), media=(span,), classes=classes)

    def windows(
        self, example: Example, max_text_tokens: int | None = None, cut: str = "middle", *, thinks: bool = False
    ) -> list[Encoded]:
        return [self.encode(example)]

    def read(self, example: Example, text: str) -> Prediction:
        return Prediction(text=text)

    def render(self, example: Example) -> str:
        return "A classifier reads the picture alone."

    @contextmanager
    def batch(self, rows: Sequence[Encoded], *, plain: bool = False) -> Iterator[Batch]:
        heads, names = self.task_heads, self.task_heads.names
        spans = {classes: heads.rows_for(classes) for classes in {row.classes for row in rows}}
        placed = []
        for row in rows:
            span = spans[row.classes]
            target = names.index(row.classes[row.targets[0]], span.start) if row.classes else span.start
            placed.append(replace(row, tokens=(*row.inputs, target)))
        pixels = torch.stack([self._pixels(row.media[0].medium) for row in rows])
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        barred = torch.stack([self._barred(spans[row.classes]) for row in rows])
        heads.asked = heads.find(rows[0].classes) if len(spans) == 1 else None
        # The answer's position comes last, as it does in a row of text.
        order = torch.arange(self.positions).roll(-1)
        places = [order + number * self.positions for number in range(len(rows))]
        yield Batch(placed, {"pixel_values": pixels.to(self.device, self.dtype), "barred": barred}, places)

    def logits(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=inputs["pixel_values"]).logits
        barred: Tensor = inputs["barred"]
        return logits.float() + barred.to(logits.device)

    def lens_for(self, row: Encoded) -> Lens:
        lens = self.lens()
        return replace(lens, offset=lens.offset + self._barred(self.task_heads.rows_for(row.classes)).to(self.device))

    @torch.no_grad()
    def classify(self, rows: Sequence[Encoded]) -> list[tuple[str, float]]:
        """Each row's class, with its probability."""
        require(self.head_module.out_features > 0, "this model has no head yet: a task must learn one first")
        with self.batch(rows) as batch:
            chances, chosen = self.logits(batch.inputs, batch.answer_positions).softmax(dim=1).max(dim=1)
        names = self.task_heads.names
        return [(names[row], chance) for row, chance in zip(chosen.tolist(), chances.tolist(), strict=True)]

    @torch.no_grad()
    def starting_head(self, rows: Sequence[Encoded]) -> Tensor:
        features: list[Tensor] = []
        passes = plan_passes(rows)
        with self.evaluating(), self.head_module.register_forward_pre_hook(lambda _, args: features.append(args[0])):
            for group in passes:
                with self.batch([replace(rows[index], classes=()) for index in group]) as batch:
                    self.logits(batch.inputs, batch.answer_positions)
        targets = torch.tensor([rows[index].targets[0] for group in passes for index in group])
        return nearest_mean_head(torch.cat(features).to("cpu", torch.float32), targets, len(rows[0].classes))

    def probe_rows(self) -> list[Encoded]:
        from PIL import Image

        noise = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), dtype=np.uint8)
        return [self.encode(Example("", image=image_file(Image.fromarray(one)))) for one in noise]

    def save(self, folder: Path) -> None:
        with without_library_bars():
            self.model.save_pretrained(folder, **self.checkpoint_options())
        if self.saves_processor:
            self.processor.save_pretrained(folder)

    @property
    def encoding_key(self) -> tuple[object, ...]:
        return type(self.adapter), self.positions

    @property
    def is_tied(self) -> bool:
        return False

    def _barred(self, span: range) -> Tensor:
        barred = torch.full((self.head_module.out_features,), -torch.inf)
        barred[span.start : span.stop] = 0
        return barred

    @cached_property
    def _pixels(self) -> Any:
        """Decoding a small picture takes longer than a small network's step on it."""

        def read(medium: Medium) -> Tensor:
            return torch.as_tensor(self.processor(load_image(medium.path), return_tensors="pt")["pixel_values"][0])

        medium = self.probe_rows()[0].media[0].medium
        return lru_cache(maxsize=PIXEL_CACHE_BYTES // read(medium).nbytes)(read)
