"""What a model writes by itself. It stands for the general ability that no data set at hand covers."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources

import torch

from parsp_mm.console import progress
from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import Decoded, decode_plainly
from parsp_mm.model.packing import TokenTree, tree_attention
from parsp_mm.model.past import Past
from parsp_mm.model.templates import ANSWER, Tokens
from parsp_mm.model.thinking import thinks
from parsp_mm.model.thoughts import inline

REQUESTS, REQUEST_TOKENS, ANSWER_TOKENS = 96, 28, 48
ROWS_AT_ONCE, CANDIDATES = 48, 50
# A reply with its reasoning has about ten times the tokens.
REASONED_REQUESTS, REPLIES_AT_ONCE = 48, 16


def packaged_prompts(name: str) -> list[Example]:
    entries = json.loads(resources.files(__package__).joinpath(f"{name}_prompts.json").read_text("utf-8"))
    return [Example(entry) if isinstance(entry, str) else Example(*entry) for entry in entries]


def fitting(backbone: Backbone, examples: Sequence[Example], room: int = 0) -> list[tuple[Example, Encoded]]:
    found = []
    for example in examples:
        with suppress(ParspError):
            if (row := backbone.encode(example)).length + room <= backbone.prompter.limit:
                found.append((example, row))
    return found


def own_conversations(backbone: Backbone, count: int = REQUESTS, seed: int | None = None) -> list[Example]:
    """Given only the opening of a user's turn, a chat model writes a request. It then answers these.

    Without a seed, it answers the packaged requests too.
    """
    prompter, generator = backbone.prompter, torch.Generator().manual_seed(seed or 0)
    requests = [example.prompt for example in packaged_prompts("general")]
    requests = requests if seed is None else [] if prompter.template else sample(requests, count, seed)
    opening = prompter.tokens(prompter.render(Example(ANSWER)).partition(ANSWER)[0].rstrip(" "))
    if prompter.template and opening and len(opening) + REQUEST_TOKENS < prompter.limit:
        for tokens in continued(backbone, [opening] * count, REQUEST_TOKENS, generator):
            text = prompter.tokenizer.decode(tokens, skip_special_tokens=True)
            requests.append(re.sub(r"(?s)(.{20,}[.?!:]).*", r"\1", text).strip())
    asked = fitting(backbone, [Example(text) for text in dict.fromkeys(requests) if text], ANSWER_TOKENS)
    if thinks_in_general(backbone):
        asked = sample(asked, REASONED_REQUESTS, seed or 0)
        texts = [
            _reasoned(backbone, one) for one in whole_replies(backbone, [row.prompt for _, row in asked], generator)
        ]
    else:
        answers = continued(backbone, [row.prompt for _, row in asked], ANSWER_TOKENS, generator)
        texts = [prompter.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in answers]
    written = [Example(example.prompt, text) for (example, _), text in zip(asked, texts, strict=True) if text]
    return [example for example, _ in fitting(backbone, written or packaged_prompts("general"))]


def thinks_in_general(backbone: Backbone) -> bool:
    return thinks(backbone, packaged_prompts("general"))


def whole_replies(
    backbone: Backbone, prompts: Sequence[Tokens], generator: torch.Generator | None = None
) -> list[Decoded]:
    """Each as long as a row may be."""
    room = backbone.prompter.limit - max(map(len, prompts), default=0)
    starts = progress(range(0, len(prompts), REPLIES_AT_ONCE), "reasoning")
    return [one for at in starts for one in _plainly(backbone, prompts[at : at + REPLIES_AT_ONCE], room, generator, at)]


def _reasoned(backbone: Backbone, tokens: Decoded) -> str:
    """Nothing, unless it is whole."""
    reasoning, reply = backbone.prompter.replies.parted(backbone.prompter.decode(tokens))
    if not (tokens.has_ended and reply.strip()):
        return ""
    return reply.strip() if reasoning is None else inline(reasoning, reply.strip())


@torch.no_grad()
def continued(
    backbone: Backbone, prompts: Sequence[Tokens], limit: int, generator: torch.Generator | None = None
) -> list[list[int]]:
    """Sampled, or without a generator greedy. Without the token that ends them."""
    written: list[list[int]] = []
    for start in progress(range(0, len(prompts), ROWS_AT_ONCE), "writing"):
        some = prompts[start : start + ROWS_AT_ONCE]
        if backbone.can_share(max(map(len, some)) + limit):
            written += _through_tree(backbone, some, limit, generator)
        else:
            written += _plainly(backbone, some, limit, generator, start)
    return written


@torch.no_grad()
def _plainly(
    backbone: Backbone, prompts: Sequence[Tokens], limit: int, generator: torch.Generator | None, seed: int
) -> list[Decoded]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return decode_plainly(backbone, [Encoded.of(one, (0,)) for one in prompts], limit, sample=bool(generator))


def _through_tree(
    backbone: Backbone, prompts: Sequence[Tokens], limit: int, generator: torch.Generator | None
) -> list[list[int]]:
    tree, rows = TokenTree(backbone.device, Past()), [Encoded.of(prompt, (0,)) for prompt in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    going = list(range(len(prompts)))
    with backbone.computing(), tree_attention(backbone.config):
        for _ in range(limit):
            inputs, places = tree.grow([(*prompts[at], *written[at]) for at in going])
            inputs = backbone.embed(inputs, [rows[at] for at in going], places)
            best = backbone.logits(inputs, torch.stack([own[-1] for own in places])).topk(
                CANDIDATES if generator else 1
            )
            drawn = torch.multinomial(best.values.softmax(dim=1).cpu(), 1, generator=generator or torch.Generator())
            chosen = dict(zip(going, best.indices.cpu().gather(1, drawn).flatten().tolist(), strict=True))
            going = [at for at in going if chosen[at] not in backbone.prompter.stop_tokens]
            for at in going:
                written[at].append(chosen[at])
            if not going:
                break
    return written
