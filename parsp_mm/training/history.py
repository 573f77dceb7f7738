"""Go back in a run's history."""

import torch

from parsp_mm.console import notice
from parsp_mm.store.restoring import apply_updates
from parsp_mm.store.undoing import stage_to_return_to, truncate
from parsp_mm.training.course import Course


def undo(course: Course, task: str | None) -> None:
    """Take back the last task, or all after this one. If it fails, nothing has changed."""
    course.require_untouched()
    stage = stage_to_return_to(course.run, task)
    undone = [entry.name for entry in course.record.entries if entry.stage > stage]
    truncate(run := course.run.copy(), stage)
    # Subtracting an update would not give the same bits.
    apply_updates(run, backbone := course.load_base(), stage)
    earlier = Course(backbone, course.method, run)
    earlier.scorer.known = course.scorer.known
    earlier.mend_memory()
    if (heads := course.backbone.task_heads) and backbone.task_heads:
        heads.put(backbone.task_heads.classes, backbone.task_heads.values())
    with torch.no_grad():
        for key, weight in course.backbone.weights.items():
            weight.put(..., backbone.weights[key].values)
            weight.remainder = backbone.weights[key].remainder
    course.run = course.scorer.run = run
    for name in undone:
        course.scorer.known.pop(name, None)
    notice(f"Taken back: {', '.join(undone)}")
