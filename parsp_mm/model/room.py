"""Where to keep what a task computes. Copies to the host and back can take longer than a GPU's whole training."""

import torch

# Of a GPU's memory, for the passes themselves.
SPARE_SHARE = 0.3


def capacity(device: torch.device) -> int:
    """A GPU's memory in bytes, or else 0."""
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else 0


def with_room(device: torch.device, size: int) -> torch.device:
    """The device if it can spare so many bytes, or else the host."""
    if device.type != "cuda":
        return torch.device("cpu")
    free, total = torch.cuda.mem_get_info(device)
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    unused = counts["reserved_bytes"]["all"]["current"] - counts["allocated_bytes"]["all"]["current"]
    return device if free + unused - size > SPARE_SHARE * total else torch.device("cpu")


def put_aside(tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
    return tensor.to(with_room(tensor.device, tensor.nbytes), copy=copy)
