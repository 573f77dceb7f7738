"""The files of a PEFT adapter: one rank, alpha equal to it, and no patterns, which every server reads alike."""

import json
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.experts import SideBySide
from parsp_mm.store.low_rank import Changes

Shapes = dict[str, tuple[int, int]]


class PeftAdapter:
    def __init__(self, changes: Changes, backbone: Backbone, rank: int) -> None:
        self._changes, self._backbone, self.rank = changes, backbone, rank
        names = {module: name for name, module in backbone.model.named_modules()}
        names |= {wide: names[own] for wide, own in filter(None, (one.opened_experts for one in backbone.layouts))}
        self._matrices = {names[matrix.module]: matrix for matrix in changes.matrices}
        self._shapes: Shapes = {}
        for name, matrix in self._matrices.items():
            count = _copies(matrix)
            self._shapes[f"base_model.model.{name}.lora_A.weight"] = count * rank, matrix.columns // count
            self._shapes[f"base_model.model.{name}.lora_B.weight"] = matrix.rows, count * rank

    @property
    def size(self) -> int:
        """In bytes."""
        return 4 * sum(map(prod, self._shapes.values()))

    def save(self, folder: Path, base: str, revision: str | None) -> None:
        _stream(folder / "adapter_model.safetensors", self._shapes, self._tensors())
        experts = [name for name, matrix in self._matrices.items() if isinstance(matrix.weight, SideBySide)]
        model = type(self._backbone.model)
        kind = {
            "task_type": None,
            "auto_mapping": {"base_model_class": model.__name__, "parent_library": model.__module__},
        }
        config = {
            "peft_type": "LORA",
            **({"task_type": "CAUSAL_LM"} if self._backbone.auto_class == "AutoModelForCausalLM" else kind),
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self.rank,
            "lora_alpha": self.rank,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": any(matrix.weight.transposed for matrix in self._matrices.values()),
            "target_modules": [name for name in self._matrices if name not in experts],
            **({"target_parameters": [f"{name}.down_proj" for name in experts]} if experts else {}),
            "inference_mode": True,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))

    def _tensors(self) -> Iterator[Tensor]:
        for matrix in progress(list(self._matrices.values()), "writing the adapter"):
            left, right = self._changes.cut(matrix, self.rank)
            lacking, count = self.rank - len(right), _copies(matrix)
            # The first goes by expert and then by rank, and the second the other way round.
            yield torch.cat(pad(right, (0, 0, 0, lacking)).chunk(count, dim=1))
            yield pad(left, (0, lacking)).repeat_interleave(count, dim=1)


def _copies(matrix: Matrix) -> int:
    """peft has a pair of factors for each expert."""
    return len(matrix.weight.parameter) if isinstance(matrix.weight, SideBySide) else 1


def _stream(path: Path, shapes: Mapping[str, tuple[int, int]], tensors: Iterable[Tensor]) -> None:
    """safetensors' own writer takes all tensors at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.write(tensor.cpu().contiguous().numpy().data)
