"""Memory is released only after its last use. A stand-in serves as the GPU here, and a real one in test_graphs.py."""

import weakref

import numpy as np
import pytest

from gsparse.core.errors import DeviceError
from gsparse.runtime.memory import Lifetime


class StandInCapture:
    def __init__(self):
        self.kept = set()


class StandInGpu:
    emulated = False

    def __init__(self):
        self.captures, self.waits, self.forbids_waiting = {}, [], False

    def capture_on(self, stream):
        return self.captures.get(stream)

    def record_event(self, stream, event):
        return f"event on {stream}"

    def wait_for(self, events, default_stream):
        if self.forbids_waiting:
            raise DeviceError("a capture forbids it")
        self.waits.append((events, default_stream))

    def release_destroyed_graphs(self):
        pass


@pytest.fixture
def gpu():
    return StandInGpu()


def used_on(gpu, *streams):
    """Return a lifetime after a call on each stream, and a weak reference to its memory."""
    memory = np.zeros(1)
    lifetime = Lifetime(gpu, memory)
    for stream in streams:
        with lifetime.call_on(stream):
            pass
    return lifetime, weakref.ref(memory)


@pytest.mark.parametrize(
    ("streams", "waits"), [((), []), ((0,), [([], True)]), ((7, 8, 7), [(["event on 7", "event on 8"], False)])]
)
def test_memory_goes_after_a_wait_for_the_streams_that_used_it(gpu, streams, waits):
    lifetime, memory = used_on(gpu, *streams)
    assert (memory() is not None, gpu.waits) == (True, [])
    del lifetime
    assert (memory() is None, gpu.waits) == (True, waits)


def test_a_capture_keeps_the_memory_until_it_goes(gpu):
    gpu.captures[7] = StandInCapture()
    lifetime, memory = used_on(gpu, 7)
    assert lifetime.in_graph
    del lifetime
    assert memory() is not None
    gpu.captures.clear()
    assert memory() is None


def test_memory_that_cannot_be_waited_for_stays_until_it_can(gpu):
    lifetime, memory = used_on(gpu, 0)
    gpu.forbids_waiting = True
    del lifetime
    assert memory() is not None
    gpu.forbids_waiting = False
    used_on(gpu)
    assert memory() is None
