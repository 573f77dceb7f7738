"""Labels that begin alike. After their common start, a new one would take the old one's rows too."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from parsp_mm.hashing import derive_seed
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Encoded, across_answers
from parsp_mm.model.own_text import continued

# The mean of fewer rows would be little else than a row.
FEWEST_ROWS = 3
MOST_STEPS = 256
ROWS_ASKED = 16


class Step(NamedTuple):
    """A token of a label, other than its first."""

    start: int
    """A digest of the tokens before it."""
    token: int


def steps_of(row: Encoded) -> dict[int, Step]:
    """By the position that predicts each."""
    count = len(row.targets) * row.has_label
    return {row.predicting[at]: Step(derive_seed(row.targets[:at]), row.targets[at]) for at in range(1, count)}


def averaging(rows: Sequence[Encoded], places: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """The commonest steps [steps, 2], and each place's weight in their means [steps, places].

    A place is the index of a row, and a position in it.
    """
    answers = Counter(row.targets for row in rows)
    by_row = [steps_of(row) if answers[row.targets] >= FEWEST_ROWS else {} for row in rows]
    found = [by_row[index].get(at) for index, at in places]
    counts = {
        step: count for step, count in Counter(filter(None, found)).most_common(MOST_STEPS) if count >= FEWEST_ROWS
    }
    numbers = {step: number for number, step in enumerate(counts)}
    is_step = torch.arange(len(counts))[:, None] == torch.tensor([numbers.get(one, -1) if one else -1 for one in found])
    return torch.tensor(list(counts)).long().view(-1, 2), is_step / is_step.sum(dim=1, keepdim=True)


def contested(steps: Tensor, rows: Sequence[Encoded]) -> Tensor:
    """A weight for each old step, which is 0 unless some row goes on from its start with another token.

    Those with one start share a weight of 1. Holding a great many labels fast would leave no room to learn in.
    """
    taught: dict[int, set[int]] = {}
    for row in {row.targets: row for row in rows}.values():
        for start, token in steps_of(row).values():
            taught.setdefault(start, set()).add(token)
    starts = [start if taught.get(start, set()) - {token} else None for start, token in steps.tolist()]
    counts = Counter(starts)
    return torch.tensor([0.0 if start is None else 1 / counts[start] for start in starts])


def gives_old_labels(backbone: Backbone, rows: Sequence[Encoded], steps: Tensor) -> bool:
    """Whether the model answers at least half of the rows with a label that has one of these steps."""
    fitting = [row for row in rows if not row.media and len(row.prompt) + LONGEST_LABEL <= backbone.context]
    given = continued(backbone, [row.prompt for row in across_answers(fitting, ROWS_ASKED, 0)], LONGEST_LABEL)
    labels = {start for start, token in steps.tolist() if token in backbone.prompter.stop_tokens}
    return 2 * sum(derive_seed(tuple(tokens)) in labels for tokens in given) >= max(1, len(given))
