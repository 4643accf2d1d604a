"""Graphs and clocks for steps that are written in PyTorch."""

import time
from collections.abc import Callable

import torch

from gsparse.runtime.devices import open_device
from gsparse.runtime.timing import timing_lock

WARM_UP_STEPS = 3


def replayable(
    step: Callable[[], object], place: torch.device, rewind: Callable[[], object] = lambda: None
) -> Callable[[], object]:
    """Runs the step a few times, rewinding after each. Returns the replay of its CUDA graph, or on the CPU itself."""

    def warm_up() -> None:
        for _ in range(WARM_UP_STEPS):
            step()
            rewind()

    if place.type != "cuda":
        warm_up()
        return step
    with torch.cuda.device(place):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            warm_up()
        with torch.cuda.graph(graph, stream=stream):
            step()
        torch.cuda.synchronize()
    return graph.replay


def seconds(step: Callable[[], object], place: torch.device, times: int = 1) -> float:
    """For all of so many steps. On a GPU it holds the same lock as the kernels' timer."""
    if place.type != "cuda":
        began = time.perf_counter()
        for _ in range(times):
            step()
        return time.perf_counter() - began
    with timing_lock(open_device(str(place))), torch.cuda.device(place):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(times):
            step()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3


def name_of(place: torch.device) -> str:
    return torch.cuda.get_device_name(place) if place.type == "cuda" else "cpu"
