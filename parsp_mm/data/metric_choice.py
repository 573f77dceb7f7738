"""Which metric suits a task's answers. Each metric says so itself."""

from collections.abc import Sequence

from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Fit, Metric
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError
from parsp_mm.registry import metrics


def suited_metric(task: Task) -> tuple[str, Fit]:
    """For its test rows. Train rows of the same form count too, since a few rows do not show that labels repeat."""
    tested, trained = task.questions, [question for row in task.rows("train") for question in row.questions()]
    forms = set(map(_form, tested or trained))
    rows = [*tested, *(row for row in trained if _form(row) in forms)]
    # A variant of a metric, such as a benchmark's own, does not inherit its claim.
    fits = {name: kind.fit(rows) for name, kind in metrics.entries().items() if rows and "fit" in vars(kind)}
    ranked = sorted((name for name in fits if fits[name]), key=lambda name: -fits[name])
    best = next((name for name in ranked if _takes(metrics.get(name)(), rows)), task.metric)
    fit = fits.get(best, Fit.NONE)
    if trained and all(row.is_document for row in trained) and fit < Fit.NEEDED and fit != Fit.PROSE:
        best = next((name for name, kind in metrics.entries().items() if vars(kind).get("finds_facts")), best)
    return best, fit


def default_metric(task: Task) -> str:
    """For a task that names none. The usual one gives way only where it could not score a perfect answer."""
    best, fit = suited_metric(task) if task.questions else (task.metric, Fit.NONE)
    if best == task.metric:
        return task.metric
    if fit >= Fit.NEEDED:
        notice(f"{task.name} is scored by {best}, which suits its answers.")
        return best
    notice(f"{task.name} is scored by {task.metric}. Its answers suit --metric {best} better.")
    return task.metric


def _form(row: Example) -> tuple[bool, bool]:
    return bool(row.text), bool(row.answer)


def _takes(metric: Metric, rows: Sequence[Example]) -> bool:
    try:
        for row in rows:
            metric.check(row)
    except ParspError:
        return False
    return True
