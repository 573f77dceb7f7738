"""Teach a pretrained model one task after another without forgetting.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from parsp_mm.data import Example, Source
from parsp_mm.errors import ParspError
from parsp_mm.media.boxes import Convention
from parsp_mm.metric import Metric, Prediction
from parsp_mm.registry import register_adapter, register_format, register_method, register_metric, register_section
from parsp_mm.task import Task

if TYPE_CHECKING:
    from parsp_mm.backbone.adapter import Adapter
    from parsp_mm.backbone.check import check_adapter
    from parsp_mm.backbone.classifier_adapter import ClassifierAdapter
    from parsp_mm.backbone.speech_adapter import SpeechAdapter
    from parsp_mm.backbone.vision_adapter import VisionAdapter
    from parsp_mm.learner import Learner
    from parsp_mm.method import Lesson, Method
    from parsp_mm.protection.updates import DirectUpdate
    from parsp_mm.report.section import Section, Table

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
    "Adapter": "backbone.adapter",
    "ClassifierAdapter": "backbone.classifier_adapter",
    "DirectUpdate": "protection.updates",
    "Learner": "learner",
    "Lesson": "method",
    "Method": "method",
    "Section": "report.section",
    "SpeechAdapter": "backbone.speech_adapter",
    "Table": "report.section",
    "VisionAdapter": "backbone.vision_adapter",
    "check_adapter": "backbone.check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'parsp_mm' has no attribute {name!r}")
    return getattr(import_module(f"parsp_mm.{_HOMES[name]}"), name)
