"""What a model says about made-up media. It stands for its sight and hearing, as its own text does for the rest."""

from collections.abc import Sequence

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import ROWS_PER_PASS, Encoded
from parsp_mm.model.decoding import decode_greedily
from parsp_mm.model.own_text import ANSWER_TOKENS, fitting

# The seeds of the requests that are protected, and of those on which drift is measured.
PROTECTED, MEASURED = range(4, 20), range(4)


def media_requests(backbone: Backbone, seeds: range) -> dict[str, list[Encoded]]:
    """By kind, for each kind of which all fit in a row."""
    asked = backbone.made_up_requests(seeds)
    found = {kind: [row for _, row in fitting(backbone, own, ANSWER_TOKENS)] for kind, own in asked.items()}
    return {kind: rows for kind, rows in found.items() if len(rows) == len(seeds)}


def with_own_answers(backbone: Backbone, rows: Sequence[Encoded]) -> list[Encoded]:
    starts, end = range(0, len(rows), ROWS_PER_PASS), backbone.prompter.end_token
    replies = [one for at in starts for one in decode_greedily(backbone, rows[at : at + ROWS_PER_PASS], ANSWER_TOKENS)]
    return [
        Encoded.of(row.prompt, [*reply, end][:ANSWER_TOKENS], media=row.media)
        for row, reply in zip(rows, replies, strict=True)
    ]
