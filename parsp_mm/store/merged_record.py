"""The record of a merge: whether runs fit together, and their steps as those of one run."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from parsp_mm.errors import ParspError, require
from parsp_mm.methods.method import Method, make_method
from parsp_mm.protection.moments import Moments
from parsp_mm.store.folder import RunFolder, require_begun
from parsp_mm.store.parts import common_steps, identity, keep_part
from parsp_mm.store.record import (
    BASE_ANSWERS,
    STARTING_ADAPTER,
    Entry,
    Learned,
    Merge,
    Record,
    labels_file,
    replay_file,
    spill_over_file,
    update_file,
)
from parsp_mm.store.restoring import require_consent

TOO_LONG_TO_SHOW = 60


def require_mergeable(runs: Sequence[RunFolder], trust_code: bool) -> None:
    """All that the records and checksums can tell."""
    require(len(runs) > 1, "a merge takes at least two runs")
    for run in runs:
        require_begun(run)
        require_consent(run.record.setup.method["name"], trust_code)
        require_merging_method(make_method(run.record.setup.method), _called(run))
        lost = [name for name in run.damaged() if not name.startswith("memory-")]
        require(not lost, f"{_called(run)}: {', '.join(lost)} missing or changed; restore from a copy")
        first, own = _foundation(runs[0].record), _foundation(run.record)
        for what in (what for what in own if own[what] != first[what]):
            values = f" ({first[what]!r} and {own[what]!r})"
            shown = values if len(values) < TOO_LONG_TO_SHOW else ""
            raise ParspError(f"{_called(runs[0])} and {_called(run)} cannot be merged: they differ in {what}{shown}")


def require_merging_method(method: Method, whose: str) -> None:
    require(
        isinstance(method.new_memory(), Moments),
        f"{whose} cannot be merged. Updates are weighed by the moments of their tasks' inputs, "
        "which only parsp with projection: damped remembers.",
    )


def _foundation(record: Record) -> dict[str, Any]:
    """What must be alike for one model to answer as each of the runs does. The most telling come first."""
    setup = record.setup
    return {
        "dtype": setup.dtype,
        "quantization": setup.quantization,
        "their base models' weights": record.base.fingerprint,
        "their tokenizers": record.base.tokenizer,
        "their chat templates": setup.chat_template,
        "how their releases cut a prompt from its template": setup.prompt_rule,
        **{key: getattr(setup, key) for key in ("template_options", "system", "adapter", "wording", "processor")},
        **{f"method.{key}": setup.method[key] for key in make_method(setup.method).fixed_keys},
    }


def _called(run: RunFolder) -> str:
    return str(run.path or f"the run of {', '.join(task.name for task in run.record.tasks) or 'no task'}")


def own_steps(parts: Sequence[RunFolder]) -> list[list[Entry]]:
    """For each run, the steps that none before it has."""
    seen: dict[str, Entry] = {}
    found = []
    for at, part in enumerate(parts):
        later = part.record.steps[len(common_steps(parts[at - 1], part)) if at else 0 :]
        for step in (step for step in later if step.name in seen):
            require(
                not isinstance(step, Learned) and identity(step) == identity(seen[step.name]),
                f"two of the runs have a task or anchor named '{step.name}', which they did not come by together. "
                "Take it out of one with `parsp forget`, or teach it under another name.",
            )
        found.append([step for step in later if step.name not in seen])
        seen |= {step.name: step for step in found[-1]}
    return found


def joined_run(parts: Sequence[RunFolder]) -> RunFolder:
    """Its tasks have no updates yet, and it has no memory. A stage has the scores that it had in its own run."""
    first, steps = parts[0].record, own_steps(parts)
    record = Record(setup=deepcopy(first.setup), base=first.base, first_settings=first.first_settings, has_begun=True)
    run, last_scores = RunFolder(record), {}
    for part, own in zip(parts, steps, strict=True):
        run.borrow_scores(0, part, 0, [step.name for step in own])
        for step in own:
            _add_step(run, part, step)
            last_scores[step.name] = part.record.scores[-1].get(step.name)
        for name in (BASE_ANSWERS, STARTING_ADAPTER):
            if part.has(name) and not run.has(name):
                run.borrow(name, part, name)
    kept = {keep_part(run, part): [step.name for step in part.record.steps] for part in parts}
    record.merge = Merge(steps=len(record.steps), parts=kept, scores_apart=last_scores)
    return run


def _add_step(run: RunFolder, part: RunFolder, step: Entry) -> None:
    record = run.record
    if not isinstance(step, Learned):
        record.anchors.append(replace(deepcopy(step), stage=step.stage and len(record.tasks)))
        return run.borrow_scores(record.anchors[-1].stage, part, step.stage, [step.name])
    stage = len(record.tasks) + 1
    untouched: dict[str, Any] = {"fingerprint": record.base.fingerprint, "delta_norm": 0.0, "was_rounded": False}
    untouched |= {"disturbance": {}, "residual_bound": None, "scores_before": {}}
    record.tasks.append(replace(deepcopy(step), stage=stage, **untouched))
    record.scores.append({})
    record.predictions.append({})
    run.borrow_scores(stage, part, step.stage, list(part.record.scores[step.stage]))
    run.add(update_file(stage), {})
    for file in (labels_file, spill_over_file, replay_file):
        if part.has(file(step.stage)):
            run.borrow(file(stage), part, file(step.stage))
