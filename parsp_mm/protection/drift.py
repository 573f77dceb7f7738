"""Drift: KL(base || taught) per token, over the base model's own answers to requests that nothing protects."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from parsp_mm.data.examples import Example
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.own_media import MEASURED, media_requests, with_own_answers
from parsp_mm.model.own_text import continued, fitting, thinks_in_general, whole_replies

TEXT = "text"
ANSWER_TOKENS = 48
# The other tokens count as one, so that a run need not keep the base model to be compared with it.
LIKELIEST = 128
ROWS_PER_PASS = 8


def base_answers(backbone: Backbone, requests: Sequence[Example]) -> dict[str, Tensor]:
    """All that `drift` needs of the base model."""
    prompts = [row.prompt for _, row in fitting(backbone, requests, ANSWER_TOKENS)]
    if thinks_in_general(backbone):
        replies = [
            [*one, backbone.prompter.end_token][: len(one) + one.has_ended] for one in whole_replies(backbone, prompts)
        ]
    else:
        replies = [
            [*one, backbone.prompter.end_token][:ANSWER_TOKENS] for one in continued(backbone, prompts, ANSWER_TOKENS)
        ]
    return _stored(backbone, [Encoded.of(prompt, tokens) for prompt, tokens in zip(prompts, replies, strict=True)])


def base_answers_about(backbone: Backbone, requests: Mapping[str, Sequence[Encoded]]) -> dict[str, Tensor]:
    """The same for each kind of medium."""
    return {
        _stored_name(kind, name): tensor
        for kind, rows in requests.items()
        for name, tensor in _stored(backbone, with_own_answers(backbone, rows)).items()
    }


def _stored_name(kind: str, name: str) -> str:
    return name if kind == TEXT else f"{kind}.{name}"


def _stored(backbone: Backbone, rows: Sequence[Encoded]) -> dict[str, Tensor]:
    if not rows:
        return {}
    tokens, log_chances = likeliest(backbone, rows)
    return {
        "tokens": torch.tensor([token for row in rows for token in row.tokens]),
        "lengths": torch.tensor([(len(row.prompt), len(row.targets)) for row in rows]),
        "likeliest": tokens.int(),
        "log_chances": log_chances,
    }


def base_rows(backbone: Backbone, base: Mapping[str, Tensor]) -> dict[str, list[Encoded]]:
    """The base model's answers, by modality. The media are not stored, but made again."""

    def answers(kind: str) -> list[tuple[list[int], list[int]]]:
        tokens, lengths = base[_stored_name(kind, "tokens")], base[_stored_name(kind, "lengths")]
        parts = [part.tolist() for part in tokens.split(lengths.flatten().tolist())]
        return list(zip(parts[::2], parts[1::2], strict=True))

    rows = {TEXT: [Encoded.of(*pair) for pair in answers(TEXT)]}
    for kind, requests in media_requests(backbone, MEASURED).items():
        if _stored_name(kind, "tokens") in base:
            pairs = zip(requests, answers(kind), strict=True)
            rows[kind] = [Encoded.of(row.prompt, targets, media=row.media) for row, (_, targets) in pairs]
    return rows


def drift(backbone: Backbone, base: Mapping[str, Tensor]) -> dict[str, float]:
    """By modality."""
    drifts = {}
    for kind, rows in base_rows(backbone, base).items():
        found, start = [], 0
        for chances in _log_chances(backbone, rows):
            tokens = base[_stored_name(kind, "likeliest")][start : start + len(chances)].to(chances.device, torch.long)
            found.append(chances.gather(1, tokens).cpu())
            start += len(chances)
        before = base[_stored_name(kind, "log_chances")].double()
        drifts[kind] = max(0.0, float(divergence(before, torch.cat(found).double()).mean()))
    return drifts


def likeliest(backbone: Backbone, rows: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    """For each target, the likeliest tokens and their log-probabilities."""
    best = [chances.topk(min(LIKELIEST, chances.shape[1] - 1)) for chances in _log_chances(backbone, rows)]
    return torch.cat([one.indices for one in best]).cpu(), torch.cat([one.values for one in best]).cpu()


def divergence(before: Tensor, after: Tensor) -> Tensor:
    """At each position, from the log-probabilities of the same tokens."""
    before, after = _with_rest(before), _with_rest(after)
    return (before.exp() * (before - after)).sum(dim=1)


def _with_rest(log_chances: Tensor) -> Tensor:
    return torch.cat([log_chances, (1 - log_chances.exp().sum(dim=1, keepdim=True)).clamp(min=1e-7).log()], dim=1)


def _log_chances(backbone: Backbone, rows: Sequence[Encoded]) -> Iterator[Tensor]:
    count = max(1, ROWS_PER_PASS * ANSWER_TOKENS // max([ANSWER_TOKENS, *(len(row.targets) for row in rows)]))
    for start in range(0, len(rows), count):
        with torch.no_grad(), backbone.batch(rows[start : start + count]) as batch:
            logits = backbone.logits(batch.inputs, batch.answer_positions)
        yield logits.log_softmax(dim=1)
