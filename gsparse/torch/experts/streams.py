"""The order of a cache's work on a GPU.

    caller's stream   directory, demanded copies | products, the next layer's attention | directory, ...
    side stream                                  | the guess                            |

A guess begins after every product that read its slot, since the directory spares those of the running layer. It ends
before the directory runs again, so no product meets half an expert, and a demand waits behind one guess at most.

Eager calls and replays of graphs take turns: each waits for one event, and records it when it is done. That cannot
order a replay which another thread launches in the middle of a call, so once there is a graph, each also holds a lock.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gsparse.ops.experts import launch
from gsparse.runtime.device import Device
from gsparse.runtime.memory import Lifetime

if TYPE_CHECKING:
    from gsparse.runtime.graphs import Capture, Turn


class Streams:
    """For the emulator, on which a launch is over when it returns."""

    @contextmanager
    def call(self) -> Iterator[None]:
        """Surrounds the launches of one call of a layer."""
        yield

    def join(self) -> int:
        """Makes the caller's stream wait for the latest guess, and returns it."""
        return 0

    def fork(self, enqueue: Callable[[int], None]) -> None:
        """Enqueues a guess on the side stream, after all that the caller's stream holds so far."""
        enqueue(0)

    def finish(self) -> None:
        """Waits for all calls and replays."""


class _Side:
    """A stream for guesses. Captures have their own, so that another thread's eager guess never joins a graph."""

    def __init__(self, place: torch.device) -> None:
        self.stream, self.is_guessing = torch.cuda.Stream(place, priority=-1), False


class GpuStreams(Streams):
    """Calls in flight and graphs keep `memory` alive."""

    def __init__(self, place: torch.device, device: Device, memory: list[Tensor]) -> None:
        self._place, self._gpu = place, device
        self._side = self._eager_side = _Side(place)
        self._captured_side, self._captured_stream = _Side(place), torch.cuda.current_stream(place)
        self._turns: weakref.WeakKeyDictionary[Capture, Turn] = weakref.WeakKeyDictionary()
        self._done, self._was_captured = torch.cuda.current_stream(place).record_event(), False
        self._lock = torch.zeros(1, dtype=torch.int32, device=place)
        self._acquire = launch.locker(device, self._lock.data_ptr())
        self._lifetime = Lifetime(device, *memory, self._lock, self._done)

    @contextmanager
    def call(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._place)
        capture = self._lifetime.join_capture(stream.cuda_stream)
        self._side = self._captured_side if capture else self._eager_side
        with self._captured_call(stream, capture) if capture else self._eager_call(stream):
            yield

    def join(self) -> int:
        stream = torch.cuda.current_stream(self._place)
        if self._side.is_guessing:
            self._side.is_guessing = False
            stream.wait_stream(self._side.stream)
        return stream.cuda_stream

    def fork(self, enqueue: Callable[[int], None]) -> None:
        self._side.stream.wait_stream(torch.cuda.current_stream(self._place))
        enqueue(self._side.stream.cuda_stream)
        self._side.is_guessing = True

    def finish(self) -> None:
        torch.cuda.synchronize(self._place)

    @contextmanager
    def _eager_call(self, stream: "torch.cuda.Stream") -> Iterator[None]:
        stream.wait_event(self._done)
        if self._was_captured:
            self._acquire(stream.cuda_stream)
        try:
            yield
        finally:
            if self._side.is_guessing:  # The turn ends after the guess, but the caller's stream goes on meanwhile.
                self._side.is_guessing = False
                self._side.stream.wait_stream(stream)
                stream = self._side.stream
            if self._was_captured:
                with torch.cuda.stream(stream):
                    self._lock.zero_()
            stream.record_event(self._done)
            self._lifetime.record_call(stream.cuda_stream)

    @contextmanager
    def _captured_call(self, stream: "torch.cuda.Stream", capture: "Capture") -> Iterator[None]:
        """A graph's turn lasts from its first call to its last."""
        from gsparse.runtime.graphs import Turn  # which needs the CUDA driver

        if capture not in self._turns:
            self._was_captured, self._side.is_guessing = True, False
            with self._gpu.active():
                self._turns[capture] = Turn(self._gpu, stream.cuda_stream, self._done.cuda_event, self._lock.data_ptr())
                self._acquire(stream.cuda_stream)
                self._turns[capture].extend(stream.cuda_stream)
        elif stream != self._captured_stream:
            stream.wait_stream(self._captured_stream)
        self._captured_stream = stream
        yield
        with self._gpu.active():
            self._turns[capture].extend(stream.cuda_stream)
