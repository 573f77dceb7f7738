"""Encoded rows and batches: all that attribution, remembering, training and scoring know of a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ROWS_PER_PASS = 32
POSITIONS_PER_PASS = 4096


@dataclass(frozen=True)
class Medium:
    path: str
    key: str
    """Of its content."""

    @property
    def symbol(self) -> int:
        """Stands for its placeholders in a prompt, so that only rows with the same medium share them."""
        return -1 - int(self.key[:15], 16)


@dataclass(frozen=True)
class Encoded:
    prompt: tuple[int, ...]
    targets: tuple[int, ...]
    """The classes to predict in turn: the answer's tokens, then the end token."""
    was_cut: bool = False
    medium: Medium | None = None
    classes: tuple[str, ...] = ()
    """For a classifier, those that the target is one of."""

    @property
    def placeholders(self) -> list[int]:
        return [at for at, token in enumerate(self.prompt) if token < 0]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.prompt + self.targets[:-1]

    @property
    def length(self) -> int:
        """Positions that the model computes. The last `len(targets)` of them predict the targets."""
        return len(self.prompt) + len(self.targets) - 1


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Encoded]
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    positions: list[Tensor]
    """For each row, where its positions lie in an activation flattened to [positions, width]. Rows may share some."""

    @property
    def answer_positions(self) -> Tensor:
        return torch.cat([at[-len(row.targets) :] for row, at in zip(self.rows, self.positions, strict=True)])

    @property
    def targets(self) -> Tensor:
        return torch.tensor([target for row in self.rows for target in row.targets])

    def locate(self, wanted: Sequence[Sequence[int]]) -> Tensor:
        """Flat indices of the given positions of each row."""
        return torch.cat([at[list(some)] for at, some in zip(self.positions, wanted, strict=True)])


def plan_passes(rows: Sequence[Encoded]) -> list[list[int]]:
    """Group rows of like length, or with one medium, for passes that need no gradient. Returns their indices."""
    lengths = {row.medium: row.length for row in rows}

    def order(index: int) -> tuple[int, str, int]:
        medium, length = rows[index].medium, rows[index].length
        return (lengths[medium], medium.key, length) if medium else (length, "", length)

    passes: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(rows)), key=order):
        longest = max(longest, rows[index].length)
        if not passes or len(passes[-1]) >= min(ROWS_PER_PASS, POSITIONS_PER_PASS // longest):
            passes.append([])
            longest = rows[index].length
        passes[-1].append(index)
    return passes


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
