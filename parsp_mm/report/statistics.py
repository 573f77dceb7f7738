"""Group runs, and say how sure a difference between two groups is."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, stdev

import numpy as np
from scipy import stats

from parsp_mm.hashing import digest
from parsp_mm.runs.folder import RunFolder
from parsp_mm.runs.results import averaged_tasks

RESAMPLES = 2000
CONFIDENCE = 0.95

Interval = tuple[float, float]


def group_runs(runs: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """By name, the runs that differ only in seed or task order."""
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        record = run.record
        tasks = sorted(digest(task.settings | task.digests) for task in record.entries)
        groups.setdefault(digest(record.label, asdict(record.setup) | {"seed": None}, tasks), []).append(run)
    labels = [group[0].record.label or group[0].results["method"] for group in groups.values()]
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
    over_rows: Interval
    """What other test rows might give for these very models."""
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
    resampled = []
    for _, task in averaged_tasks(pairs[0][0].record):
        # [pair, side, score or weight, row]; every run gets the same draw of rows.
        rows = np.array([[_final_rows(run, task.name) for run in pair] for pair in pairs])
        count = rows.shape[-1]
        draws = generator.multinomial(count, np.full(count, 1 / count), size=RESAMPLES).T
        means = (rows[:, :, 0] * rows[:, :, 1]) @ draws / (rows[:, :, 1] @ draws)
        resampled.append((means[:, 0] - means[:, 1]).mean(axis=0))
    low, high = np.quantile(np.mean(resampled, axis=0), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    over_runs = None
    if len(gaps) > 1:
        margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(gaps) - 1) * stats.sem(gaps))
        over_runs = fmean(gaps) - margin, fmean(gaps) + margin
    return Difference(len(pairs), fmean(gaps), (float(low), float(high)), over_runs)


def _pairing(run: RunFolder) -> str:
    tasks = [(task.name, task.digests.get("test"), task.settings.get("metric")) for task in run.record.tasks]
    return digest(run.record.setup.seed, tasks)


def _final_rows(run: RunFolder, name: str) -> list[list[float]]:
    rows = run.predictions(len(run.record.tasks), name)
    return [[row["score"] for row in rows], [row["weight"] for row in rows]]
