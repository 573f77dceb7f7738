"""Divide a tree of tokens into calls of attention, so that memory stays linear in the tokens.

A path lists a row's tokens by their numbers in the tree. Those from its `first` on are its own, and are this pass's
next queries. This pass's tokens are numbered from `start`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from parsp_mm.model.batches import sent

SMALLEST_GROUP = 16
MOST_QUERIES = 256
# One call serves all rows while it copies a key no more often than this, and its mask is no larger than that.
MOST_COPIES, MOST_MASKED = 6, 2**20

Span = tuple[Tensor, Tensor]
"""A path, and the depths of some queries on it."""


@dataclass(frozen=True)
class Part:
    """One call."""

    queries: Tensor
    """[groups, queries] into this pass's tokens."""
    keys: Tensor
    """[groups, keys] into the tokens of all passes so far."""
    back: Tensor
    """The queries that count, in the order of the pass's tokens, into the flattened groups."""
    visible: Callable[[], Tensor | None]
    """[groups, 1, queries, keys]; None is plainly causal."""
    is_computed_twice: bool = False
    """Its keys and its mask are made again for the backward pass, not kept."""


def plan_parts(paths: Sequence[Tensor], firsts: Sequence[int], start: int, device: torch.device) -> list[Part]:
    # The first row brings the shared prefix too. Splitting it spares the others from being padded to its length.
    counts = [len(path) - first for path, first in zip(paths, firsts, strict=True)]
    size = max(SMALLEST_GROUP, max(counts[1:], default=counts[0]))
    rows = [(path, first) for path, first in zip(paths, firsts, strict=True) if first < len(path)]
    spans, tokens = _spans(rows, size), start + sum(counts)
    gathered = len(spans) * max(map(len, paths))
    if gathered <= MOST_COPIES * max(tokens, MOST_QUERIES) and gathered * min(size, max(counts)) <= MOST_MASKED:
        return [_padded(spans, start, device)]
    parts: list[Part] = []
    for is_long, some in groupby(rows, lambda row: len(row[0]) - row[1] >= max(row[1], MOST_QUERIES // 2)):
        if is_long:
            parts += [_causal(path, first, start, device) for path, first in some]
        else:
            parts += [_joint(few, start, device) for few in _bundles(_spans(list(some), MOST_QUERIES))]
    return parts


def _spans(rows: Sequence[tuple[Tensor, int]], size: int) -> list[Span]:
    return [(path, depths) for path, first in rows for depths in torch.arange(first, len(path)).split(size)]


def _bundles(spans: Sequence[Span]) -> Iterator[list[Span]]:
    bundle: list[Span] = []
    for span in spans:
        if sum(len(depths) for _, depths in (*bundle, span)) > MOST_QUERIES:
            yield bundle
            bundle = []
        bundle.append(span)
    yield bundle


def _padded(spans: Sequence[Span], start: int, device: torch.device) -> Part:
    """Short rows: each is a group, with a copy of all that it sees."""
    queries = pad_sequence([path[depths] - start for path, depths in spans], batch_first=True)
    keys = pad_sequence([path[: int(depths[-1]) + 1] for path, depths in spans], batch_first=True)
    depth_of_query = pad_sequence([depths for _, depths in spans], batch_first=True)
    visible = sent(torch.arange(keys.shape[1]) <= depth_of_query[:, None, :, None], device)
    back = torch.cat([torch.arange(len(depths)) + at * queries.shape[1] for at, (_, depths) in enumerate(spans)])
    return Part(sent(queries, device), sent(keys, device), sent(back, device), lambda: visible)


def _causal(path: Tensor, first: int, start: int, device: torch.device) -> Part:
    """A row that is mostly its own needs no mask. What it finds for the tokens before those is dropped."""
    queries, back = (path - start).clamp(min=0), torch.arange(first, len(path))
    return Part(sent(queries[None], device), sent(path[None], device), sent(back, device), lambda: None)


def _joint(spans: Sequence[Span], start: int, device: torch.device) -> Part:
    """Rows that are mostly a shared prefix read it together, as one group."""
    seen = [path[: int(depths[-1]) + 1] for path, depths in spans]
    keys = torch.cat(seen).unique()
    on_path = sent(torch.stack([torch.isin(keys, own) for own in seen]), device)
    queries = torch.cat([path[depths] for path, depths in spans])
    span_of = torch.repeat_interleave(torch.tensor([len(depths) for _, depths in spans]))
    keys, queries, span_of, back = (sent(one, device) for one in (keys, queries, span_of, torch.arange(len(queries))))

    def visible() -> Tensor:
        # Along a path, the numbers rise.
        return (on_path[span_of] & (keys <= queries[:, None]))[None, None]

    return Part(queries[None] - start, keys[None], back, visible, is_computed_twice=True)
