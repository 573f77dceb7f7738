"""Merged LoRA that is held to the model before the task, on text which that model writes. It stores no rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from parsp_mm.errors import require, require_positive
from parsp_mm.methods.baselines.lora import Lora, LoraUpdate
from parsp_mm.methods.method import Lesson
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.own_text import own_conversations
from parsp_mm.protection.drift import divergence, likeliest
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method


@register_method("kl-lora")
@dataclass(frozen=True, kw_only=True)
class KlLora(Lora):
    """Merged LoRA with a KL loss on conversations that the model writes before each task."""

    samples: int = 48
    """Conversations written before each task."""
    samples_per_step: int = 2
    """How many of them each step sees."""
    kl_weight: float = 1.0
    """Of that loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "samples", "samples_per_step", "kl_weight")

    def check(self, backbone: Backbone) -> None:
        super().check(backbone)
        require(not backbone.task_heads, "kl-lora needs a model that writes text")

    def begin(self, lesson: Lesson) -> Update:
        written = own_conversations(lesson.adapter, self.samples, lesson.seed)
        return _HeldUpdate(self, lesson.adapter, [lesson.adapter.encode(one) for one in written])


class _HeldUpdate(LoraUpdate):
    _settings: KlLora

    def __init__(self, settings: KlLora, backbone: Backbone, rows: list[Encoded]) -> None:
        super().__init__(settings, backbone)
        sizes = [len(row.targets) for row in rows]
        self._backbone, self._rows = backbone, rows
        self._before = [whole.split(sizes) for whole in likeliest(backbone, rows)]

    def penalty(self) -> Tensor:
        drawn, backbone = torch.randperm(len(self._rows))[: self._settings.samples_per_step].tolist(), self._backbone
        tokens, before = (torch.cat([parts[at] for at in drawn]).to(backbone.device) for parts in self._before)
        with backbone.mixing_types(), backbone.batch([self._rows[at] for at in drawn]) as batch:
            chances = backbone.logits(batch.inputs, batch.answer_positions).log_softmax(dim=1)
        return self._settings.kl_weight * divergence(before, chances.gather(1, tokens)).mean()
