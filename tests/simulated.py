"""Two pretend accelerators, `sim:0` and `sim:1`. They compute on the CPU, and refuse to mix devices as CUDA does.

Importing this changes torch for the rest of the process.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

SIM, aten = "sim", torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend(SIM, _Backend())
# There is no allocator, and accelerate should place nothing by itself.
torch.accelerator.empty_cache = lambda: None
torch.accelerator.is_available = lambda: False
torch.accelerator.current_accelerator = lambda *_, **__: None


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real, device):
        place = torch.device(SIM, torch.device(device).index or 0)
        made = cls._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=place
        )
        made.real_ = real
        return made

    def tolist(self):
        return self.real_.tolist()

    def __repr__(self):
        return f"{self.real_} on {self.device}"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _device_of(func, args, kwargs):
    if kwargs.get("device") is not None:
        return kwargs["device"]
    if func.overloadpacket is aten.copy_:
        return args[0].device
    tensors = [one for one in _pytree.tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    if func.overloadpacket in INDEXING:
        # Indices may stay on the host.
        tensors = [args[0], *(one for one in args[1] if isinstance(one, Placed)), *args[2:3]]
    written = tensors[:1] if func._schema.is_mutable or func.overloadpacket in INDEXING else []
    devices = {one.device for one in tensors if one.dim() or isinstance(one, Placed)} | {one.device for one in written}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {devices}")
    return next(iter(devices), torch.device("cpu"))


def _run(func, args, kwargs):
    given = _pytree.tree_leaves((args, kwargs))
    if not any(isinstance(one, Placed) or getattr(one, "type", None) == SIM for one in given):
        return func(*args, **kwargs)
    device = _device_of(func, args, kwargs)
    real_args, real_kwargs = _pytree.tree_map_only(Placed, lambda one: one.real_, (args, kwargs))
    if device.type == SIM and "device" in kwargs:
        real_kwargs["device"] = torch.device("cpu")
    with torch._C._DisableAutocast():
        result = func(*real_args, **real_kwargs)
    if device.type != SIM:
        return result
    placed = _pytree.tree_map_only(torch.Tensor, lambda one: Placed(one, device), result)
    return return_and_correct_aliasing(func, args, kwargs, placed)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """What never reaches the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")).startswith(SIM):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func == torch.Tensor.data.__set__ and isinstance(args[0], Placed):
            args[0].real_ = args[1].real_
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Placed):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(list(one)).long() if isinstance(one, list | range) else one for one in index)
            args = (
                args[0],
                index,
                *(one if torch.is_tensor(one) else torch.tensor(one, dtype=args[0].dtype) for one in args[2:]),
            )
        return func(*args, **kwargs)


@contextmanager
def simulating():
    with _Functions(), _Operators(), torch.autograd.set_multithreading_enabled(False):
        yield
