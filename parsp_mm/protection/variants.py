"""Variants of a label's rows with a medium. A few pictures or clips are soon learned by heart, and variants are not."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.protection.prototypes import Prototype, by_label, prototype_of, scatter_of, without_medium


@dataclass(frozen=True)
class Variants:
    """In a variant, the medium is its label's mean one, plus how some row of the task differs from its own label's."""

    labels: dict[Hashable, list[Prototype]]
    """Those whose rows all have one prompt. Elsewhere an answer may not follow from the medium alone."""
    scatter: list[dict[str, Tensor]]

    @classmethod
    def find(cls, backbone: Backbone, rows: Sequence[Encoded], old: Sequence[Prototype]) -> Self:
        own = [(some, prototype_of(backbone, some)) for some in by_label(rows) if some[0].media]
        labels: dict[Hashable, list[Prototype]] = {}
        for is_old, label in [(False, label) for _, label in own] + [(True, label) for label in old]:
            if label.medium and min(label.shares) == 1:
                labels.setdefault((is_old, label.answer, label.tokens), []).append(label)
        return cls(labels, [one for some, label in own for one in scatter_of(backbone, some, label)])

    def can_vary(self, row: Encoded) -> bool:
        return len(row.media) == 1 and not row.held and _label_key(row) in self.labels

    def of(self, backbone: Backbone, row: Encoded, generator: random.Random) -> Encoded:
        """It takes as many tokens as the row, so that no label can be told by its length."""
        (span,), label = row.media, generator.choice(self.labels[_label_key(row)])
        medium = label.drawn(generator, self.scatter, len(span.places), backbone.features(span.medium))
        tokens = tuple(medium.symbol if token < 0 else token for token in row.tokens)
        return replace(row, tokens=tokens, media=(replace(span, medium=medium),))

    def among(self, backbone: Backbone, rows: Sequence[Encoded], share: float, seed: int) -> list[Encoded]:
        """The rows, with a variant in place of that share of the real ones, and of all that are made up."""
        generator = random.Random(seed)
        return [
            self.of(backbone, row, generator)
            if self.can_vary(row) and (_is_rehearsed(row) or generator.random() < share)
            else row
            for row in rows
        ]


def _is_rehearsed(row: Encoded) -> bool:
    return row.media[0].medium.features is not None


def _label_key(row: Encoded) -> Hashable:
    """An earlier task may have had the same label in other voices, which its rehearsal is to keep."""
    return _is_rehearsed(row), row.targets, without_medium(row)
