"""Controls how much of CuPy's memory pool a piece of work takes, and what it leaves there."""

import gc
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gsparse.core.errors import DeviceError
from gsparse.core.xp import Array
from gsparse.runtime.device import Device, address_of

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu
    from gsparse.runtime.graphs import Capture

PER_THREAD_STREAM = 2  # This one handle stands for another stream in each thread.
RELEASE_SECONDS = 0.05  # The driver reports a destroyed graph from a thread of its own, well within this time.


def stream_key(stream: int) -> Hashable:
    return (stream, threading.get_ident()) if stream == PER_THREAD_STREAM else stream


class Lifetime:
    """Holds arrays while its owner lives, while a graph has a call on them, and until the last call has ended.

    As `cudaFree` does, dropping the last reference waits for the calls in flight.
    """

    def __init__(self, device: Device, *memory: object) -> None:
        self._gpu = cast("Gpu", device)
        self._uses = _Uses(self._gpu, list(memory))
        self._captures: weakref.WeakSet[Capture] = weakref.WeakSet()
        if not device.emulated:
            weakref.finalize(self, _retire, self._uses).atexit = False

    def keep(self, *memory: object) -> None:
        self._uses.memory.extend(memory)

    @contextmanager
    def call_on(self, stream: int) -> Iterator["Capture | None"]:
        """Surrounds the launches of one call, and yields the capture that records them, if any."""
        capture = self.join_capture(stream)
        try:
            yield capture
        finally:
            if capture is None:
                self.record_call(stream)

    def join_capture(self, stream: int) -> "Capture | None":
        """If `stream` is being captured, its graph now keeps this memory alive."""
        capture = self._gpu.capture_on(stream) if stream and not self._gpu.emulated else None
        if capture:
            capture.kept.add(self)
            self._captures.add(capture)
        return capture

    def record_call(self, stream: int) -> None:
        """Follows the launches of a call that was not captured."""
        if stream == 0:  # It is never destroyed, so it can be asked later and needs no event.
            self._uses.on_default_stream = True
        elif not self._gpu.emulated:
            events, key = self._uses.events, stream_key(stream)
            events[key] = self._gpu.record_event(stream, events.get(key))

    @property
    def in_graph(self) -> bool:
        """Whether a graph that still exists has a call on this memory."""
        deadline = time.monotonic() + RELEASE_SECONDS
        while self._captures and time.monotonic() < deadline:
            time.sleep(RELEASE_SECONDS / 100)
            self._gpu.release_destroyed_graphs()
        return bool(self._captures)

    def wait(self) -> None:
        """Returns once all calls and replays that have been enqueued so far have ended."""
        if self._captures:  # Nothing tells on which streams a graph is replayed.
            with self._gpu.active():
                self._gpu.xp.cuda.runtime.deviceSynchronize()
        elif not self._gpu.emulated:
            self._uses.wait()


class _Uses:
    def __init__(self, gpu: "Gpu", memory: list[object]) -> None:
        self.gpu, self.memory = gpu, memory
        self.on_default_stream = False
        self.events: dict[Hashable, Any] = {}  # Each follows the latest call on its stream.

    def wait(self) -> None:
        if self.on_default_stream or self.events:
            self.gpu.wait_for(list(self.events.values()), self.on_default_stream)


_retired: set[_Uses] = set()


def _retire(uses: _Uses) -> None:
    """Some captures forbid waiting for the default stream. The memory then stays until the next lifetime ends."""
    _retired.add(uses)
    for each in list(_retired):
        with suppress(DeviceError):
            each.wait()
            _retired.discard(each)


if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu
    from gsparse.runtime.graphs import Capture


class Need(NamedTuple):
    nbytes: int = 0
    counters: int = 0  # 32-bit words that a kernel finds at zero and leaves at zero


class Slot:
    def __init__(self, device: Device, size: Need) -> None:
        self.size = size
        self._arrays = device.xp.full(size.nbytes, 0xFF, "uint8"), device.xp.zeros(size.counters, "uint32")
        self.memory, self.counters = map(address_of, self._arrays)

    def holds(self, need: Need) -> bool:
        return need.nbytes <= self.size.nbytes and need.counters <= self.size.counters


class ScratchPool:
    """One device's slots. Calls on one stream run in order, so all operators share that stream's slot."""

    def __init__(self, device: Device) -> None:
        self.lock = threading.Lock()  # held from `take` to a call's last launch, so that calls do not interleave
        self._device = device
        self._eager: dict[Hashable, Slot] = {}
        self._spare: Slot | None = None

    def take(self, need: Need, stream: int, capture: "Capture | None") -> Slot:
        """Returns the slot for a call on `stream`. If the call is captured, its graph owns the slot."""
        if self._device.emulated:
            return Slot(self._device, need)
        key = stream_key(stream)
        if capture is None:
            self._spare = self._at_least(self._spare, need)
            slot = self._eager.get(key)
            if slot and not slot.holds(need):
                cast("Gpu", self._device).synchronize(stream)  # the outgrown slot is about to be freed
            slot = self._eager[key] = self._at_least(slot, need)
            return slot
        slot = capture.scratch.get((self, key))
        if slot is None:
            slot, self._spare = self._spare, None
        slot = capture.scratch[self, key] = self._at_least(slot, need)
        capture.kept.add(slot)
        return slot

    def _at_least(self, slot: Slot | None, need: Need) -> Slot:
        if slot and slot.holds(need):
            return slot
        size = Need(*map(max, slot.size, need)) if slot else need
        with cast("Gpu", self._device).side_stream():
            return Slot(self._device, size)


_pools: weakref.WeakValueDictionary[Device, ScratchPool] = weakref.WeakValueDictionary()


def scratch_pool(device: Device) -> ScratchPool:
    """The device's pool, which is freed with the last operator that holds it."""
    return _pools.setdefault(device, ScratchPool(device))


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
            with gpu.side_stream():  # Scratch memory and the checks of kernels use this stream.
                pool.free_all_blocks(stream=cuda.get_current_stream())


@contextmanager
def memory_limit(device: Device, nbytes: float) -> Iterator[None]:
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
