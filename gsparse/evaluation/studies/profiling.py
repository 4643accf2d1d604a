"""Measures the time and the memory of steps that are written in PyTorch."""

import gc
import time
from collections.abc import Callable

import torch
from torch import nn

from gsparse.runtime.devices import open_device
from gsparse.runtime.timing import timing_lock
from gsparse.torch import SparseLinear, bridge

WARM_UP_STEPS = 3


def capture_graph(
    step: Callable[[], object], device: torch.device, rewind: Callable[[], object] = lambda: None
) -> Callable[[], object]:
    """Warm a step up, calling `rewind` after each run, and return the replay of its CUDA graph.

    On the CPU, return the step itself.
    """

    def warm_up() -> None:
        for _ in range(WARM_UP_STEPS):
            step()
            rewind()

    if device.type != "cuda":
        warm_up()
        return step
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            warm_up()
        with torch.cuda.graph(graph, stream=stream):
            step()
        torch.cuda.synchronize()
    return graph.replay


def time_steps(step: Callable[[], object], device: torch.device, count: int = 1) -> float:
    """Return the seconds that `count` steps take together. On a GPU this holds the same lock as the kernels' timer."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(count):
            step()
        return time.perf_counter() - began
    with timing_lock(open_device(str(device))), torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(count):
            step()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3


def weight_bytes(model: nn.Module) -> int:
    """Return the size of a model's parameters and sparse weights. Tied ones count once."""
    sparse = sum(module._held.nbytes for module in model.modules() if isinstance(module, SparseLinear))
    return sparse + sum(parameter.nbytes for parameter in model.parameters())


def release_memory(device: torch.device) -> None:
    """Free what earlier runs left behind, and start the count of the peak memory afresh."""
    gc.collect()
    if device.type == "cuda":
        with bridge.cupy_scope(device):
            torch.cuda.reset_peak_memory_stats()


def peak_bytes(device: torch.device) -> int | None:
    """Return the most that PyTorch has allocated on a GPU, plus the kernels' scratch memory, which CuPy holds."""
    if device.type != "cuda":
        return None
    gpu = open_device(str(device))
    with gpu.active():
        return torch.cuda.max_memory_allocated(device) + gpu.xp.get_default_memory_pool().used_bytes()
