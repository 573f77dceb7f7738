"""Hold a stored run to its method's promises, from the base model and the stored updates alone."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from parsp_mm.console import progress
from parsp_mm.errors import ParspError
from parsp_mm.methods.method import DISTURBANCE, NULL_SPACE, REGION, Method, make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.promises import LEAK_LIMIT, Measured, merge_and_measure, share
from parsp_mm.protection.region import region_size
from parsp_mm.section import Table
from parsp_mm.store.first_moments import residual_disturbance, stored_sketches
from parsp_mm.store.folder import RunFolder, require_begun
from parsp_mm.store.parts import parts_of
from parsp_mm.store.record import Learned
from parsp_mm.store.restoring import deltas_to_merge, load_base, put_heads, require_consent
from parsp_mm.store.staging import MANIFEST

COLUMNS = (
    "task",
    "region",
    "|delta|",
    "outside region",
    "leak",
    "disturbance",
    "rebuilt",
    "lost to rounding",
    "leak after rounding",
    "old energy covered",
    "fewest free dimensions",
)
OF_NULL_SPACE = ("leak", "leak after rounding", "old energy covered", "fewest free dimensions")


@dataclass
class Audit:
    promises: tuple[str, ...]
    table: Table
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def audit_run(folder: str | Path, *, model: str | None = None, device: str = "auto", trust_code: bool = False) -> Audit:
    return _audit(RunFolder.open(folder, hold=True), model, device, trust_code)


def _audit(run: RunFolder, model: str | None, device: str, trust_code: bool) -> Audit:
    require_consent(run.record.setup.method["name"], trust_code)
    require_begun(run)
    method = make_method(run.record.setup.method)
    audit = Audit(method.promises, Table("audit", [name for name in COLUMNS if name not in _without(method)], []))
    audit.failures += [] if run.is_as_written else [f"{MANIFEST} was edited or damaged"]
    memory = method.new_memory()
    if memory and run.record.memory and run.is_intact(run.record.memory):
        memory = replace(memory, tensors=run.tensors(run.record.memory))
    sketches = {}
    if early := [task.name for task in run.record.tasks if task.residual_bound]:
        sketches = stored_sketches(run)
        fate = "is a share of the residual stream, not nats" if sketches else "is unchecked, since that memory is gone"
        audit.notes.append(f"An earlier release learned the tasks up to {early[-1]}, whose disturbance {fate}")
    audit.failures += [f"{name} is missing or was changed" for name in run.damaged(predictions=True)]
    if run.record.merge and not audit.failures:
        _audit_parts(audit, run, model, device, trust_code)
    backbone = load_base(run, model, device, trust_code)
    merged = {step.name for step in run.record.merged}
    for stage, task in progress(list(enumerate(run.record.tasks, start=1)), "auditing"):
        try:
            deltas = deltas_to_merge(run, backbone, task, verify=False)
            measured = merge_and_measure(backbone, deltas, task.region)
            put_heads(run, backbone, stage, verify=False)
        except ParspError as error:
            # A file that a writer has taken away meanwhile is no finding.
            if run.is_outdated() and not run.damaged():
                raise
            audit.failures.append(f"{task.name}: {error}; no later task can be checked")
            break
        rebuilt = backbone.fingerprint() == task.fingerprint
        earlier = [entry.name for entry in run.record.remembered if entry.stage < stage]
        if task.residual_bound:
            moved = dict(zip(earlier, residual_disturbance(sketches, deltas), strict=False))
        else:
            moved = dict(zip(earlier, memory.disturbance(deltas), strict=False)) if memory else {}
        cells = dict(zip(COLUMNS, _row(backbone, task, measured, rebuilt, moved), strict=True))
        if task.name not in merged:
            audit.table.rows.append([cells[name] for name in audit.table.columns])
            _hold_to_null_space_or_bound(audit, task, measured, moved)
        elif stage == run.record.merged[-1].stage:
            cells |= {"task": "(the merge)", "disturbance": None}
            audit.table.rows.append([cells[name] for name in audit.table.columns])
        audit.failures += [f"{task.name}: {fault}" for fault in _faults(audit.promises, task, measured, rebuilt)]
    return audit


def _audit_parts(audit: Audit, run: RunFolder, model: str | None, device: str, trust_code: bool) -> None:
    audit.notes.append("A merged task's disturbance is that in its own run. No bound holds the merge itself")
    for part in parts_of(run):
        own = _audit(part, model, device, trust_code)
        audit.table.rows += [row for row in own.table.rows if row not in audit.table.rows]
        audit.notes += [note for note in own.notes if note not in audit.notes]
        audit.failures += own.failures


def _without(method: Method) -> tuple[str, ...]:
    return OF_NULL_SPACE if DISTURBANCE in method.promises else ("disturbance",)


def _hold_to_null_space_or_bound(audit: Audit, task: Learned, measured: Measured, moved: dict[str, float]) -> None:
    """A correction is held to neither, and the audit says how far it went."""
    findings = []
    # In a damped run too, a task whose objective reaches prompts has the hard filter.
    is_hard = NULL_SPACE in audit.promises or (DISTURBANCE in audit.promises and not measured.without_basis)
    if DISTURBANCE in audit.promises and moved and not is_hard:
        name, limit = max(moved, key=moved.__getitem__), task.residual_bound or task.method["max_disturbance"]
        if task.settings["corrects"] or not moved[name] <= limit * (1 + LEAK_LIMIT):
            findings.append(f"it disturbs {name} by {moved[name]:.3g} (the bound: {limit:g})")
    if is_hard and task.constrained:
        if measured.without_basis:
            audit.failures.append(f"{task.name}: {measured.without_basis} changed matrices have no valid basis")
        if not measured.worst_leak <= LEAK_LIMIT:
            findings.append(
                f"the null space is broken: |delta U| / |delta| is {share(measured.leak, measured.delta):.3g} in all "
                f"and {measured.worst_leak:.3g} in the worst matrix (allowed: {LEAK_LIMIT:g})"
            )
    if task.settings["corrects"]:
        audit.notes += [f"{task.name} is a correction, so one promise is relaxed: {one}" for one in findings]
    else:
        audit.failures += [f"{task.name}: {one}" for one in findings]


def _faults(promises: tuple[str, ...], task: Learned, measured: Measured, rebuilt: bool) -> list[str]:
    faults = []
    if not rebuilt:
        faults.append("the base plus the stored deltas is not the weights that the run recorded")
    if REGION in promises and measured.entries_outside:
        faults.append(
            f"the region is broken: {measured.entries_outside:,} weights outside it changed, "
            f"{share(measured.outside, measured.moved):.3g} of the change's norm (allowed: none)"
        )
    return faults


def _row(
    backbone: Backbone, task: Learned, measured: Measured, rebuilt: bool, moved: dict[str, float]
) -> list[str | float | None]:
    inputs = task.capacity.values()
    return [
        task.name,
        f"{region_size(backbone, task.region) / backbone.size:.2%}" if task.region else None,
        f"{measured.delta:.3g}",
        f"{share(measured.outside, measured.moved):.2g}" if task.region else None,
        f"{share(measured.leak, measured.delta):.2g}" if task.constrained else None,
        f"{max(moved.values()):.2g}" if moved else None,
        "yes" if rebuilt else "NO",
        f"{share(measured.rounding, measured.delta):.2g}",
        f"{share(measured.moved_leak, measured.moved):.2g}" if task.constrained else None,
        f"{fmean(one['covered'] for one in inputs):.1%}" if inputs else None,
        str(min(one["free"] for one in inputs)) if inputs else None,
    ]
