"""A document's sentences, each on its own. A fact seen only after its whole page is recalled only there."""

from itertools import pairwise

from parsp_mm.model.batches import Encoded
from parsp_mm.model.prompts import Prompter

ENDINGS = (".", "!", "?", "\n", "\u3002")
SHORTEST = 12


def sentences_of(prompter: Prompter, row: Encoded) -> list[Encoded]:
    """None, unless the row is a document of several."""
    if not row.is_document:
        return []
    cuts = [0]
    for at, token in enumerate(row.tokens[: len(row.tokens) - SHORTEST], start=1):
        if at - cuts[-1] >= SHORTEST and prompter.decode([token]).endswith(ENDINGS):
            cuts.append(at)
    # The first has nothing before it in the document either.
    spans = list(pairwise([*cuts, len(row.tokens)]))[1:]
    return [Encoded.of(row.tokens[start : start + 1], row.tokens[start + 1 : end]) for start, end in spans]
