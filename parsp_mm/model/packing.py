"""Run rows as a tree of tokens: what they share at the start is computed once, and nothing is padded.

The model sees one long sequence. Only attention mixes positions, so only attention is regrouped into rows, through
transformers' attention interface. Unlike a key-value cache for the prefix, this is one forward pass, which keeps it
compatible with gradient checkpointing and with hooks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from parsp_mm.model.batches import sent
from parsp_mm.model.past import Past
from parsp_mm.model.regrouping import Part, plan_parts

IMPLEMENTATION = "parsp_tree"
ROOT = -1
# cuDNN builds a plan for each new shape, and nearly every pass has one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Regrouping:
    parts: list[Part]
    past: Past | None
    watched: dict[int, tuple[Tensor, Tensor] | None] = field(default_factory=dict)
    """For the layers that are listed before a pass, their scaled queries and their keys after it."""


@dataclass
class TokenTree:
    device: torch.device
    past: Past | None = None
    """With one, the tree can grow over several passes."""
    _children: dict[tuple[int, int], int] = field(default_factory=dict)
    size: int = 0

    def grow(
        self, sequences: Sequence[Sequence[int]], fresh: Sequence[int] = ()
    ) -> tuple[dict[str, Any], list[Tensor]]:
        """The model's inputs for the tokens that are new, and where each sequence's tokens lie among them.

        Tokens of earlier passes have negative places. A sequence's last token, or its last `fresh` ones, are always
        part of this pass.
        """
        start = self.size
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
        self.size += len(tokens)
        inputs = {
            "input_ids": sent(torch.tensor([tokens]), self.device),
            "position_ids": sent(torch.tensor([depths]), self.device),
            "regrouping": Regrouping(plan_parts(paths, firsts, start, self.device), self.past),
        }
        return inputs, [path - start for path in paths]


def _tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, regrouping: Regrouping, **options: Any
) -> tuple[Tensor, None]:
    if (layer := getattr(module, "layer_idx", -1)) in regrouping.watched:
        regrouping.watched[layer] = query[0] * (options.get("scaling") or query.shape[-1] ** -0.5), key[0]
    if regrouping.past is not None:
        key, value = regrouping.past.before(module, key, value)

    def attend(part: Part, *states: Tensor) -> Tensor:
        mask = part.visible()
        # Over short rows, the CPU's backward pass takes over twice as long in bf16.
        is_widened = value.is_cpu and value.dtype == torch.bfloat16 and query.requires_grad and mask is not None
        with torch.autocast("cpu", enabled=False) if is_widened else nullcontext():
            queries, keys, values = (one.float() if is_widened else one for one in states)
            grouped, _weights = sdpa_attention_forward(
                module,
                _gather(queries, part.queries),
                _gather(keys, part.keys),
                _gather(values, part.keys),
                None if mask is None else mask.to(query.device),
                dropout=options.get("dropout", 0.0),
                scaling=options.get("scaling"),
                is_causal=mask is None,
            )
        return grouped.flatten(0, 1).index_select(0, part.back.to(query.device)).to(value.dtype)

    outputs = [
        checkpoint(attend, part, query, key, value, use_reentrant=False)
        if part.is_computed_twice and torch.is_grad_enabled()
        else attend(part, query, key, value)
        for part in regrouping.parts
    ]
    return torch.cat(outputs)[None], None


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [groups, heads, members, width]"""
    members = states[0].transpose(0, 1).index_select(0, index.flatten().to(states.device))
    return members.view(*index.shape, *members.shape[1:]).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, _tree_attention)


@contextmanager
def tree_attention(config: PreTrainedConfig) -> Iterator[None]:
    """Must span the backward pass too, where gradient checkpointing runs layers again."""
    usual = config._attn_implementation
    config._attn_implementation = IMPLEMENTATION
    try:
        with sdpa_kernel(KERNELS):
            yield
    finally:
        config._attn_implementation = usual


def exact_length(config: PreTrainedConfig) -> float:
    """Up to how many tokens a row's attention is plainly causal, as the tree's is."""
    if config._attn_implementation not in ("sdpa", IMPLEMENTATION):
        return 0
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min((window for window in windows if window), default=float("inf"))
