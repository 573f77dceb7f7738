"""What a run learned, what it lost and what it did not measure, in sentences. Each is said once."""

from collections.abc import Sequence
from typing import Any

from parsp_mm.console import quoted
from parsp_mm.report.merges import conflict_notes
from parsp_mm.report.summary import MOST_COLUMNS
from parsp_mm.report.tables import shown
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Entry, Record

MOST_NAMED, MOST_LOSSES = 10, 5
NOTABLE_POINTS = 3.0
"""For a loss or an error rate, in per cent of what it was."""


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def label_notes(run: RunFolder) -> list[str]:
    """Weakest first. Of a long run, only the last task and the last ones with a label that is never given."""
    notes, tasks = [], run.record.tasks
    for task in tasks:
        labels = sorted(run.labels(task), key=lambda one: (one["is_given"], one["score"]))
        if labels and (len(tasks) <= MOST_COLUMNS or task is tasks[-1] or not labels[0]["is_given"]):
            parts = [
                f"{one['label']} {shown(one['score'])} ({one['rows']}{'' if one['is_given'] else ', never given'})"
                for one in labels
            ]
            notes.append(f"{task.name}, training rows by label: {_listed(parts)}.")
    return notes[-MOST_COLUMNS:]


def never_given_notes(run: RunFolder) -> list[str]:
    """Of the last tasks that have such labels. The others are only named."""
    missing = {
        task.name: labels
        for task in run.record.tasks
        if (labels := [one["label"] for one in run.labels(task) if not one["is_given"]])
    }
    earlier, last = list(missing)[:-MOST_LOSSES], list(missing)[-MOST_LOSSES:]
    notes = [f"{name} never gives: {_listed(missing[name])}." for name in last]
    return notes + ([f"Earlier tasks with a label that is never given: {_listed(earlier)}."] if earlier else [])


def weak_notes(record: Record) -> list[str]:
    """Only by accuracy, since under partial credit a task can be learned with a low score."""
    scores = {task.name: task.train_score or 0.0 for task in record.tasks if task.train_metric == "accuracy"}
    weak = [f"{name} ({shown(scores[name])})" for name in sorted(scores, key=scores.__getitem__) if scores[name] < 50]
    return [f"Not learned, with most training rows wrong: {_listed(weak)}."] if weak else []


def loss_notes(run: RunFolder) -> list[str]:
    """The largest losses on test rows, each with an answer that changed."""
    record = run.record
    lost = {entry.name: _lost(record, entry) for entry in record.entries if entry.name not in record.superseded}
    worst = sorted(
        (one for one in record.entries if lost.get(one.name, 0) >= NOTABLE_POINTS), key=lambda one: -lost[one.name]
    )
    notes = [_loss_note(run, entry) for entry in worst[:MOST_LOSSES]]
    if others := [entry.name for entry in worst[MOST_LOSSES:]]:
        notes.append(f"Less was lost of {_listed(others)}.")
    return notes


def _lost(record: Record, entry: Entry) -> float:
    before, now = record.first_score(entry), record.scores[-1].get(entry.name)
    if before is None or now is None:
        return 0.0
    return 100 * (now - before) / max(before, 1.0) if entry.is_loss else before - now


def _loss_note(run: RunFolder, entry: Entry) -> str:
    before, now = shown(run.record.first_score(entry)), shown(run.record.scores[-1][entry.name])
    note = f"Lost: {entry.name} went from {before} to {now}."
    pairs = zip(run.predictions(entry.stage, entry.name), run.predictions(-1, entry.name), strict=False)

    def fall(pair: tuple[dict[str, Any], dict[str, Any]]) -> float:
        return float(pair[0]["score"] - pair[1]["score"]) * (-1 if entry.is_loss else 1)

    worse = [pair for pair in pairs if pair[1]["weight"] and pair[1]["prediction"] is not None and fall(pair) > 0]
    if not worse:
        return note
    first, last = max(worse, key=fall)
    return (
        f"{note} Test rows that got worse: {len(worse)}. {quoted(first.get('prompt') or first.get('text'))} was "
        f"answered {quoted(first['prediction'])}, and now {quoted(last['prediction'])}."
    )


def spill_over_notes(run: RunFolder) -> list[str]:
    """Of the last tasks that have any."""
    notes = []
    for task in run.record.tasks:
        asked = run.spill_over(task)
        if spilled := [row for row in asked if row["has_spilled"]]:
            request, before, after = (quoted(spilled[0][key]) for key in ("request", "before", "after"))
            notes.append(
                f"Spill-over: {len(spilled)} of {len(asked)} model-written requests that only resemble {task.name} got "
                f"its answers. {request} was answered {before}, and then {after}."
            )
    return notes[-MOST_LOSSES:]


def overruled_notes(record: Record) -> list[str]:
    return [
        f"After {task.name}, the overruled answer was still given to {task.still_overruled or 'none'} of the "
        f"{task.overruled_rows} rows that got it before."
        for task in record.tasks
        if task.overruled_rows
    ]


def correction_notes(record: Record) -> list[str]:
    return [
        f"{task.name} overrules all test rows of {name}, which AP, FP and Forget therefore leave out."
        if name in task.supersedes
        else f"{task.name} overrules test rows of {name}: {len(rows)}. Its scores before and after leave them out."
        for task in record.tasks
        for name, rows in task.covers.items()
    ]


def unmeasured_notes(record: Record) -> list[str]:
    """Without these, a Forget of 0 would pass for a measurement of tasks that were never scored."""
    untested = [task for task in record.tasks if "test" not in task.digests]
    if not untested:
        return []
    note = f"No test rows: {_listed([task.name for task in untested])}."
    if any(task.train_score is not None for task in untested):
        note += " Only the training rows were scored, just after training."
    note += " Not measured: answers to new rows"
    note += ", and what later tasks took away." if untested[0] is not record.tasks[-1] else "."
    return [note + (" AP, FP and Forget are of the other tasks." if len(untested) < len(record.tasks) else "")]


def findings(run: RunFolder) -> list[str]:
    on_tasks = [*weak_notes(run.record), *conflict_notes(run), *loss_notes(run), *spill_over_notes(run)]
    return [*on_tasks, *correction_notes(run.record), *overruled_notes(run.record), *unmeasured_notes(run.record)]
