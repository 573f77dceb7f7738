"""Warn before a long stream fails in either way: old tasks fade, or new ones have no room."""

from collections.abc import Mapping

# Rules of thumb, set to speak early.
LOW_COVERAGE = 0.85
LITTLE_ROOM = 0.25


def capacity_warnings(coverage: Mapping[str, float], inputs: Mapping[str, Mapping[str, float]]) -> list[str]:
    warnings = []
    is_growing = any("wanted" in one for one in inputs.values())
    if fading := [f"{name} ({share:.0%})" for name, share in coverage.items() if share < LOW_COVERAGE]:
        remedy = "Raise coverage_target" if is_growing else "Set coverage_target to let the rank grow"
        warnings.append(
            f"later tasks may disturb {', '.join(fading)}: only that much of the energy is protected. {remedy}."
        )
    if short := sum(one["covered"] < one.get("wanted", 0) - 1e-3 for one in inputs.values()):
        warnings.append(
            f"{short} of {len(inputs)} inputs miss coverage_target: raise memory_budget_gb or max_protected_share."
        )
    if full := sum(one["free"] < LITTLE_ROOM * one["width"] for one in inputs.values()):
        warnings.append(
            f"{full} of {len(inputs)} inputs have under {LITTLE_ROOM:.0%} of their dimensions free, so later tasks may "
            "learn little. Lower rank, coverage_target or max_protected_share."
        )
    return warnings
