"""Export a run: write it in one of three forms, verify what was written, and say what the form costs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.errors import require, require_installed, unknown
from parsp_mm.model.loading import DTYPES
from parsp_mm.model.recipe import Recipe, shareable
from parsp_mm.model.served_files import complete_config, save_processor
from parsp_mm.registry import converters
from parsp_mm.report.card import Card
from parsp_mm.store.exporting import export, require_free
from parsp_mm.store.folder import require_begun
from parsp_mm.store.low_rank import Changes
from parsp_mm.store.peft_adapter import PeftAdapter
from parsp_mm.training.approximating import converted, cost_of_rounding, cut_to_rank, rescored
from parsp_mm.training.course import Course
from parsp_mm.training.task_requests import request_for, rows_of
from parsp_mm.training.verifying import verify, verify_classifier

HIGHEST_RANK = 2**14


def ship(
    course: Course,
    folder: Path,
    *,
    lora: bool = False,
    rank: int | None = None,
    dtype: str | None = None,
    gguf: bool = False,
) -> None:
    require(not ranks.is_sharded(), "save the run, and export it in one process with `parsp export`")
    course.require_idle()
    course.method.require_mergeable()
    require_free(folder)
    require_begun(course.run)
    require_fitting(lora=lora, rank=rank, dtype=dtype, gguf=gguf)
    require(not (gguf and course.backbone.task_heads), "--gguf is for language models, not for classifiers")
    promises = ", ".join(course.method.promises) or "none"
    card = Card(library="peft" if lora else "gguf" if gguf else "transformers")
    card.facts.append(f"The run's promises, which `parsp audit` checks: {promises}.")
    rows = {} if course.backbone.task_heads else {task.name: rows_of(course, task) for task in course.record.tasks}
    requests = {
        task.name: request_for(course.backbone, task, rows[task.name])
        for task in course.record.tasks
        if task.name in rows
    }
    card.requests = {name: request for name, request in requests.items() if request}
    # The newest tasks first, and a row of each before a second of any.
    samples = [row for some in zip_longest(*reversed(rows.values())) for row in some if row]
    shipment = _Shipment(course, folder, card, samples)
    if lora:
        shipment.adapter(rank)
    elif gguf:
        shipment.gguf(dtype)
    else:
        shipment.checkpoint(dtype)


def require_fitting(*, lora: bool, rank: int | None, dtype: str | None, gguf: bool) -> None:
    """All that can be refused before the model is loaded."""
    require(lora or rank is None, "a rank is for a LoRA adapter; add --lora")
    require(rank is None or 0 < rank <= HIGHEST_RANK, f"the rank must be from 1 to {HIGHEST_RANK}, not {rank}")
    require(not (lora and dtype), "a LoRA adapter is always float32")
    require(not (lora and gguf), "--gguf writes a whole model, not an adapter (docs/serving.md)")
    require(dtype is None or dtype in DTYPES, unknown("dtype", dtype, DTYPES))
    if lora:
        require_installed("peft", "--lora")
    if gguf:
        converters.get("gguf")()


@dataclass(frozen=True)
class _Shipment:
    course: Course
    folder: Path
    card: Card
    samples: Sequence[Example]

    def adapter(self, rank: int | None) -> None:
        course, backbone, setup = self.course, self.course.backbone, self.course.record.setup
        changes = Changes(course.run, backbone)
        exact = max(changes.ranks.values())
        adapter = PeftAdapter(changes, backbone, rank or exact)
        how = "is exact" if adapter.rank >= exact else f"is cut from {exact}, which no promise covers"
        self._say(f"This adapter has rank {adapter.rank}, takes {adapter.size / 1e6:,.1f} MB, and {how}.")
        if backbone.is_quantised:
            self.card.facts.append("The run's base was held in nf4. Load it so to get the run's scores.")
        recipe = Recipe(backbone, backbone.dtype_name, shareable(setup.model) or "YOUR BASE MODEL", setup.revision)
        if Path(setup.model).is_absolute() or not setup.model:
            self._say(
                "Its base is no model of the hub, so say where that is when you load it, as the card's code does."
            )
        self._say(
            "peft and `pipeline` take the base's generation config, which may sample or run on. "
            "Pass `generation_config=GenerationConfig.from_pretrained(ADAPTER)`."
        )
        self.card.usage = [("python", recipe.snippet())]

        def save(folder: Path) -> None:
            adapter.save(folder, shareable(setup.model), setup.revision)
            save_processor(backbone, folder, setup.revision)
            if setup.model:
                # It may have moved since the run began.
                base = place if Path(place := backbone.model.name_or_path).is_dir() and place else setup.model
                verify(recipe, self.samples, backbone.dtype, folder=str(folder), base=base)
            else:
                notice(
                    "Warning: the base model was made in memory, so the adapter cannot be loaded on it and verified."
                )

        with cut_to_rank(changes, adapter.rank):
            if adapter.rank < exact:
                self.card.scores = rescored(course, "Raise --rank, or leave it out.")
            self._write(save)

    def checkpoint(self, dtype: str | None) -> None:
        course, backbone = self.course, self.course.backbone
        wanted = dtype or backbone.dtype_name
        if backbone.is_quantised:
            require(
                wanted == backbone.dtype_name, f"a quantised run is exported in its own type, {backbone.dtype_name}"
            )
            self.card.facts.append(
                "The run's base was held in nf4. This holds those values, unpacked, plus the change."
            )
        elif wanted != "float32" and self._needs_converting(wanted):
            self._say(cost_of_rounding(course, DTYPES[wanted]))
            with converted(backbone, DTYPES[wanted], backbone.dtype):
                self.card.scores = rescored(course, "Export in float32, or with --lora.")
        if not backbone.task_heads:
            self.card.usage = [("python", Recipe(backbone, wanted).snippet())]
        self._write(lambda folder: self._save_checkpoint(folder, wanted))

    def gguf(self, dtype: str | None) -> None:
        backbone, converter = self.course.backbone, converters.get("gguf")()
        self.card.usage = [("sh", converter.usage)]
        self.card.facts.append(f"The weights are in {dtype or 'float16'}, converted from a verified checkpoint.")
        if backbone.media:
            self._say(
                "This holds the language model. For its towers, give a checkpoint to the converter with --mmproj."
            )
        tools = [tool.get("function", tool) for row in self.samples for tool in row.tools]
        if any({} in (tool.get("parameters") or {}).get("properties", {}).values() for tool in tools):
            self._say("Some tools' arguments have no type, and a server's grammar may force those to be objects.")
        # The converter is to be the only one that rounds.
        is_exact = backbone.is_quantised or not self._needs_converting(backbone.dtype_name)

        def save(folder: Path) -> None:
            (checkpoint := folder.with_name("parsp-mm")).mkdir()
            self._save_checkpoint(checkpoint, backbone.dtype_name if is_exact else "float32")
            converter.convert(checkpoint, folder, backbone.prompter, dtype)

        self._write(save)

    def _save_checkpoint(self, folder: Path, dtype: str) -> None:
        backbone = self.course.backbone
        is_converted = self._needs_converting(dtype) and not backbone.is_quantised
        with converted(backbone, DTYPES[dtype], DTYPES[dtype]) if is_converted else nullcontext():
            backbone.save(folder)
        # bf16 is slow on many CPUs, so it is used only where the run uses it.
        computing = DTYPES["float32"] if dtype == "float32" else backbone.dtype
        with converted(backbone, DTYPES[dtype], computing) if is_converted else nullcontext():
            if backbone.task_heads:
                return verify_classifier(backbone, str(folder), computing)
            save_processor(backbone, folder, self.course.record.setup.revision)
            complete_config(backbone, folder, self.course.record.setup.revision)
            verify(Recipe(backbone, dtype), self.samples, computing, folder=str(folder))

    def _needs_converting(self, dtype: str) -> bool:
        backbone = self.course.backbone
        return dtype != backbone.dtype_name or any(weight.has_remainder for weight in backbone.weights.values())

    def _write(self, save: Callable[[Path], None]) -> None:
        export(save, self.folder, {"README.md": self.card.text(self.course.record)})

    def _say(self, fact: str) -> None:
        self.card.facts.append(fact)
        notice(fact)
