"""What a learner may reuse instead of computing it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from parsp_mm.console import notice
from parsp_mm.data.task import Task
from parsp_mm.hashing import digest
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.thinking import thinks, with_own_reasoning
from parsp_mm.scratch import Scratch


@dataclass(kw_only=True)
class Workspace:
    work: Scratch = field(default_factory=Scratch)
    """The step in progress."""
    shared: Scratch | None = None
    """What depends on the base model alone, and so serves every run of a grid."""
    logs: Path = Path("logs")
    encoded: dict[str, list[Encoded]] = field(default_factory=dict)

    def scratch(self, stage: int, fingerprint: str) -> Scratch:
        return (self.shared if stage == 0 and self.shared else self.work).within(fingerprint)

    def encode(self, backbone: Backbone, task: Task, split: str, weights: str = "") -> list[Encoded]:
        """`weights` is their fingerprint before the task. With it, rows to learn from get a model's own reasoning."""
        classes = task.answer_classes if backbone.task_heads else ()
        is_test = split == "test"
        key = digest(backbone.encoding_key, task.digest(split), task.max_text_tokens, task.cut, classes, is_test)
        if key not in self.encoded:
            examples = task.questions if is_test else task.rows(split)
            examples = [replace(row, choices=classes) for row in examples] if classes else examples
            rows = [row for example in examples for row in backbone.windows(example, task.max_text_tokens, task.cut)]
            if cut := sum(row.was_cut for row in rows):
                lost = "earliest turns" if any(example.messages for example in examples) else task.cut
                notice(f"{task.name}: {cut} of {len(rows)} {split} prompts are over their limit and lose their {lost}")
            if divided := sum(row.window == 1 for row in rows):
                notice(f"{task.name}: {divided} {split} rows are divided into windows, and lose no target")
            self.encoded[key] = rows
        if is_test or not weights:
            return self.encoded[key]
        if (own := digest(key, weights)) not in self.encoded:
            examples, limits = task.rows(split), (task.max_text_tokens, task.cut)
            is_thinking = thinks(backbone, examples)
            self.encoded[own] = with_own_reasoning(backbone, examples, *limits) if is_thinking else self.encoded[key]
        return self.encoded[own]
