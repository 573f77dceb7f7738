"""A model whose layers' matrices are divided among the ranks by FSDP2. Each is whole only while its layer runs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.model.weights import Weight


def is_shard(parameter: Tensor) -> bool:
    return hasattr(parameter, "full_tensor")


def unaided() -> AbstractContextManager[None]:
    """Or transformers would load weights on the first rank alone, and accelerate would shard what we train."""
    hidden: AbstractContextManager[None] = patch_environment(**{ranks.SHARDING: "false"})
    return hidden


def shard(model: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Layer by layer, from the host to this rank's device. All else, embeddings included, stays whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device = ranks.state().device
    mesh = init_device_mesh(device.type, (ranks.processes(),))
    model.requires_grad_(False)
    for layer in layers:
        small = {one for one in layer.parameters() if one.dim() < 2}
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=small)
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_shard(tensor):
            # A copy even on the host, so that nothing keeps the checkpoint's file mapped.
            tensor.data = tensor.data.to(device, copy=True)


class Sharded(Weight):
    """Every rank must read it, or write it, at once."""

    @property
    def values(self) -> Tensor:
        parameter: Any = self.parameter
        return self.orient(parameter.detach().full_tensor())

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.parameter.shape[:: -1 if self.transposed else 1])

    def put(self, where: Any, values: Tensor) -> None:
        parameter: Any = self.parameter
        whole, own = self.values, parameter.detach().to_local()
        whole[where] = values.to(whole)
        if own.numel():
            own.copy_(self.orient(whole).chunk(ranks.processes())[ranks.index()])
