"""Which tasks may have been forgotten, from what a run stores and with no old rows."""

import math

from parsp_mm.store.record import Record

AT_RISK = 0.015
MOST_NAMED = 10
NOTABLE_DRIFT = 0.15


def disturbances(record: Record) -> dict[str, float]:
    """For each task, that of all later ones together. They are nearly orthogonal, so their squares add."""
    return {
        task.name: math.hypot(*later)
        for task in record.tasks
        if (later := [one.disturbance[task.name] for one in record.tasks if task.name in one.disturbance])
    }


def risk_warnings(record: Record) -> list[str]:
    worst = sorted(disturbances(record).items(), key=lambda item: -item[1])
    names = [f"{name} ({amount:.3f})" for name, amount in worst if amount > AT_RISK]
    names = [*names[:MOST_NAMED], f"and {len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else names
    warnings = [f"later tasks have disturbed these the most, so score them again: {', '.join(names)}"] if names else []
    if record.tasks and (drift := record.tasks[-1].drift or 0) > NOTABLE_DRIFT:
        warnings.append(f"general answers have drifted by {drift:.2f} nats a token")
    return warnings
