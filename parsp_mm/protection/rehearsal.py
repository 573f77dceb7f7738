"""Which old labels a task rehearses: those that its own rows could be taken for."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Encoded, across_answers
from parsp_mm.model.decoding import answer
from parsp_mm.protection.look_alikes import held
from parsp_mm.protection.prototypes import Prototype, frame_of

ROWS_ASKED = 32
# A label that the model gives to the new rows, or that begins as their answers do, counts this many times more.
RIVALRY = 8
# Likeness falls off with this power of the share of their wording that two kinds of request have in common.
SHARPNESS = 4
MOST_ROWS_A_LABEL = 16
# Low enough for three labels to be merged into one.
OVERRULED_SHARE = 0.25
FEWEST_WORDS_OF_REPLY = 5


@torch.no_grad()
def made_up_rows(
    backbone: Backbone,
    old: Sequence[Prototype],
    rows: Sequence[Encoded],
    most: int,
    seed: int,
    *,
    corrects: bool,
    scatter: Sequence[Mapping[str, Tensor]] = (),
) -> list[Encoded]:
    asked = across_answers(rows, ROWS_ASKED, seed)
    if corrects and old:
        wanted = [backbone.prompter.answer_text(row.targets[:LONGEST_LABEL]) for row in asked]
        gone = overruled(list(zip(wanted, answer(backbone, asked, LONGEST_LABEL), strict=True)))
        old = [label for label in old if backbone.prompter.answer_text(label.answer) not in gone]
    if not (old and most):
        return []
    frame, generator = frame_of(rows), random.Random(seed)
    likeness = torch.tensor([_overlap(frame, label.frame) for label in old]) ** SHARPNESS
    weights = likeness * (1 + RIVALRY * _rivalry(backbone, asked)[[label.answer[0] for label in old]])
    count = min(most, MOST_ROWS_A_LABEL * float(likeness.sum()))
    shares = (weights * count / weights.sum().clamp(min=1e-9)).tolist()
    found = [
        label.made_up(generator, scatter)
        for label, share in zip(old, shares, strict=True)
        for _ in range(int(share + generator.random()))
    ]
    # A reply's few requests may share no word. Trained on that, it would become the answer to anything.
    replies = {one for one in {row.targets for row in found} if is_reply(backbone, one)}
    trained = [row for row in found if row.targets not in replies]
    return trained + held(backbone, [row for row in found if row.targets in replies])


def _overlap(first: set[int], second: set[int]) -> float:
    """Plain text has no frame, and is all framed alike."""
    return len(first & second) / len(first | second) if first or second else 1.0


def is_reply(backbone: Backbone, answer: Sequence[int]) -> bool:
    """A shorter answer is a label, which every request is meant to get one of."""
    return len(backbone.prompter.answer_text(answer).split()) >= FEWEST_WORDS_OF_REPLY


def _rivalry(backbone: Backbone, rows: Sequence[Encoded]) -> Tensor:
    """For each token, its highest chance to begin the answer to one of the rows. Their own first tokens have 1."""
    found = torch.zeros(backbone.head_module.out_features).index_fill(0, torch.tensor([r.targets[0] for r in rows]), 1)
    for group in backbone.passes(rows):
        with backbone.batch([rows[at].up_to(1) for at in group]) as batch:
            chances = backbone.logits(batch.inputs, batch.answer_positions).softmax(dim=1)
        found = found.maximum(chances.amax(dim=0).cpu())
    return found


def overruled(answers: Sequence[tuple[str, str]]) -> set[str]:
    """Of what a correction's rows are to get and what they get now. A label that few are mistaken for still holds."""
    rows = Counter(right for right, _ in answers)
    shares = ((right, given, count / rows[right]) for (right, given), count in Counter(answers).items())
    return {given for right, given, share in shares if given != right and share >= OVERRULED_SHARE}
