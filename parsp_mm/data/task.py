"""A task: named rows, where they come from, and how they are scored."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from parsp_mm.data.completing import checked, instructed, note_spellings
from parsp_mm.data.conversations import MEDIA, text_of
from parsp_mm.data.examples import FILES, Example, Source, composed
from parsp_mm.data.locations import Location
from parsp_mm.data.media.cache import content_key
from parsp_mm.data.media_rows import mirror_images, with_checked_media, without_long_clips
from parsp_mm.data.text import encoded_as
from parsp_mm.errors import ParspError, require, require_positive, unknown
from parsp_mm.hashing import digest, sample
from parsp_mm.registry import formats, metrics

Rows = str | Path | Sequence[str | Path] | Sequence[Example] | None
SPLITS = ("train", "validation", "test")

# Not the run's seed: runs that differ in seed must score the same rows to be compared in pairs.
ROW_LIMIT_SEED = 0
CLASS_GROUP = re.compile(r"(\d+)/(\d+)")
_shared_reads: list[dict[str, list[Example]]] = []


@contextmanager
def sharing_reads() -> Iterator[None]:
    """Inside the block, tasks that take their rows from the same place read it once."""
    _shared_reads.append({})
    try:
        yield
    finally:
        _shared_reads.pop()


@dataclass(frozen=True)
class Task:
    """Each split is a list of examples, or one or more paths; with `dataset`, names. Anchors are tasks too."""

    name: str
    """What tables and commands call it."""
    train: Rows = None
    """The rows to learn, or for an anchor to protect."""
    test: Rows = None
    """The rows to score. A task without them is not scored."""
    metric: str = "accuracy"
    """How an answer is scored."""
    validation: Rows = field(default=None, kw_only=True)
    """Rows for early stopping."""
    format: str | None = field(default=None, kw_only=True)
    """A native layout. By default, the file's ending decides."""
    dataset: str | None = field(default=None, kw_only=True)
    """A hub data set, whose splits `train` and `test` then name."""
    columns: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """For a field such as `prompt`, the column that holds it."""
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """For the format's reader."""
    ignore_columns: Sequence[str] = field(default=(), kw_only=True)
    """Columns, or fields of turns, to leave out. `*` is all that `columns` does not name."""
    encoding: str | None = field(default=None, kw_only=True)
    """Of a text file. By default it is detected."""
    instruction: str = field(default="", kw_only=True)
    """Stands before the prompt of rows that have none."""
    choices: Sequence[str] = field(default=(), kw_only=True)
    """Listed in the prompt of rows that have none."""
    classes: str | Sequence[str] = field(default=(), kw_only=True)
    """Only rows with these answers; `3/10` is the third of ten equal groups of the sorted answers."""
    max_train_rows: int | None = field(default=None, kw_only=True)
    """Takes a random sample, which is the same for every seed."""
    max_validation_rows: int | None = field(default=None, kw_only=True)
    """The same for validation rows."""
    max_test_rows: int | None = field(default=None, kw_only=True)
    """The same for test rows."""
    max_seconds: float | None = field(default=None, kw_only=True)
    """Rows with a longer clip are left out, and counted."""
    mirror: bool = field(default=False, kw_only=True)
    """Also train on each picture's mirror image, with the words left and right swapped."""
    max_text_tokens: int | None = field(default=None, kw_only=True)
    """Limits each row's prompt, not counting instruction, choices or answer."""
    cut: Literal["middle", "end"] = field(default="middle", kw_only=True)
    """What a prompt over its limit loses: its `middle` or its `end`."""
    max_new_tokens: int | None = field(default=None, kw_only=True)
    """For scoring. By default, a few more than the longest test answer has."""
    corrects: bool = field(default=False, kw_only=True)
    """Its rows overrule what the model learned or knew before."""
    objective: str = field(default="auto", kw_only=True)
    """How its rows are learned: `plain`, `facts`, `faq` or `study`. By default, the rows decide."""
    find_boundaries: bool = field(default=False, kw_only=True)
    """The train rows are many tasks, one after another. Each that is found is learned on its own."""
    stretch: tuple[int, int] | None = field(default=None, kw_only=True)
    """Only the train rows from the first to the last of these, counted from 1."""
    lr: float | None = field(default=None, kw_only=True)
    """Replaces the run's for this task."""
    epochs: int | None = field(default=None, kw_only=True)
    """Replaces the run's for this task."""

    _asks = True

    def __post_init__(self) -> None:
        require(isinstance(self.name, str) and bool(self.name.strip()), "a task needs a name")
        require(not re.search("[\ud800-\udfff]", self.name), f"the name {self.name!a} is not valid UTF-8")
        require(self.cut in ("middle", "end"), f"cut must be 'middle' or 'end', not {self.cut!r}")
        if isinstance(self.classes, str):
            group = CLASS_GROUP.fullmatch(self.classes)
            is_group = group is not None and 0 < int(group[1]) <= int(group[2])
            require(is_group, f"classes must be a list of answers or a group such as 3/10, not {self.classes!r}")
        limits = [f"max_{split}_rows" for split in SPLITS]
        require_positive(self, *limits, "max_text_tokens", "max_new_tokens", "max_seconds", "lr", "epochs")

    @classmethod
    def recorded(cls, settings: Mapping[str, Any]) -> "Task":
        """A stored run's task. Its digests vouch for its rows, so no doubt about a file stops the read."""
        task = cls(**settings)
        object.__setattr__(task, "_asks", False)
        return task

    def rows(self, split: str) -> list[Example]:
        """One split's examples, read once; none if the task lacks that split."""
        if split not in self._read:
            self._read[split] = [] if getattr(self, split) is None else self._load(split)
        return self._read[split]

    @cached_property
    def questions(self) -> list[Example]:
        """The test rows as they are scored."""
        return [question for row in self.rows("test") for question in row.questions()]

    def requests(self) -> list[Example]:
        """The test rows, to be answered: they need no answers, and may be blank."""
        rows = [row for text in as_locations(self.test) for row in self._read_location(text, needs_answers=False)]
        return [with_checked_media(row) for row in sample(rows, self.max_test_rows, ROW_LIMIT_SEED)]

    def as_asked(self, row: Example) -> Example:
        """A row that needs no answer, in the words in which the task asks its own; of a conversation, its last turn."""
        row = replace(row, request=row.request or metrics.get(self.metric).request)
        row = instructed(row, self.instruction, self.choices)
        last = len(row.messages) - 1
        return row.part(0, last + 1, trained_from=last) if row.messages else row

    def digests(self) -> dict[str, str]:
        """Read and check everything, and identify each split's content."""
        metrics.get(self.metric)
        found = {split: self.digest(split) for split in SPLITS if self.rows(split)}
        if document := next((row for row in self.rows("test") if row.is_document), None):
            require(metrics.get(self.metric).is_loss, f"{document.origin}: a document has no answer; set metric: nll")
        require(
            "validation" not in found or found["validation"] != found.get("test"),
            f"task '{self.name}': its validation rows are its test rows, and early stopping must never see those",
        )
        return found

    def digest(self, split: str) -> str:
        if split not in self._digests:
            self._digests[split] = digest([_content(row) for row in self.rows(split)])
        return self._digests[split]

    @cached_property
    def answer_classes(self) -> tuple[str, ...]:
        """What a classifier chooses among: the choices, or else every answer that is trained."""
        rows = self.rows("train") or self.rows("test")
        return tuple(sorted({name for row in rows for name in row.choices or (row.answer,)}))

    def test_rows_in_train(self) -> int:
        """By input alone, whatever its letter case and spacing."""

        def question(row: Example) -> tuple[str, ...]:
            words = " ".join([row.instruction, row.prompt, row.text, *map(text_of, row.messages[:-1])])
            return *words.lower().split(), *(content_key(path) for _, path in row.files)

        seen = set(map(question, self.rows("train")))
        return sum(question(row) in seen for row in self.rows("test"))

    def to_dict(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        blank = Task("-")
        return {key: value for key, value in self.settings().items() if key == "name" or value != getattr(blank, key)}

    def settings(self) -> dict[str, Any]:
        """Every one of them. Rows given in memory are left out."""
        settings = {item.name: getattr(self, item.name) for item in fields(self)}
        settings |= {"choices": tuple(self.choices), "ignore_columns": tuple(self.ignore_columns)}
        for split in SPLITS:
            paths = [path if self.dataset else str(Path(path).resolve()) for path in as_locations(settings[split])]
            settings[split] = paths[0] if len(paths) == 1 else paths or None
        return settings

    @cached_property
    def _read(self) -> dict[str, list[Example]]:
        return {}

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {}

    @cached_property
    def _kept_answers(self) -> set[str]:
        """From the train rows, so that every split has the same."""
        known = {row.answer for row in self._all_rows("train" if self.train else "test")}
        if not isinstance(self.classes, str):
            for name in (names := [composed(name) for name in self.classes]):
                require(name in known, f"task '{self.name}': {unknown('class', name, known)}")
            return set(names)
        number, count = map(int, self.classes.split("/"))
        require(count <= len(known), f"task '{self.name}': {len(known)} classes do not make {count} groups")
        # Numbered classes in their numbers' order.
        ordered = sorted(known, key=lambda name: (len(name) if name.isdigit() else 0, name))
        return set(ordered[len(known) * (number - 1) // count : len(known) * number // count])

    def _all_rows(self, split: str) -> list[Example]:
        if locations := as_locations(getattr(self, split)):
            return [row for location in locations for row in self._read_location(location)]
        return _with_origins(list(getattr(self, split)), f"task '{self.name}', {split}")

    def _load(self, split: str) -> list[Example]:
        examples = self._all_rows(split)
        if self.classes:
            examples = [row for row in examples if row.answer in self._kept_answers]
            require(bool(examples), f"task '{self.name}': no {split} row has one of its classes")
        metric = metrics.get(self.metric)()
        completed = []
        for row in examples:
            try:
                completed.append(checked(row, metric, self.instruction, self.choices))
            except ParspError as error:
                raise ParspError(f"{row.origin}: {error}") from None
        if split == "train":
            note_spellings(completed)
        # Only the rows that are used: decoding every picture of a large set would take an hour.
        used = sample(completed, getattr(self, f"max_{split}_rows"), ROW_LIMIT_SEED)
        if self.stretch and split == "train":
            first, last = self.stretch
            require(
                0 < first <= last <= len(used), f"task '{self.name}': {len(used)} rows have no stretch {first}-{last}"
            )
            used = used[first - 1 : last]
        rows = [with_checked_media(row) for row in used]
        rows = without_long_clips(rows, self.max_seconds, f"{self.name}, {split}") if self.max_seconds else rows
        return rows + mirror_images(rows) if self.mirror and split == "train" else rows

    def _read_location(self, text: str, *, needs_answers: bool = True) -> list[Example]:
        location = Location.parse(text)
        source = Source(
            location=location.path,
            part=location.part,
            dataset=self.dataset,
            columns=self.columns,
            options=self.options,
            needs_answers=needs_answers,
            asks=self._asks and needs_answers,
            ignore_columns=self.ignore_columns,
        )
        reads, key = _shared_reads[-1] if _shared_reads else {}, digest(self.format, source)
        if key not in reads:
            with encoded_as(self.encoding):
                reads[key] = _with_origins(formats.get(self.format or "auto")(source), location.path)
        examples = location.select(reads[key])
        require(bool(examples), f"{text}: no rows")
        return examples


def as_locations(rows: Rows) -> list[str]:
    """Empty for rows that are given in memory."""
    given = [rows] if isinstance(rows, str | os.PathLike) else rows if isinstance(rows, Sequence) else []
    paths = [os.fspath(one) for one in given if isinstance(one, str | os.PathLike)]
    return paths if len(paths) == len(given) else []


def _with_origins(examples: Sequence[object], where: str) -> list[Example]:
    require(bool(examples), f"{where}: no rows")
    placed = []
    for number, row in enumerate(examples, start=1):
        if not isinstance(row, Example):
            raise ParspError(f"{where}, row {number}: expected an Example, found {type(row).__name__}")
        placed.append(row if row.origin else replace(row, origin=f"{where}, row {number}"))
    return placed


def _content(example: Example) -> dict[str, Any]:
    """Media count by what is in them, so that they may move."""
    row = example.to_dict()
    row |= {key: content_key(row[key]) for key in FILES if key in row}
    return row | {key: list(map(content_key, row[key])) for key in MEDIA.values() if key in row}
