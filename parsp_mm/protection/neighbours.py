"""Requests that look like a correction's but are about something else, so that the correction can leave them alone."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean

import torch

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded

ROWS, ALTERNATIVES = 12, 4
# A token is the subject of an answer's rows if all of them have it, and the model does not see it coming.
FEWEST_ROWS, MOST_CHANCE = 3, 0.2


@torch.no_grad()
def neighbours(backbone: Backbone, rows: Sequence[Encoded]) -> list[Encoded]:
    """The rows' prompts, with a token of their subject replaced by others that the model finds likely there."""
    prompts = [row.prompt for row in rows]
    start, end = max(1, _common(prompts)), _common([prompt[::-1] for prompt in prompts])
    found = []
    for answer, _ in Counter(row.targets for row in rows).most_common(ROWS):
        own = [row for row in rows if row.targets == answer and not row.media]
        counts = Counter(token for row in own for token in set(row.prompt[start : len(row.prompt) - end]))
        for token in (token for token, count in counts.items() if count >= max(FEWEST_ROWS, len(own))):
            places = {row: row.prompt.index(token, start) for row in own[:ROWS]}
            with backbone.batch(list(places)) as batch:
                chances = backbone.logits(batch.inputs, batch.locate([[at - 1] for at in places.values()])).softmax(1)
            if fmean(chances[:, token].tolist()) < MOST_CHANCE:
                likely = [
                    one
                    for one in chances.log().mean(dim=0).topk(4 * ALTERNATIVES).indices.tolist()
                    if one not in counts
                ]
                for number, (row, at) in enumerate(places.items()):
                    others = likely[number % 4 :: 4]
                    found += [Encoded.of((*row.prompt[:at], one, *row.prompt[at + 1 :]), answer[:1]) for one in others]
    return found


def _common(prompts: Sequence[Sequence[int]]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))
