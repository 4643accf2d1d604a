"""The timers for every contender: CUDA events round a replayed graph, or the wall clock for calls that wait."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import TYPE_CHECKING

from gsparse.runtime.device import Call
from gsparse.runtime.locks import locked_on_host

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu

GRAPH_MICROSECONDS = 1000  # long enough to hide the start of the graph itself
SLOW_MICROSECONDS = 2000  # a call this long needs no others beside it
FEWEST_CALLS, MOST_CALLS = 4, 100
REPLAYS = 5
BRIEF_MICROSECONDS = 200  # a graph that only has to show how far behind a contender is
WALL_MICROSECONDS = 20_000  # that the calls under the wall clock take together
FEWEST_WALL_CALLS, MOST_WALL_CALLS = 5, 50
LONG_MICROSECONDS = 500_000  # a call this long is timed once


def microseconds(
    gpu: "Gpu", rotation: Sequence[Call], before_replays: Callable[[], None], hopeless: float = math.inf
) -> float:
    """The median time of one call, in a graph that goes through `rotation` a whole number of times.

    A time above `hopeless` may come from a single replay of a shorter graph.
    """
    cuda, stream = gpu.xp.cuda, gpu.timing_stream

    def time_per_call(rounds: int, replays: int) -> float:
        stream.begin_capture()
        try:
            _scratch = gpu.private_capture(stream.ptr)  # The graph's memory goes back when this function returns.
            for call in list(rotation) * rounds:
                call(stream.ptr)
        finally:
            graph = stream.end_capture()
        with stream:
            before_replays()
        # An untimed replay comes first: it warms the caches, and keeps the GPU busy while the host runs ahead.
        ends = [cuda.Event() for _ in range(replays + 1)]
        for end in ends:
            graph.launch(stream)
            end.record(stream)
        stream.synchronize()
        milliseconds = statistics.median(cuda.get_elapsed_time(*pair) for pair in pairwise(ends))
        return milliseconds * 1e3 / (rounds * len(rotation))

    with lock_of(gpu), gpu.active():
        cuda.runtime.deviceSynchronize()
        for call in rotation:
            call(stream.ptr)
        estimate = time_per_call(1, 1)
        if estimate > hopeless:
            rounds = math.ceil(BRIEF_MICROSECONDS / (estimate * len(rotation)))
            brief = time_per_call(rounds, 1) if rounds > 1 else estimate
            if brief > hopeless:
                return brief
        fewest = 1 if estimate >= SLOW_MICROSECONDS else FEWEST_CALLS
        calls = min(max(GRAPH_MICROSECONDS / estimate, fewest), MOST_CALLS)
        return time_per_call(math.ceil(calls / len(rotation)), REPLAYS)


def wall_microseconds(gpu: "Gpu", ready: Callable[[], Callable[[], object]]) -> float:
    """The median time from an idle GPU to an idle GPU, of the calls that `ready` returns. It is not timed itself.

    The caller has made one such call before, so that kernels are loaded and the memory pool is full.
    """
    synchronize = gpu.xp.cuda.runtime.deviceSynchronize

    def one_call() -> float:
        call = ready()
        synchronize()
        started = time.perf_counter()
        _result = call()  # held, so that releasing it is not timed
        synchronize()
        return (time.perf_counter() - started) * 1e6

    with lock_of(gpu), gpu.active():
        if (estimate := one_call()) >= LONG_MICROSECONDS:
            return estimate
        calls = min(max(math.ceil(WALL_MICROSECONDS / estimate), FEWEST_WALL_CALLS), MOST_WALL_CALLS)
        return statistics.median(one_call() for _ in range(calls))


def lock_of(gpu: "Gpu") -> AbstractContextManager[None]:
    """The lock that a process holds while it times anything on this GPU."""
    return locked_on_host(str(gpu.uuid))
