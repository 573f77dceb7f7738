"""Run rows as a tree of tokens: what they share at the start is computed once, and nothing is padded.

The model sees one long sequence. Only attention mixes positions, so only attention is regrouped into rows, through
transformers' attention interface. Unlike a key-value cache for the prefix, this is one forward pass, which keeps it
compatible with gradient checkpointing and with hooks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from parsp_mm.model.batches import sent

IMPLEMENTATION = "parsp_tree"
ROOT = -1
SMALLEST_GROUP = 16


@dataclass(frozen=True)
class Regrouping:
    """How one pass's tokens are gathered into padded groups for attention, and back."""

    queries: Tensor
    """[groups, queries] into this pass's tokens."""
    keys: Tensor
    """[groups, keys] into the tokens of all passes so far."""
    visible: Tensor
    """[groups, 1, queries, keys]"""
    back: Tensor
    """[tokens] into the flattened groups."""
    past: dict[nn.Module, tuple[Tensor, Tensor]] | None


@dataclass
class TokenTree:
    device: torch.device
    past: dict[nn.Module, tuple[Tensor, Tensor]] | None = None
    """Give a dict to keep keys and values, so that the tree can grow over several passes."""
    _children: dict[tuple[int, int], int] = field(default_factory=dict)
    _size: int = 0

    def grow(
        self, sequences: Sequence[Sequence[int]], fresh: Sequence[int] = ()
    ) -> tuple[dict[str, Any], list[Tensor]]:
        """The model's inputs for the tokens that are new, and where each sequence's tokens lie among them.

        Tokens of earlier passes have negative places. A sequence's last token, or its last `fresh` ones, are always
        part of this pass.
        """
        start = self._size
        tokens: list[int] = []
        depths: list[int] = []
        paths, firsts = [], []
        for sequence, count in zip(sequences, fresh or [1] * len(sequences), strict=True):
            path, node, before = [], ROOT, len(tokens)
            for depth, token in enumerate(sequence):
                child = self._children.get((node, token))
                if child is None or (child < start and depth >= len(sequence) - count):
                    child = self._children[node, token] = start + len(tokens)
                    tokens.append(token)
                    depths.append(depth)
                path.append(node := child)
            paths.append(torch.tensor(path))
            firsts.append(len(sequence) - (len(tokens) - before))
        self._size += len(tokens)
        inputs = {
            "input_ids": sent(torch.tensor([tokens]), self.device),
            "position_ids": sent(torch.tensor([depths]), self.device),
            "regrouping": self._regroup(paths, firsts, start),
        }
        return inputs, [path - start for path in paths]

    def _regroup(self, paths: list[Tensor], firsts: list[int], start: int) -> Regrouping:
        # The first row brings the shared prefix too. Splitting it spares the others from being padded to its length.
        others = [len(path) - first for path, first in zip(paths[1:], firsts[1:], strict=True)]
        size = max(SMALLEST_GROUP, max(others, default=len(paths[0])))
        spans = [
            (path, torch.arange(begin, min(begin + size, len(path))))
            for path, first in zip(paths, firsts, strict=True)
            for begin in range(first, len(path), size)
        ]
        queries = pad_sequence([path[depths] - start for path, depths in spans], batch_first=True)
        keys = pad_sequence([path[: int(depths[-1]) + 1] for path, depths in spans], batch_first=True)
        depth_of_query = pad_sequence([depths for _, depths in spans], batch_first=True)
        visible = torch.arange(keys.shape[1]) <= depth_of_query[:, None, :, None]
        width = queries.shape[1]
        back = torch.cat([torch.arange(len(depths)) + group * width for group, (_, depths) in enumerate(spans)])
        queries, keys, visible, back = (sent(tensor, self.device) for tensor in (queries, keys, visible, back))
        return Regrouping(queries, keys, visible, back, self.past)


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [groups, heads, members, width]"""
    members = states[0].transpose(0, 1).index_select(0, index.flatten().to(states.device))
    return members.view(*index.shape, *members.shape[1:]).transpose(1, 2)


def _tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, regrouping: Regrouping, **options: Any
) -> tuple[Tensor, None]:
    if regrouping.past is not None:
        if module in regrouping.past:
            old_key, old_value = regrouping.past[module]
            key, value = torch.cat([old_key, key], dim=2), torch.cat([old_value, value], dim=2)
        regrouping.past[module] = key, value
    grouped, _weights = sdpa_attention_forward(
        module,
        _gather(query, regrouping.queries),
        _gather(key, regrouping.keys),
        _gather(value, regrouping.keys),
        regrouping.visible.to(query.device),
        dropout=options.get("dropout", 0.0),
        scaling=options.get("scaling"),
    )
    return grouped.flatten(0, 1).index_select(0, regrouping.back.to(query.device))[None], None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)


@contextmanager
def tree_attention(config: PreTrainedConfig) -> Iterator[None]:
    """Must span the backward pass too, where gradient checkpointing runs layers again."""
    usual = config._attn_implementation
    config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = usual


def exact_length(config: PreTrainedConfig) -> float:
    """Up to how many tokens a row's attention is plainly causal, as the tree's is."""
    if config._attn_implementation not in ("sdpa", IMPLEMENTATION):
        return 0
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min((window for window in windows if window), default=float("inf"))
