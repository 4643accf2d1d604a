"""Keeps device memory alive for the calls in flight and the CUDA graphs that use it."""

import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from gsparse.core.errors import DeviceError
from gsparse.runtime.device import Device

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
