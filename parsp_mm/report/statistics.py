"""Group runs, and say how sure a difference between two groups is."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy import stats

from parsp_mm.hashing import digest
from parsp_mm.report.summary import run_label
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.results import averaged_tasks

RESAMPLES = 2000
CONFIDENCE = 0.95

Interval = tuple[float, float]
Scored = list[dict[str, Any]]


def group_runs(runs: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """By name, the runs that differ only in seed or task order."""
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        record = run.record
        tasks = sorted(digest(task.settings | task.digests) for task in record.entries)
        groups.setdefault(digest(record.label, asdict(record.setup) | {"seed": None}, tasks), []).append(run)
    labels = [run_label(group[0]) for group in groups.values()]
    names = dict(zip(runs, run_names(runs), strict=True))
    return {
        label if labels.count(label) == 1 else names[group[0]]: group
        for label, group in zip(labels, groups.values(), strict=True)
    }


def run_names(runs: Sequence[RunFolder]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    parts = [run.path.parts for run in runs if run.path]
    for length in range(1, max(map(len, parts))):
        if len(set(names := ["/".join(one[-length:]) for one in parts])) == len(parts):
            return names
    return [str(run.path) for run in runs]


def mean_and_spread(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation; neither if a value is missing."""
    given = list(values)
    known = [value for value in given if value is not None]
    if not known or len(known) < len(given):
        return None, None
    return fmean(known), stdev(known) if len(known) > 1 else None


@dataclass(frozen=True)
class Difference:
    pairs: int
    mean: float
    over_rows: Interval | None
    """What other test rows might give for these very models; None if a task has one row, picture or clip."""
    over_runs: Interval | None
    """What other seeds or orders might give; None for a single pair."""


def paired_difference(group: Sequence[RunFolder], reference: Sequence[RunFolder]) -> Difference | None:
    """In FP, between runs with the same seed, order and test rows. None if there are no such pairs."""
    partners = {_pairing(run): run for run in reference}
    pairs = [(run, partners[_pairing(run)]) for run in group if _pairing(run) in partners]
    pairs = [pair for pair in pairs if all(run.results["fp"] is not None for run in pair)]
    if not pairs:
        return None
    gaps = [run.results["fp"] - partner.results["fp"] for run, partner in pairs]
    generator = np.random.default_rng(0)
    resampled = [
        _resampled_gaps([[run.predictions(-1, task.name) for run in pair] for pair in pairs], generator)
        for _, task in averaged_tasks(pairs[0][0].record)
    ]
    over_runs = None
    if len(gaps) > 1:
        margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(gaps) - 1) * stats.sem(gaps))
        over_runs = fmean(gaps) - margin, fmean(gaps) + margin
    return Difference(len(pairs), fmean(gaps), _interval(np.mean(resampled, axis=0)), over_runs)


def _pairing(run: RunFolder) -> str:
    tasks = [(task.name, task.digests.get("test"), task.settings.get("metric")) for task in run.record.tasks]
    return digest(run.record.setup.seed, tasks)


def change_over_rows(runs: Sequence[RunFolder], name: str) -> Interval | None:
    """Of a score from the start to the end, averaged over runs with the same test rows."""
    pairs = [[run.predictions(-1, name), run.predictions(0, name)] for run in runs]
    return _interval(_resampled_gaps(pairs, np.random.default_rng(0)))


def _resampled_gaps(pairs: Sequence[Sequence[Scored]], generator: np.random.Generator) -> Any:
    """Every run gets the same draws. Rows on one picture or clip are drawn together, since they are not independent."""
    # Predictions may be gone.
    if not all(rows for pair in pairs for rows in pair):
        return np.full(RESAMPLES, np.nan)
    media = [row.get("image") or row.get("audio") or index for index, row in enumerate(pairs[0][0])]
    units = {medium: number for number, medium in enumerate(dict.fromkeys(media))}
    if len(units) == 1:
        # Every draw would be the same, and look like certainty.
        return np.full(RESAMPLES, np.nan)
    draws = generator.multinomial(len(units), np.full(len(units), 1 / len(units)), size=RESAMPLES).T
    draws = draws[[units[medium] for medium in media]]
    # [pair, side, row]
    scores, weights = (
        np.array([[[row[key] for row in side] for side in pair] for pair in pairs]) for key in ("score", "weight")
    )
    means = (scores * weights) @ draws / (weights @ draws)
    return (means[:, 0] - means[:, 1]).mean(axis=0)


def _interval(resampled: Any) -> Interval | None:
    if np.isnan(resampled).any():
        return None
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
