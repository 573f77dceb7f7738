"""Go back in a run's history."""

import torch

from parsp_mm.console import notice
from parsp_mm.methods.method import make_method
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.restoring import apply_updates, limit_rows
from parsp_mm.store.undoing import steps_to_keep, truncate
from parsp_mm.training.course import Course


def undo(course: Course, to: str | None) -> None:
    """Take back the last task or anchor, or all after this one. If it fails, nothing has changed."""
    course.require_untouched()
    undone = truncate(run := course.run.copy(), steps_to_keep(course.run, to))
    (earlier := built_anew(run, course)).mend_memory()
    take_over(course, earlier)
    notice(f"Taken back: {', '.join(step.name for step in undone if not step.is_default) or 'the default anchor'}")


def built_anew(run: RunFolder, like: Course) -> Course:
    """On a second copy of the base model, since subtracting an update would not give the same bits."""
    apply_updates(run, backbone := like.load_base(), len(run.record.tasks))
    limit_rows(backbone, run.record.setup.max_tokens)
    course = Course(backbone, make_method(run.record.setup.method), run)
    course.scorer.known, course.workspace = dict(like.scorer.known), like.workspace
    return course


def take_over(course: Course, other: Course) -> None:
    """In place, since the user holds the model."""
    if (heads := course.backbone.task_heads) and other.backbone.task_heads:
        heads.put(other.backbone.task_heads.classes, other.backbone.task_heads.values())
    with torch.no_grad():
        for key, weight in course.backbone.weights.items():
            weight.put(..., other.backbone.weights[key].values)
            weight.remainder = other.backbone.weights[key].remainder
    for step in course.record.steps:
        if not other.record.has_entry(step.name):
            course.scorer.known.pop(step.name, None)
    course.run = course.scorer.run = other.run
    course.method = other.method
    limit_rows(course.backbone, other.record.setup.max_tokens)
