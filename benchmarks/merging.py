"""`python -m benchmarks.merging`: runs taught apart and merged, beside one run and peft's merges; and a run that
starts from a plain LoRA. Runs are watched on validation rows, and scored here on test rows, by exact greedy answers.
"""

import sys
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from typing import Annotated, Any

import peft
import torch
import transformers
import typer

from parsp_mm import Learner, Task
from parsp_mm.model.loading import bind
from parsp_mm.model.losses import answered
from parsp_mm.report.merges import conflict_notes
from parsp_mm.store.folder import holds_run
from parsp_mm.training.session import Session

from .harness import MODEL, TEXT_TOKENS, Figures, clinc, data, encoded, show
from .kept_results import RESULTS, current_commit, keep_result
from .panel.contenders import JOINT
from .panel.streams import STREAMS, Stream

KEPT = RESULTS / "merging.json"
COMBINATIONS = {"cat": None, "ties": 0.5, "dare_ties": 0.5}
"""With their densities."""
PLAIN_EPOCHS, PLAIN_BATCH = 3, 8
UNLIKE = ("TC/dbpedia", "SC/amazon", "TC/agnews", "NLI/RTE")


def unlike(split: str, _: int) -> Stream:
    """Tasks with instructions and labels of their own. They have no validation rows."""
    limits: Figures = {"max_train_rows": 64, "max_test_rows": 50, "max_text_tokens": TEXT_TOKENS, "cut": "end"}
    folders = [data("text/cl_benchmark") / name for name in UNLIKE]
    tests = [folder / "test.json" if split == "test" else None for folder in folders]
    pairs = zip(folders, tests, strict=True)
    return Stream(
        MODEL, [Task(at.name, at / "train.json", test, format="cl-benchmark", **limits) for at, test in pairs]
    )


def mixed(split: str, seed: int) -> Stream:
    pictures, text = (STREAMS[name]("test", seed) for name in ("flowers", "hwu64"))
    tasks = [replace(pictures.tasks[0], name="flowers"), replace(text.tasks[0], name="intents")]
    return Stream(pictures.model, [task if split == "test" else replace(task, test=None) for task in tasks])


class Study:
    def __init__(self, stream: str, tasks: int, runs: int, work: Path) -> None:
        make = {**STREAMS, "unlike": unlike, "mixed": mixed}[stream]
        self.stream, self.work = make("validation", 0), work
        self.tasks, self.scored = self.stream.tasks[:tasks], make("test", 0).tasks[:tasks]
        self.groups = [self.tasks[tasks * at // runs : tasks * (at + 1) // runs] for at in range(runs)]
        self.processor = Learner.from_pretrained(self.stream.model).processor

    def score(self, model: Any, tasks: Sequence[Task]) -> list[float]:
        backbone = bind("auto", model.eval(), self.processor)
        rows = [encoded(backbone, task, "test") for task in tasks]
        hits = answered(backbone, [row for own in rows for row in own]).split(list(map(len, rows)))
        return [round(100 * float(own.float().mean()), 1) for own in hits]

    def figures(self, model: Any) -> Figures:
        kept = self.score(model, self.scored)
        return {"fp": round(fmean(kept), 1), "kept": kept}

    def taught(
        self, tasks: Sequence[Task], model: str | Path = "", anchors: Sequence[Task] = (), **settings: Any
    ) -> Learner:
        learner = Learner.from_pretrained(model or self.stream.model, **settings)
        for anchor in anchors:
            learner.protect(anchor)
        for task in tasks:
            with Session(learner._course, task, "minimal") as session:
                session.train()
        return learner

    def base(self) -> Any:
        return Learner.from_pretrained(self.stream.model, dtype="float32").model

    def merged(self) -> Figures:
        folders = [self.work / f"part-{number}" for number in range(1, len(self.groups) + 1)]
        for folder, group in zip(folders, self.groups, strict=True):
            if not holds_run(folder):
                self.taught(group).save(folder)
        started = time.process_time()
        learner = Learner.merge(folders)
        seconds = round(time.process_time() - started)
        learner.save(out := Path(mkdtemp(dir=self.work, prefix="merged-")))
        return self.figures(learner.model) | {
            "validation_fp": learner.results["fp"] and round(learner.results["fp"], 1),
            "drift": round(learner.results["drift"][-1], 3),
            "conflicts": conflict_notes(learner._course.run),
            "merge_cpu_seconds": seconds,
            "megabytes": round(sum(file.stat().st_size for file in out.rglob("*")) / 1e6),
        }

    def one_run(self) -> Figures:
        learner = self.taught([replace(task, test=None) for task in self.tasks])
        return self.figures(learner.model) | {"drift": round(learner.results["drift"][-1], 3)}

    def peft_merges(self) -> Figures:
        """Each LoRA learns its group's rows at once. The best is chosen on the test rows, in peft's favour."""
        names, model = [f"lora-{number}" for number in range(1, len(self.groups) + 1)], self.base()
        for name, group in zip(names, self.groups, strict=True):
            if not (self.work / name).is_dir():
                rows = [row for task in group for row in task.rows("train")]
                task = replace(group[0], test=None) if len(group) == 1 else Task(name, rows)
                self.taught([task], method=JOINT).export(self.work / name, lora=True)
            if isinstance(model, peft.PeftModel):
                model.load_adapter(self.work / name, name)
            else:
                model = peft.PeftModel.from_pretrained(model, self.work / name, name)
        found = {}
        for (kind, density), weight in product(COMBINATIONS.items(), (1.0, 1 / len(names))):
            torch.manual_seed(0)
            combined = deepcopy(model)
            combined.add_weighted_adapter(names, [weight] * len(names), "all", combination_type=kind, density=density)
            combined.set_adapter("all")
            found[f"{kind}, weights {weight:.2g}"] = self.figures(combined.merge_and_unload())["fp"]
        return {"fp": max(found.values()), **found}

    def from_adapter(self, *anchors: Task) -> Figures:
        """A LoRA on four CLINC intents, by peft alone. Two of the stream's tasks are added to it."""
        own, folder = clinc(1), self.work / "plain-lora"
        if not folder.is_dir():
            self._plain_lora(own).save_pretrained(folder)
        learner = self.taught(self.tasks[:2], folder, anchors)
        learner.export(out := Path(mkdtemp(dir=self.work, prefix="added-")), lora=True)
        before, after = (peft.PeftModel.from_pretrained(self.base(), one).merge_and_unload() for one in (folder, out))
        kept, *added = self.score(after, [own, *self.scored[:2]])
        return {"own_before": self.score(before, [own])[0], "own_after": kept, "added": added}

    def from_adapter_with_rows(self) -> Figures:
        return self.from_adapter(replace(clinc(1), name="its own rows", test=None))

    def _plain_lora(self, task: Task) -> Any:
        torch.manual_seed(0)
        rows = Learner(self.base(), self.processor).encode(task)
        model = peft.get_peft_model(self.base(), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        optimiser = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=5e-4)
        collate = transformers.DataCollatorForSeq2Seq(self.processor)
        for _ in range(PLAIN_EPOCHS):
            for some in torch.randperm(len(rows)).split(PLAIN_BATCH):
                model(**collate([rows[at] for at in some])).loss.backward()
                optimiser.step()
                optimiser.zero_grad()
        return model


def main(
    work: Annotated[Path, typer.Option(help="Runs and adapters that are there already are used again.")],
    contenders: Annotated[list[str] | None, typer.Argument(help="As docs/benchmarks.md names them.")] = None,
    stream: str = "hwu64",
    tasks: int = 12,
    runs: int = 4,
    out: Path = KEPT,
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    study, commit = Study(stream, tasks, runs, work), current_commit()
    command = " ".join(["python -m benchmarks.merging", *sys.argv[1:]]).replace(str(work), "DIR")
    for name in contenders or ("merged", "one_run", "peft_merges", "from_adapter"):
        result, started = {"stream": stream, "tasks": tasks, "runs": runs, "contender": name}, time.process_time()
        measure: Callable[[], Figures] = getattr(study, name)
        show("merging", figures := result | measure() | {"cpu_seconds": round(time.process_time() - started)})
        keep_result(out, result, figures | {"command": command, "commit": commit})


if __name__ == "__main__":
    typer.run(main)
