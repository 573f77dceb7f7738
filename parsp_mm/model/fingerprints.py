"""Identify a model's weights. That happens several times a task, so a GPU's are fetched only if they changed."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from parsp_mm.hashing import digest

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Of the squares that are summed. Each is widened to 64 bits for that.
SIDE = 4096
# A whole weight would come to the host through fresh pages, which takes longer than hashing it.
BYTES_AT_ONCE = 2**24

_known: Any = WeakIdKeyDictionary()
"""For a weight on a device, the hashes of its sums and of itself when it was last fetched."""


def fingerprint(model: nn.Module, others: Sequence[Tensor] = ()) -> str:
    """It is the same on every device, and whatever a release of transformers calls the weights."""
    weights: list[Any] = [*model.parameters(), *others]
    # Every process must gather the shards in the same order.
    gathered = [_sha256(weight.detach().full_tensor()) for weight in weights if hasattr(weight, "full_tensor")]
    whole = [weight for weight in weights if not hasattr(weight, "full_tensor")]
    sums = {weight: _sha256(_sums(weight)) for weight in whole if not weight.is_cpu}
    hashes = {weight: _known[weight][1] for weight in sums if _known.get(weight, [None])[0] == sums[weight]}
    unknown = [weight for weight in whole if weight not in hashes]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes |= zip(unknown, pool.map(_sha256, unknown), strict=True)
    _known.update({weight: (sums[weight], hashes[weight]) for weight in sums})
    return digest(sorted(gathered + [hashes[weight] for weight in whole]))


def _sha256(tensor: Tensor) -> str:
    found, buffer = hashlib.sha256(), torch.empty(BYTES_AT_ONCE, dtype=torch.uint8, pin_memory=tensor.is_cuda)
    for part in tensor.detach().flatten().view(torch.uint8).split(BYTES_AT_ONCE):
        found.update((part if part.is_cpu else buffer[: len(part)].copy_(part)).numpy().data)
    return found.hexdigest()


def _sums(weight: Tensor) -> Tensor:
    """Of its bits, along rows and along columns. torch's own count of changes misses those made through `.data`."""
    bits = weight.detach().flatten().view(INTEGERS[weight.element_size()])
    squares = bits.view(-1, math.gcd(len(bits), SIDE)).split(SIDE)
    return torch.cat([square.sum(dim=axis) for square in squares for axis in (0, 1)])
