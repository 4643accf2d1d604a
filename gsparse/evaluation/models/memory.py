"""The memory that a model takes."""

import gc

import torch
from torch import nn

from gsparse.torch import SparseLinear, bridge


def weight_bytes(model: nn.Module) -> int:
    """Parameters and sparse weights; tied ones count once."""
    sparse = sum(module._held.nbytes for module in model.modules() if isinstance(module, SparseLinear))
    return sparse + sum(parameter.nbytes for parameter in model.parameters())


def release(place: torch.device) -> None:
    """Frees what earlier runs left, and starts the count of the peak afresh."""
    gc.collect()
    if place.type == "cuda":
        with bridge.preparing(place):
            torch.cuda.reset_peak_memory_stats()


def peak_bytes(place: torch.device) -> int | None:
    """The most that torch has allocated on a GPU, plus the kernels' scratch memory, which CuPy holds."""
    device = bridge.device_for(place)
    if device is None or device.emulated:
        return None
    with device.active():
        return torch.cuda.max_memory_allocated(place) + device.xp.get_default_memory_pool().used_bytes()
