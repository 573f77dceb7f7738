"""Encoded rows and batches: all that attribution, remembering, training and scoring know of a model's inputs."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, takewhile
from typing import Any

import torch
from torch import Tensor

from parsp_mm.hashing import derive_seed

ROWS_PER_PASS = 32
POSITIONS_PER_PASS = 4096
# A longer answer is prose, where other words would be as right.
LONGEST_LABEL = 16


@dataclass(frozen=True)
class Medium:
    kind: str
    path: str
    key: str
    """Of its content."""
    features: dict[str, Tensor] | None = field(default=None, compare=False)
    """Of one that is made up, and has no file."""

    @property
    def symbol(self) -> int:
        """Stands for its placeholders in a prompt, so that only rows with the same medium share them."""
        return -1 - int(self.key[:15], 16)


@dataclass(frozen=True)
class Span:
    medium: Medium
    places: tuple[int, ...]
    """Of its placeholders in the row. A processor may put tokens of its own between them."""
    start: int = 0
    """Where its tokens begin, those of the processor included."""


@dataclass(frozen=True)
class Encoded:
    tokens: tuple[int, ...]
    trained: tuple[float, ...]
    """For each token, its weight in the loss. It is 0 for the first, and never for the last."""
    media: tuple[Span, ...] = ()
    was_cut: bool = False
    focus: tuple[float, ...] = ()
    """Where the answer names a place: how much of each placeholder of the first medium it covers."""
    window: int = 0
    """Its number among the rows that one long example was divided into."""
    closing: tuple[int, ...] = ()
    """What a chat template writes after the last target. No model needs to read it."""
    answered: int = 0
    """How many of the prompt's last tokens are the model's own: an answer so far, or reasoning that is not trained."""
    classes: tuple[str, ...] = ()
    """For a classifier, those that the last token is the index of."""
    subject: tuple[int, ...] = ()
    """Of a fact, the positions that name what it is about."""
    is_made_up: bool = False
    """Or for another reason not to be taken for a row of a label."""
    held: tuple[Tensor, Tensor] | None = field(default=None, compare=False)
    """In place of each target, the likeliest tokens and the log-probabilities that they are to keep."""

    @classmethod
    def of(cls, prompt: Sequence[int], targets: Sequence[int], **others: Any) -> "Encoded":
        return cls((*prompt, *targets), (0,) * len(prompt) + (1,) * len(targets), **others)

    @cached_property
    def predicting(self) -> list[int]:
        """The positions that predict the targets."""
        return [at - 1 for at, is_trained in enumerate(self.trained) if is_trained]

    @cached_property
    def targets(self) -> tuple[int, ...]:
        return tuple(compress(self.tokens, self.trained))

    @property
    def keyed(self) -> Sequence[int]:
        """The positions whose inputs a damped update reads."""
        return self.subject or self.predicting

    @property
    def is_document(self) -> bool:
        return all(self.trained[1:])

    @property
    def has_label(self) -> bool:
        return len(self.targets) <= LONGEST_LABEL

    @property
    def prompt(self) -> tuple[int, ...]:
        """All before the first target."""
        return self.tokens[: self.predicting[0] + 1]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.tokens[:-1]

    @property
    def length(self) -> int:
        """Positions that the model computes."""
        return len(self.tokens) - 1

    @property
    def answer_length(self) -> int:
        """Those from the one that predicts the first target."""
        return self.length - self.predicting[0]

    @property
    def media_key(self) -> str:
        return " ".join(span.medium.key for span in self.media)

    def up_to(self, targets: int) -> "Encoded":
        """Without what follows that many targets, unless a medium does."""
        end = self.predicting[targets - 1] + 2
        if any(span.places[-1] >= end for span in self.media):
            return self
        return replace(self, tokens=self.tokens[:end], trained=self.trained[:end])

    def continued(self, answer: Sequence[int]) -> "Encoded":
        """The prompt and an answer so far, with one target to come."""
        return Encoded.of((*self.prompt, *answer), (0,), media=self.media, answered=len(answer))


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Encoded]
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    positions: list[Tensor]
    """For each row, where its positions lie in an activation flattened to [positions, width]. Rows may share some."""

    @property
    def answer_positions(self) -> Tensor:
        return self.locate([row.predicting for row in self.rows])

    @property
    def targets(self) -> Tensor:
        return torch.tensor([target for row in self.rows for target in row.targets])

    @property
    def weights(self) -> Tensor:
        return torch.tensor([float(weight) for row in self.rows for weight in row.trained if weight])

    def locate(self, wanted: Sequence[Sequence[int]]) -> Tensor:
        """Flat indices of the given positions of each row."""
        return torch.cat([at[list(some)] for at, some in zip(self.positions, wanted, strict=True)])


def plan_passes(rows: Sequence[Encoded]) -> list[list[int]]:
    """Group rows of like length, or with one medium, for passes that need no gradient. Returns their indices."""
    lengths = {row.media_key: row.length for row in rows}

    def order(index: int) -> tuple[int, str, int]:
        media, length = rows[index].media_key, rows[index].length
        return lengths[media] if media else length, media, length

    passes: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(rows)), key=order):
        longest = max(longest, rows[index].length)
        if not passes or len(passes[-1]) >= min(ROWS_PER_PASS, POSITIONS_PER_PASS // longest):
            passes.append([])
            longest = rows[index].length
        passes[-1].append(index)
    return passes


def plan_shared_passes(rows: Sequence[Encoded]) -> list[list[int]]:
    """As `plan_passes`, for a tree of tokens: rows that begin alike go together, and what they share counts once."""
    passes: list[list[int]] = []
    positions = 0
    for index in sorted(range(len(rows)), key=lambda at: rows[at].tokens):
        own = rows[index].length - (common_start([rows[index].inputs, rows[passes[-1][-1]].inputs]) if passes else 0)
        if not passes or len(passes[-1]) == ROWS_PER_PASS or positions + own > POSITIONS_PER_PASS:
            passes.append([])
            positions, own = 0, rows[index].length
        passes[-1].append(index)
        positions += own
    return passes


def common_start(sequences: Iterable[Sequence[int]]) -> int:
    """How many tokens all of them begin with."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))))


def common_ends(sequences: Sequence[Sequence[int]]) -> tuple[int, int]:
    """How many tokens all of them begin with, and how many of the rest they end with."""
    start = common_start(sequences)
    return start, common_start(one[start:][::-1] for one in sequences)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host to the device, without waiting for the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def pad(sequences: Sequence[Sequence[int]], filler: int, device: torch.device, *, left: bool) -> dict[str, Tensor]:
    width = max(map(len, sequences))
    ids = torch.full((len(sequences), width), filler)
    mask = torch.zeros_like(ids)
    for row, sequence in enumerate(sequences):
        span = slice(width - len(sequence), width) if left else slice(len(sequence))
        ids[row, span] = torch.tensor(sequence)
        mask[row, span] = 1
    return {"input_ids": sent(ids, device), "attention_mask": sent(mask, device)}


def padded_batch(rows: Sequence[Encoded], filler: int, device: torch.device) -> Batch:
    """The plain path. Padding goes on the right, where no causal model can see it."""
    width = max(row.length for row in rows)
    positions = [torch.arange(row.length) + number * width for number, row in enumerate(rows)]
    return Batch(rows, dict(pad([row.inputs for row in rows], filler, device, left=False)), positions)


def across_answers(rows: Sequence[Encoded], count: int, seed: int) -> list[Encoded]:
    """A sample without copies, in which each answer has its share of the rows. A random one can miss a label."""
    rows = list(dict.fromkeys(rows))
    if len(rows) <= count:
        return rows
    in_order = sorted(random.Random(seed).sample(rows, len(rows)), key=lambda row: derive_seed(seed, row.targets))
    return [in_order[(2 * at + 1) * len(rows) // (2 * count)] for at in range(count)]
