"""What an adapter that the run started from answers under a task's instruction. None of its rows is known."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_ends
from parsp_mm.model.own_text import continued, packaged_prompts
from parsp_mm.protection.look_alikes import answered_as_now
from parsp_mm.protection.prototypes import FEWEST_ROWS, Prototype

ANSWER_TOKENS, REQUEST_WORDS, ROWS_A_LABEL = 8, 12, 24


def inherited_rows(backbone: Backbone, rows: Sequence[Encoded], known: Sequence[Prototype], seed: int) -> list[Encoded]:
    """Short answers that recur are the adapter's labels. They are rehearsed on the general requests that get them,
    and on requests made of their own words. Any other answer to those is held.
    """
    prompts, prompter = [row.prompt for row in rows if not (row.media or row.is_document)], backbone.prompter
    if len(set(prompts)) < 2:
        return []
    start, end = common_ends(prompts)
    before, after = prompts[0][:start], prompts[0][len(prompts[0]) - end :]

    def framed(requests: Sequence[Sequence[str]]) -> list[tuple[int, ...]]:
        encoded = (prompter.tokenizer.encode(" ".join(words), add_special_tokens=False) for words in requests)
        found = [(*before, *tokens, *after) for tokens in encoded]
        return [prompt for prompt in found if len(prompt) + ANSWER_TOKENS <= backbone.context]

    general = [one.prompt.split()[:REQUEST_WORDS] for one in packaged_prompts("general")]
    given = continued(backbone, [*framed(general), *prompts], ANSWER_TOKENS)
    counts = Counter(prompter.decode(tokens) for tokens in given if len(tokens) < ANSWER_TOKENS)
    taught = {prompter.answer_text(one) for one in (*(row.targets for row in rows), *(one.answer for one in known))}
    labels = [label for label, count in counts.items() if count >= FEWEST_ROWS and label not in taught]
    if not labels:
        return []
    generator = random.Random(seed)
    requests = [prompter.decode([*one[start : len(one) - end]]).split() for one in prompts]
    # The task's commonest words say how people ask, and not what for.
    fillers = [word for word, _ in Counter(word for words in requests for word in words).most_common(REQUEST_WORDS)]
    named = [
        [*generator.choices(fillers or [""], k=generator.randint(1, 4)), *label.replace("_", " ").split()]
        for label in labels
        for _ in range(ROWS_A_LABEL)
    ]
    asked = answered_as_now(backbone, framed([*general, *named]), ANSWER_TOKENS)
    return [replace(row, held=None) if prompter.answer_text(row.targets) in labels else row for row in asked]
