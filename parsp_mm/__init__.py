"""Teach a pretrained model one task after another without forgetting.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from parsp_mm.data.examples import Example, Source
from parsp_mm.data.media.boxes import Convention
from parsp_mm.data.metric import Metric, Prediction
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError
from parsp_mm.registry import register_adapter, register_format, register_method, register_metric, register_section

if TYPE_CHECKING:
    from parsp_mm.methods.method import Lesson, Method
    from parsp_mm.model.adapter import Adapter, ClassifierAdapter
    from parsp_mm.model.speech_adapter import SpeechAdapter
    from parsp_mm.model.vision_adapter import VisionAdapter
    from parsp_mm.protection.updates import DirectUpdate
    from parsp_mm.section import Section, Table
    from parsp_mm.training.checks.check import check_adapter
    from parsp_mm.training.learner import Learner

__all__ = [
    "Adapter",
    "ClassifierAdapter",
    "Convention",
    "DirectUpdate",
    "Example",
    "Learner",
    "Lesson",
    "Method",
    "Metric",
    "ParspError",
    "Prediction",
    "Section",
    "Source",
    "SpeechAdapter",
    "Table",
    "Task",
    "VisionAdapter",
    "check_adapter",
    "register_adapter",
    "register_format",
    "register_method",
    "register_metric",
    "register_section",
]

_HOMES = {
    "Adapter": "model.adapter",
    "ClassifierAdapter": "model.adapter",
    "DirectUpdate": "protection.updates",
    "Learner": "training.learner",
    "Lesson": "methods.method",
    "Method": "methods.method",
    "Section": "section",
    "SpeechAdapter": "model.speech_adapter",
    "Table": "section",
    "VisionAdapter": "model.vision_adapter",
    "check_adapter": "training.checks.check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'parsp_mm' has no attribute {name!r}")
    return getattr(import_module(f"parsp_mm.{_HOMES[name]}"), name)
