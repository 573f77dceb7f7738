"""Go back in a run's history."""

import torch

from parsp_mm.console import notice
from parsp_mm.methods.method import make_method
from parsp_mm.store.restoring import apply_updates, limit_rows
from parsp_mm.store.undoing import steps_to_keep, truncate
from parsp_mm.training.course import Course


def undo(course: Course, to: str | None) -> None:
    """Take back the last task or anchor, or all after this one. If it fails, nothing has changed."""
    course.require_untouched()
    undone = truncate(run := course.run.copy(), steps_to_keep(course.run, to))
    # Subtracting an update would not give the same bits.
    apply_updates(run, backbone := course.load_base(), len(run.record.tasks))
    earlier = Course(backbone, make_method(run.record.setup.method), run)
    earlier.scorer.known = course.scorer.known
    earlier.mend_memory()
    if (heads := course.backbone.task_heads) and backbone.task_heads:
        heads.put(backbone.task_heads.classes, backbone.task_heads.values())
    with torch.no_grad():
        for key, weight in course.backbone.weights.items():
            weight.put(..., backbone.weights[key].values)
            weight.remainder = backbone.weights[key].remainder
    course.run = course.scorer.run = run
    course.method = earlier.method
    limit_rows(course.backbone, run.record.setup.max_tokens)
    for step in undone:
        course.scorer.known.pop(step.name, None)
    notice(f"Taken back: {', '.join(step.name for step in undone if not step.is_default) or 'the default anchor'}")
