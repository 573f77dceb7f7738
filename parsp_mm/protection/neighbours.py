"""Rows that look like a correction's but are about something else, so that the correction can leave them alone."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Encoded, common_start
from parsp_mm.model.own_text import continued, fitting, packaged_prompts
from parsp_mm.protection.look_alikes import answered_as_now

ROWS, ALTERNATIVES, CANDIDATES = 12, 4, 512
ANSWER_TOKENS = 8
# A token is the subject of an answer's rows if all of them have it, and the model does not see it coming.
FEWEST_ROWS, MOST_CHANCE = 3, 0.2
# The last that they share is the likeliest subject, even if it is the stock example of its kind.
MOST_CHANCE_OF_LAST = 0.9
# Fewer tokens do not say which sentence has begun.
SHORTEST_START = 4


@torch.no_grad()
def neighbours(backbone: Backbone, rows: Sequence[Encoded]) -> list[Encoded]:
    """The rows' prompts, with a token of their subject replaced by like ones, and the model's own answers."""
    prompts = [row.prompt for row in rows]
    start, end = max(1, common_start(prompts)), common_start(prompt[::-1] for prompt in prompts)
    found = []
    for answer, _ in Counter(row.targets for row in rows).most_common(ROWS):
        own = [row for row in rows if row.targets == answer and not row.media]
        counts = Counter(token for row in own for token in set(row.prompt[start : len(row.prompt) - end]))
        in_order = dict.fromkeys(token for row in own[:1] for token in row.prompt[start:])
        shared = [token for token in in_order if counts[token] >= max(FEWEST_ROWS, len(own))]
        for token in shared:
            places = {row: row.prompt.index(token, start) for row in own[:ROWS]}
            # Kept prompts have no logits.
            with backbone.keeping(None), backbone.batch(list(places)) as batch:
                chances = backbone.logits(batch.inputs, batch.locate([[at - 1] for at in places.values()])).softmax(1)
            if fmean(chances[:, token].tolist()) < (MOST_CHANCE_OF_LAST if token == shared[-1] else MOST_CHANCE):
                likely = [one for one in _stand_ins(backbone, token, chances) if one not in counts]
                for number, (row, at) in enumerate(places.items()):
                    others = likely[number % 4 :: 4]
                    found += [(*row.prompt[:at], one, *row.prompt[at + 1 :]) for one in others]
    room = min([ANSWER_TOKENS, *(backbone.context - len(prompt) for prompt in found)])
    return answered_as_now(backbone, found, room)


def misplaced_labels(backbone: Backbone, rows: Sequence[Encoded]) -> list[Encoded]:
    """The rows' labels as answers to general requests. Holding them keeps a label's start from bringing its end
    in any text, as `b` would bring `illing`.
    """
    labels = Counter(row.targets for row in rows if row.has_label)
    pairs = zip(_general_prompts(backbone, rows), cycle(label for label, _ in labels.most_common(ROWS)), strict=False)
    return [Encoded.of(prompt, label) for prompt, label in pairs]


def amended_sentences(backbone: Backbone, rows: Sequence[Encoded]) -> list[Encoded]:
    """An answer that begins as it did and ends otherwise is to end so after any request. Only its end is trained."""
    plain = list({row.targets: row for row in rows if not (row.media or row.is_document)}.values())[:ROWS]
    given = zip(plain, continued(backbone, [row.prompt for row in plain], LONGEST_LABEL), strict=True)
    cuts = [(row.targets[:LONGEST_LABEL], common_start([row.targets, tuple(own)])) for row, own in given]
    cuts = [(answer, at) for answer, at in cuts if SHORTEST_START <= at < len(answer) - 1]
    pairs = zip(_general_prompts(backbone, rows), cycle(cuts), strict=False)
    return [Encoded.of((*prompt, *answer[:at]), answer[at:]) for prompt, (answer, at) in pairs]


def _general_prompts(backbone: Backbone, rows: Sequence[Encoded]) -> list[tuple[int, ...]]:
    taught, general = {row.prompt for row in rows}, fitting(backbone, packaged_prompts("general")[::2], LONGEST_LABEL)
    return [row.prompt for _, row in general if row.prompt not in taught]


def _stand_ins(backbone: Backbone, token: int, chances: Tensor) -> list[int]:
    """The nearest ones matter most, since they are hardest to tell from the subject. A respelling is left out."""
    likely = chances.log().mean(dim=0).topk(min(CANDIDATES, chances.shape[1])).indices.tolist()
    words = {one: backbone.prompter.decode([one]).strip().lower() for one in (token, *likely)}
    others, table = [one for one in likely if words[one] != words[token]], backbone.model.get_input_embeddings().weight
    likeness = cosine_similarity(table[others].float(), table[token].float()[None])
    return [others[at] for at in likeness.argsort(descending=True)[: 4 * ALTERNATIVES].tolist()]
