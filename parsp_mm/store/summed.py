"""The changed weights after some task, so that a long run opens without adding up all its updates again."""

from collections.abc import Sequence

from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import keys_of
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import SUMMED, Learned, summed_file, update_file

# Updates to fewer entries than this are added up in a few seconds.
FEWEST_ENTRIES = 4e8


def last_summed(run: RunFolder, stage: int) -> int:
    """The latest stage up to that one whose weights are stored, or 0."""
    return max((one for one in range(1, stage + 1) if run.has(summed_file(one))), default=0)


def resume_summed(run: RunFolder, backbone: Backbone, stage: int) -> int:
    """Returns how many tasks the weights then have. A damaged file only costs time."""
    if not (found := last_summed(run, stage)) or not run.can_read(file := summed_file(found)):
        return 0
    backbone.keep_remainders()
    for key, total in run.tensors(file).items():
        weight = backbone.weights[key]
        weight.set_total(total.to(weight.parameter.device))
    return found


def keep_summed(run: RunFolder, backbone: Backbone) -> None:
    """Once the updates since the last ones take longer to add than these take to read."""
    tasks, weights = run.record.tasks, backbone.weights
    if not tasks or tasks[-1].was_rounded:
        return
    done = last_summed(run, len(tasks))
    later = _changed_keys(run, tasks[done:])
    if sum(weights[key].shape.numel() for key in later) < max(FEWEST_ENTRIES, backbone.size / 2):
        return
    has_earlier = done and run.can_read(earlier := summed_file(done))
    keys = {*later, *(run.tensor_names(earlier) if has_earlier else _changed_keys(run, tasks[:done]))}
    # In fp32, more would outgrow the model.
    if sum(weights[key].shape.numel() for key in keys) <= backbone.size / 2:
        for name in run.names_in(SUMMED):
            run.discard(name)
        run.add(summed_file(len(tasks)), {key: weights[key].total(weights[key].parameter.device).cpu() for key in keys})


def _changed_keys(run: RunFolder, tasks: Sequence[Learned]) -> list[str]:
    return [key for task in tasks for key in keys_of(run.tensor_names(update_file(task.stage)))]
