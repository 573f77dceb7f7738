"""A model that reasons before it answers must go on doing so when it is taught rows that have no reasoning.

It reads its own reasoning on such a row, which is not trained, and learns the answer after that.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from parsp_mm.console import notice, progress
from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, plan_passes
from parsp_mm.model.decoding import Decoded, decode_greedily, prompt_ending, thought_end, with_reasoning

ROWS_ASKED = 4


def thinks(backbone: Backbone, examples: Sequence[Example]) -> bool:
    """On any of a few of these rows. The template cannot say, since a base model may have the same one.

    It takes one pass if the model begins with anything but a thought.
    """
    if backbone.task_heads or not (thoughts := backbone.prompter.thoughts):
        return False
    rows = []
    for example in sample([one for one in examples if not one.text], ROWS_ASKED, 0):
        with suppress(ParspError):
            rows.append(backbone.encode(example.questions()[0]))
    rows = [row for row in rows if not thoughts.is_closed_by(prompt_ending(backbone, row))]
    # Where the prompt opens a thought, any text looks like one, and only its end tells.
    start = len(backbone.prompter.tokens(thoughts.opening + thoughts.closing)) + 2
    for tokens in _begun(backbone, rows, backbone.prompter.limit if thoughts.is_prompted else start):
        reasoning, reply = thoughts.in_reply(backbone.prompter.decode(tokens))
        if reasoning and reasoning.strip() and (not thoughts.is_prompted or (reply and tokens.has_ended)):
            return True
    return False


def with_own_reasoning(
    backbone: Backbone, examples: Sequence[Example], max_text_tokens: int | None, cut: str
) -> list[Encoded]:
    """The rows to learn from, for a model that thinks. They depend on its weights."""
    rows = [row for one in examples for row in backbone.windows(one, max_text_tokens, cut, thinks=True)]
    # As a server would ask them. Their answers are no drafts of what comes first.
    asked = {row: Encoded.of(row.prompt[: -row.answered], (0,), media=row.media) for row in rows if row.answered}
    if not (prompts := list(dict.fromkeys(asked.values()))):
        return rows
    notice(
        f"The model reasons before it answers, so it writes its own reasoning for {len(prompts)} rows that have none. "
        "To teach it to answer at once, turn thinking off (docs/serving.md)."
    )
    written: dict[Encoded, Decoded] = {}
    for group in progress(plan_passes(prompts), "reasoning"):
        some = [prompts[at] for at in group]
        written.update(zip(some, _begun(backbone, some, backbone.prompter.limit), strict=True))
    return [_after_thought(backbone, row, written[asked[row]]) if row.answered else row for row in rows]


def _begun(backbone: Backbone, rows: Sequence[Encoded], room: int) -> list[Decoded]:
    """Any reasoning, and the first tokens of the answer."""
    # A user may encode rows while weights train in fp32.
    with backbone.evaluating(), backbone.mixing_types():
        return with_reasoning(backbone, rows, decode_greedily(backbone, rows, 1), 1, room) if rows else []


def _after_thought(backbone: Backbone, row: Encoded, written: list[int]) -> Encoded:
    """The row keeps its empty thought if the model's own does not end, or does not fit."""
    start, end = len(row.prompt) - row.answered, thought_end(backbone.prompter, written)
    rest = start + thought_end(backbone.prompter, list(row.prompt[start:]))
    if end > len(written) or row.length + start + end - rest > backbone.prompter.limit:
        return row
    return replace(
        row,
        tokens=(*row.tokens[:start], *written[:end], *row.tokens[rest:]),
        trained=(0.0,) * (start + end) + row.trained[rest:],
        answered=row.answered + start + end - rest,
    )
