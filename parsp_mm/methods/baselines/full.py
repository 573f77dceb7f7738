"""Full fine-tuning."""

from dataclasses import dataclass

from parsp_mm.methods.method import Lesson, Method
from parsp_mm.protection.updates import DirectUpdate, Update
from parsp_mm.registry import register_method


@register_method("full")
@dataclass(frozen=True, kw_only=True)
class Full(Method):
    """Every weight of the decoder and the head. Of an encoder, only the linear layers, and only on request."""

    reference_lr = 3e-5
    lr_exponent = 0.25
    takes_encoders = True

    def begin(self, lesson: Lesson) -> Update:
        return DirectUpdate(lesson.adapter, lesson.adapter.weights)
