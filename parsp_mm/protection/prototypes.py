"""What the rows of a label have in common, and rows made up from that.

A task never sees the labels that come later, and no moment says where one label should end and another begin.
Rehearsing made-up rows beside the new ones does.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from parsp_mm.hashing import digest
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Encoded, Medium, Span, common_ends

# What fewer rows have in common would be little else than a row.
FEWEST_ROWS = 3
MOST_TOKENS, MOST_SLOTS = 256, 64
MEDIUM, PLACEHOLDER = -1, -2
FEATURE = "feature/"


@dataclass(frozen=True)
class Prototype:
    answer: tuple[int, ...]
    tokens: tuple[int, ...]
    """Those that several of its prompts have, in their usual order. `MEDIUM` stands for a picture or a clip."""
    shares: tuple[float, ...]
    """Of its prompts, that have each token."""
    medium: tuple[int, ...] = ()
    """The tokens that one of its media took."""
    features: dict[str, Tensor] = field(default_factory=dict)
    """The mean of its media's features, in a few slots from start to end."""

    @property
    def frame(self) -> set[int]:
        return {token for token, share in zip(self.tokens, self.shares, strict=True) if share == 1}

    def to_tensors(self) -> dict[str, Tensor]:
        lists = {name: torch.tensor(getattr(self, name), dtype=torch.int32) for name in ("answer", "tokens", "medium")}
        features = {FEATURE + name: values for name, values in self.features.items()}
        return lists | features | {"shares": torch.tensor(self.shares)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Prototype":
        lists = [tuple(tensors[name].tolist()) for name in ("answer", "tokens", "shares", "medium")]
        features = {name.removeprefix(FEATURE): one for name, one in tensors.items() if name.startswith(FEATURE)}
        return cls(lists[0], lists[1], lists[2], lists[3], features)

    def made_up(self, generator: random.Random, scatter: Sequence[Mapping[str, Tensor]] = ()) -> Encoded:
        """Each token comes as often as it did."""
        prompt = [token for token, share in zip(self.tokens, self.shares, strict=True) if generator.random() < share]
        if not self.medium:
            # Without a template, the draw may leave no token to answer after.
            return Encoded.of(prompt or self.tokens[:1] or self.answer[:1], self.answer)
        medium = self.drawn(generator, scatter, self.medium.count(PLACEHOLDER), self.features)
        start = prompt.index(MEDIUM)
        prompt[start : start + 1] = [medium.symbol if token == PLACEHOLDER else token for token in self.medium]
        span = Span(medium, tuple(at for at, token in enumerate(prompt) if token < 0), start)
        return Encoded.of(prompt, self.answer, media=(span,))

    def drawn(
        self, generator: random.Random, scatter: Sequence[Mapping[str, Tensor]], count: int, like: Mapping[str, Tensor]
    ) -> Medium:
        """The mean medium plus one of the scatter, in that many tokens, at the positions of some other features."""
        moved = generator.choice(scatter or [{}])
        features = {
            name: like[name]
            if name == "positions"
            else _resampled(mean, count) + _resampled(moved.get(name, 0 * mean), count)
            for name, mean in self.features.items()
        }
        return Medium("", "", digest(generator.random()), features)


def frame_of(rows: Sequence[Encoded]) -> set[int]:
    """The tokens that all of their prompts have."""
    return set.intersection(*(set(without_medium(row)) for row in rows))


def by_label(rows: Sequence[Encoded]) -> list[list[Encoded]]:
    """The rows of each answer that several give, where it ends its row and follows at most one medium."""
    groups = defaultdict(list)
    for row in dict.fromkeys(rows):
        is_plain = len(row.prompt) + len(row.targets) == len(row.tokens) and not (row.classes or row.focus)
        if is_plain and len(row.media) <= 1 and not (row.subject or row.is_made_up):
            groups[row.targets, tuple(span.medium.kind for span in row.media)].append(row)
    return [some for some in groups.values() if len(some) >= FEWEST_ROWS]


def prototype_of(backbone: Backbone, rows: Sequence[Encoded]) -> Prototype:
    prompts = [without_medium(row) for row in rows]
    start, end = common_ends(prompts)
    places = defaultdict(list)
    for middle in (prompt[start : len(prompt) - end] for prompt in prompts):
        for token in set(middle):
            places[token].append(middle.index(token))
    counts = Counter({token: len(own) for token, own in places.items() if len(own) > 1})
    kept = sorted((token for token, _ in counts.most_common(MOST_TOKENS)), key=lambda token: fmean(places[token]))
    tokens = (*prompts[0][:start], *kept, *prompts[0][len(prompts[0]) - end :])
    shares = (*[1.0] * start, *(counts[token] / len(rows) for token in kept), *[1.0] * end)
    prototype = Prototype(rows[0].targets[:LONGEST_LABEL], tokens, shares)
    if not rows[0].media:
        return prototype
    span, slots = rows[0].media[0], min(MOST_SLOTS, len(rows[0].media[0].places))
    medium = tuple(PLACEHOLDER if token < 0 else token for token in rows[0].tokens[span.start : span.places[-1] + 1])
    found = [backbone.features(row.media[0].medium) for row in rows]
    features = {
        name: first if name == "positions" else torch.stack([_resampled(one[name], slots) for one in found]).mean(0)
        for name, first in found[0].items()
    }
    return replace(prototype, medium=medium, features=features)


def scatter_of(backbone: Backbone, rows: Sequence[Encoded], prototype: Prototype) -> list[dict[str, Tensor]]:
    """How each row's medium differs from the label's mean, either way."""
    means = {name: mean for name, mean in prototype.features.items() if name != "positions"}
    found = [backbone.features(row.media[0].medium) for row in rows if row.media]
    return [
        {name: sign * (_resampled(one[name], len(mean)) - mean) for name, mean in means.items()}
        for one in found
        for sign in (1, -1)
    ]


def without_medium(row: Encoded) -> tuple[int, ...]:
    if not row.media:
        return row.prompt
    return (*row.prompt[: row.media[0].start], MEDIUM, *row.prompt[row.media[0].places[-1] + 1 :])


def _resampled(features: Tensor, count: int) -> Tensor:
    flat = features.flatten(1).float()
    return adaptive_avg_pool1d(flat.T, count).T.reshape(count, *features.shape[1:]).contiguous()
