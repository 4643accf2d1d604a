"""Controls how much of CuPy's memory pool a piece of work takes, and what it leaves there."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from gsparse.core.xp import Array
from gsparse.runtime.device import Device

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu


def available_bytes(device: Device) -> float:
    """What CuPy can still allocate on the active GPU, within its pool's limit."""
    pool = device.xp.get_default_memory_pool()
    within_limit = (pool.get_limit() or math.inf) - pool.used_bytes()
    return min(within_limit, device.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes())


@contextmanager
def transient_memory(device: Device) -> Iterator[Callable[[Array], Array]]:
    """Runs CuPy work to its end, and then returns to the driver all that it has freed.

    The pool keeps each stream's free blocks apart. So on a stream of its own, the work neither takes nor frees the
    blocks that the caller has cached. It yields a function that copies a result into the caller's memory.
    """
    with device.active():
        if device.emulated:
            yield lambda array: array
            return
        gpu, cuda, pool = cast("Gpu", device), device.xp.cuda, device.xp.get_default_memory_pool()
        callers, stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
        callers.synchronize()
        expected = pool.used_bytes() + 2**20

        def kept(array: Array) -> Array:
            nonlocal expected
            expected += array.nbytes
            stream.synchronize()
            pool.free_all_blocks(stream=stream)
            with callers:
                copy = device.xp.array(array)
            callers.synchronize()
            return copy

        try:
            with stream:
                yield kept
        finally:
            stream.synchronize()
            if pool.used_bytes() > expected:  # The traceback of a failed allocation holds arrays in a cycle.
                gc.collect()
            pool.free_all_blocks(stream=stream)
            with gpu.aside():  # Scratch memory and the checks of kernels use this stream.
                pool.free_all_blocks(stream=cuda.get_current_stream())


@contextmanager
def at_most(device: Device, nbytes: float) -> Iterator[None]:
    """Within this, the thread runs out of device memory rather than hold more than `nbytes` of new arrays."""
    cuda = device.xp.cuda

    class Limit(cuda.MemoryHook):  # type: ignore[name-defined]
        name, held = "gsparse.at_most", 0

        def malloc_preprocess(self, mem_size: int, **_: Any) -> None:
            if self.held + mem_size > nbytes:
                gc.collect()  # CuPy's pool does the same before it gives up.
            if self.held + mem_size > nbytes:
                raise cuda.memory.OutOfMemoryError(mem_size, self.held, int(nbytes))

        def malloc_postprocess(self, mem_size: int, mem_ptr: int, **_: Any) -> None:
            self.held += mem_size if mem_ptr else 0

        def free_postprocess(self, mem_size: int, **_: Any) -> None:
            self.held -= mem_size

    with Limit():
        yield
