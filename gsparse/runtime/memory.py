"""Manages device memory: how long it must live, the scratch space of kernels, and what CuPy's pool may take."""

import gc
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gsparse.core.errors import DeviceError
from gsparse.core.xp import Array, fill_with_nan
from gsparse.runtime.device import Capture, Device, address_of

PER_THREAD_STREAM = 2  # This one handle stands for another stream in each thread.
RELEASE_SECONDS = 0.05  # The driver reports a destroyed graph from a thread of its own, well within this time.
STRAY_BYTES = 2**20  # Work may leave this much behind without a pass of the garbage collector, which is slow.
UNTRIMMED_BYTES = 300_000_000  # Freeing blocks takes time, so transient work may cache this much.


def stream_key(stream: int) -> Hashable:
    """Return a key that identifies a stream among all threads."""
    return (stream, threading.get_ident()) if stream == PER_THREAD_STREAM else stream


class Lifetime:
    """Keeps arrays alive while their owner lives, while a graph has a call on them, and until the last call ends.

    As with `cudaFree`, dropping the last reference waits for the calls in flight.
    """

    def __init__(self, device: Device, *memory: object) -> None:
        self._device = device
        self._in_flight = _CallsInFlight(device, list(memory))
        self._captures: weakref.WeakSet[Capture] = weakref.WeakSet()
        if not device.emulated:
            weakref.finalize(self, _retire, self._in_flight).atexit = False

    def keep(self, *memory: object) -> None:
        """Keep more arrays alive with those already held."""
        self._in_flight.memory.extend(memory)

    @contextmanager
    def call_on(self, stream: int) -> Iterator[Capture | None]:
        """Surround the launches of one call, and yield the graph capture that records them, if there is one."""
        capture = self.join_capture(stream)
        try:
            yield capture
        finally:
            if capture is None:
                self.record_call(stream)

    def join_capture(self, stream: int) -> Capture | None:
        """If `stream` is being captured, make its graph keep this memory alive, and return the capture."""
        capture = self._device.capture_on(stream) if stream else None
        if capture:
            capture.kept.add(self)
            self._captures.add(capture)
        return capture

    def record_call(self, stream: int) -> None:
        """Note that an eager call, whose launches have just been enqueued on `stream`, uses this memory."""
        if stream == 0:  # The default stream is never destroyed, so waiting for it needs no event.
            self._in_flight.on_default_stream = True
        else:
            events, key = self._in_flight.events, stream_key(stream)
            events[key] = self._device.record_event(stream, events.get(key))

    @property
    def in_graph(self) -> bool:
        """Whether a graph that still exists has a call on this memory."""
        deadline = time.monotonic() + RELEASE_SECONDS
        while self._captures and time.monotonic() < deadline:
            time.sleep(RELEASE_SECONDS / 100)
            self._device.release_destroyed_graphs()
        return bool(self._captures)

    def wait(self) -> None:
        """Wait until all calls and graph replays that have been enqueued so far have ended."""
        if self._captures:  # Nothing tells on which streams a graph is replayed.
            self._device.synchronize()
        else:
            self._in_flight.wait()


class _CallsInFlight:
    """The memory of a `Lifetime` and the streams that may still use it. It outlives the `Lifetime` itself."""

    def __init__(self, device: Device, memory: list[object]) -> None:
        self.device, self.memory = device, memory
        self.on_default_stream = False
        self.events: dict[Hashable, Any] = {}  # Each event follows the latest call on its stream.

    def wait(self) -> None:
        if self.on_default_stream or self.events:
            self.device.wait_for(list(self.events.values()), self.on_default_stream)


_retired: set[_CallsInFlight] = set()


def _retire(calls: _CallsInFlight) -> None:
    """Free memory once its calls have ended. If a capture forbids the wait, try again when the next lifetime ends."""
    _retired.add(calls)
    for each in list(_retired):
        with suppress(DeviceError):
            each.wait()
            _retired.discard(each)


class ScratchSize(NamedTuple):
    nbytes: int = 0
    counters: int = 0  # 32-bit words that a kernel finds at zero and leaves at zero


class Slot:
    """Scratch memory for one stream at a time. Its bytes start as NaN and its counters as zero."""

    def __init__(self, device: Device, size: ScratchSize) -> None:
        self.size = size
        self._arrays = device.xp.empty(size.nbytes, "uint8"), device.xp.zeros(size.counters, "uint32")
        fill_with_nan(self._arrays[0])
        self.memory, self.counters = map(address_of, self._arrays)

    def holds(self, need: ScratchSize) -> bool:
        return need.nbytes <= self.size.nbytes and need.counters <= self.size.counters


class ScratchPool:
    """The scratch memory of one device. No two streams or graphs share a slot.

    Calls on one stream run in order, so all operators share that stream's slot. Eager calls also keep a spare slot
    ready, so that a later graph capture need not allocate.
    """

    serial = False  # Whether the owner promises that graphs run one at a time, so that they need not take turns.

    def __init__(self, device: Device) -> None:
        self.lock = threading.Lock()  # A call holds this from `take` to its last launch.
        self._device = device
        self._eager: dict[Hashable, Slot] = {}
        self._spare: Slot | None = None

    def take(self, need: ScratchSize, stream: int, capture: Capture | None) -> Slot:
        """Return the slot for a call on `stream`. If the call is captured, its graph owns the slot."""
        if self._device.emulated:
            return Slot(self._device, need)
        key = stream_key(stream)
        if capture is None:
            self._spare = self._at_least(self._spare, need)
            slot = self._eager.get(key)
            if slot and not slot.holds(need):
                self._device.synchronize(stream)  # The outgrown slot is about to be freed.
            slot = self._eager[key] = self._at_least(slot, need)
            return slot
        slot = capture.scratch.get((self, key))
        if slot is None:
            slot, self._spare = self._spare, None
        slot = capture.scratch[self, key] = self._at_least(slot, need)
        capture.kept.add(slot)
        return slot

    def reserve(self, need: ScratchSize, stream: int) -> None:
        """Allocate now what eager calls on `stream` would, and what a capture after them needs."""
        self._device.prepare_turns()
        if any(need) and not self._device.emulated:
            with self.lock:
                self.take(need, stream, None)

    def _at_least(self, slot: Slot | None, need: ScratchSize) -> Slot:
        if slot and slot.holds(need):
            return slot
        size = ScratchSize(*map(max, slot.size, need)) if slot else need
        if not self.serial:
            self._device.prepare_turns()
        with self._device.side_stream():
            return Slot(self._device, size)


class SerialScratchPool(ScratchPool):
    """Scratch memory for an owner whose graphs never run at the same time as each other, or as its eager calls.

    A server captures over a thousand graphs, which could not each have a slot. Here they share the slot of the stream
    that they were captured on, so the branches of one graph still lie apart.
    """

    serial = True

    def take(self, need: ScratchSize, stream: int, capture: Capture | None) -> Slot:
        if self._device.emulated:
            return Slot(self._device, need)
        key = stream_key(stream)
        if (slot := self._eager.get(key)) is None:
            slot, self._spare = self._spare, None
        elif not slot.holds(need):  # The outgrown slot may be in use, and a capture cannot wait for it.
            if capture is None:
                self._device.synchronize(stream)
            else:
                capture.kept.add(slot)
        slot = self._eager[key] = self._at_least(slot, need)
        if capture is not None:
            capture.kept.add(slot)
        return slot

    def reserve(self, need: ScratchSize, stream: int) -> None:
        """Allocate a slot for the first stream that asks, since a server may load on one and work on another."""
        if any(need) and not self._device.emulated:
            with self.lock:
                self._spare = self._at_least(self._spare, need)


_pools: weakref.WeakValueDictionary[Device, ScratchPool] = weakref.WeakValueDictionary()


def scratch_pool(device: Device) -> ScratchPool:
    """Return the device's scratch pool, which is freed with the last operator that holds it."""
    return _pools.setdefault(device, ScratchPool(device))


def release_idle_memory(device: Device) -> None:
    """Empty CuPy's pool if the GPU is half full, since the driver and the vendor's libraries allocate outside it."""
    if not device.emulated:
        free, total = device.xp.cuda.runtime.memGetInfo()
        if free < total // 2:
            device.xp.get_default_memory_pool().free_all_blocks()


def release_pinned_memory(device: Device) -> None:
    """Return to the system the pinned host memory that CuPy has cached."""
    if not device.emulated:
        with device.active():
            device.xp.cuda.alloc_pinned_memory(1)  # This makes CuPy let go of the arrays whose copies have ended.
            device.xp.get_default_pinned_memory_pool().free_all_blocks()


def available_bytes(device: Device) -> float:
    """Return how many bytes CuPy can still allocate on the active GPU, within its pool's limit."""
    pool = device.xp.get_default_memory_pool()
    within_limit = (pool.get_limit() or math.inf) - pool.used_bytes()
    return min(within_limit, device.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes())


@contextmanager
def transient_memory(device: Device) -> Iterator[Callable[[Array], Array]]:
    """Run CuPy work to its end on a new stream, and then return to the driver all the memory that it has freed.

    The pool keeps each stream's free blocks apart, so the work neither takes nor frees the blocks that the caller has
    cached. The context yields a function that copies a result into the caller's memory.
    """
    with device.active():
        if device.emulated:
            yield lambda array: array
            return
        cuda, pool = device.xp.cuda, device.xp.get_default_memory_pool()
        caller_stream, stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
        caller_stream.synchronize()
        expected, untrimmed = pool.used_bytes() + STRAY_BYTES, pool.total_bytes() + UNTRIMMED_BYTES

        class Trim(cuda.MemoryHook):  # type: ignore[name-defined]
            """Frees cached blocks before the pool grows, since those that fit no request would double the peak."""

            name = "gsparse.trim"

            def alloc_preprocess(self, mem_size: int, **_: Any) -> None:
                if pool.total_bytes() + mem_size > untrimmed:
                    pool.free_all_blocks(stream=stream)

        def keep(array: Array) -> Array:
            nonlocal expected
            expected += array.nbytes
            stream.synchronize()
            pool.free_all_blocks(stream=stream)
            with caller_stream:
                copy = device.xp.array(array)
            caller_stream.synchronize()
            return copy

        try:
            with stream, Trim():
                yield keep
        finally:
            stream.synchronize()
            if pool.used_bytes() > expected:  # The traceback of a failed allocation holds arrays in a cycle.
                gc.collect()
            pool.free_all_blocks(stream=stream)
            with device.side_stream():  # Scratch memory and the checks of kernels use this stream.
                pool.free_all_blocks(stream=cuda.get_current_stream())


@contextmanager
def leaving_no_arrays(device: Device) -> Iterator[None]:
    """Free the arrays that only the traceback of a failed allocation still holds, in a cycle, when the block ends."""
    with device.active():
        pool = device.xp.get_default_memory_pool()
        expected = pool.used_bytes() + STRAY_BYTES
        try:
            yield
        finally:
            if pool.used_bytes() > expected:
                gc.collect()


@contextmanager
def memory_limit(device: Device, nbytes: float) -> Iterator[None]:
    """Make this thread run out of device memory rather than hold more than `nbytes` of new arrays."""
    cuda = device.xp.cuda

    class Limit(cuda.MemoryHook):  # type: ignore[name-defined]
        name, held = "gsparse.memory_limit", 0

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
