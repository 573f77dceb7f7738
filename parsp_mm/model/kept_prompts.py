"""Keep the keys and values of rows' prompts, so that a later pass computes only their answers."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.model.batches import Encoded, sent
from parsp_mm.model.blocks import override_forward
from parsp_mm.model.packing import Regrouping, TokenTree
from parsp_mm.model.past import Chosen, Past
from parsp_mm.model.regrouping import plan_parts


class KeptPrompts:
    """All of each prompt but its last token, which predicts the first target."""

    def __init__(self, device: torch.device) -> None:
        self.past = Past()
        self._tree = TokenTree(device, self.past)
        self._paths: dict[tuple[int, ...], Tensor] = {(): torch.zeros(0, dtype=torch.long)}
        self._states: list[Tensor] = []
        self.frozen_layers: Sequence[nn.Module] = ()
        self.frozen_states: dict[Encoded, Tensor] = {}
        """What those layers make of each row's answer."""

    def holds(self, rows: Sequence[Encoded]) -> bool:
        return all(row.prompt[:-1] in self._paths for row in rows)

    def grow(self, rows: Sequence[Encoded]) -> tuple[dict[str, Any], list[Tensor]]:
        """The inputs of the pass that adds these rows' prompts."""
        prompts, start = [row.prompt[:-1] for row in rows], self._tree.size
        inputs, places = self._tree.grow(prompts)
        self._paths |= {prompt: at + start for prompt, at in zip(prompts, places, strict=True)}
        return inputs, places

    def note_states(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        """A hook for one layer, in the passes that add prompts."""
        self._states.append(args[0].flatten(0, -2).cpu())

    def states(self, rows: Sequence[Encoded]) -> dict[Encoded, Tensor]:
        """What entered that layer: [positions, width] for each row."""
        states = torch.cat(self._states)
        return {row: states[self._paths[row.prompt[:-1]]] for row in rows}

    def skip_frozen_layers(self, rows: Sequence[Encoded], undo: ExitStack) -> None:
        """In a pass over these rows' answers."""
        if self.frozen_layers and all(row in self.frozen_states for row in rows):
            states = torch.cat([self.frozen_states[row] for row in rows])[None]
            for layer in self.frozen_layers:
                override_forward(undo, layer, lambda *_, **__: states)

    def answers(self, rows: Sequence[Encoded]) -> tuple[dict[str, Any], list[Tensor]]:
        """As `TokenTree.grow`, for a pass over the rest of these rows."""
        kept = [self._paths[row.prompt[:-1]] for row in rows]
        firsts, device = list(map(len, kept)), self._tree.device
        seen, renumbered = torch.cat(kept).unique(return_inverse=True)
        depths = [range(first, row.length) for row, first in zip(rows, firsts, strict=True)]
        fresh = (len(seen) + torch.arange(sum(map(len, depths)))).split(list(map(len, depths)))
        paths = [torch.cat(parts) for parts in zip(renumbered.split(firsts), fresh, strict=True)]
        tokens = [row.tokens[at] for row, own in zip(rows, depths, strict=True) for at in own]
        inputs = {
            "input_ids": sent(torch.tensor([tokens]), device),
            "position_ids": sent(torch.tensor([[at for own in depths for at in own]]), device),
            "regrouping": Regrouping(
                plan_parts(paths, firsts, len(seen), device), Chosen(self.past, sent(seen, device))
            ),
        }
        return inputs, [path - len(seen) for path in paths]
