import tempfile
import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock, Timeout

from gsparse.runtime.devices import open_device
from gsparse.runtime.timing import FEWEST_CALLS, MOST_CALLS, REPLAYS, time_graph_us


class StandInStream(nullcontext):
    """A stream with a clock in microseconds, which its calls advance when they run, eagerly or in a graph."""

    ptr = 7

    def __init__(self):
        super().__init__()
        self.clock, self.capturing, self.replays, self.disturbances = 0.0, None, [], {}

    def call_taking(self, duration):
        def call(stream):
            assert stream == self.ptr
            if self.capturing is None:
                self.clock += duration
            else:
                self.capturing.append(duration)

        return call

    def begin_capture(self):
        self.capturing = []

    def end_capture(self):
        calls, self.capturing = self.capturing, None
        return SimpleNamespace(launch=lambda stream: self.replay(calls))

    def replay(self, calls):
        self.clock += sum(calls) + self.disturbances.get(len(self.replays), 0)
        self.replays.append(calls)

    def synchronize(self):
        assert self.capturing is None


class StandInEvent:
    def record(self, stream):
        self.milliseconds = stream.clock / 1000


@pytest.fixture
def stream():
    return StandInStream()


@pytest.fixture
def gpu(stream, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("gsparse.runtime.timing.SHARED_FOLDER", tmp_path)
    cuda = SimpleNamespace(
        Event=StandInEvent,
        get_elapsed_time=lambda start, end: end.milliseconds - start.milliseconds,
        runtime=SimpleNamespace(deviceSynchronize=stream.synchronize),
    )
    methods = {"active": nullcontext, "private_capture": lambda stream: None}
    return SimpleNamespace(xp=SimpleNamespace(cuda=cuda), timing_stream=stream, uuid=uuid.uuid4(), **methods)


@pytest.mark.parametrize(("duration", "calls"), [(0.5, MOST_CALLS), (30, 34), (1500, FEWEST_CALLS), (9000, 1)])
def test_a_graph_lasts_about_a_millisecond_and_the_time_is_one_calls(gpu, stream, duration, calls):
    assert time_graph_us(gpu, [stream.call_taking(duration)], lambda: None) == pytest.approx(duration)
    assert len(stream.replays[-1]) == calls


def test_a_rotation_is_gone_through_whole(gpu, stream):
    assert time_graph_us(gpu, [stream.call_taking(each) for each in (10, 20, 60)], lambda: None) == pytest.approx(30)
    assert stream.replays[-1] == [10, 20, 60] * 12


@pytest.mark.parametrize(("duration", "calls"), [(30, 7), (1500, 1)])
def test_a_hopeless_contender_is_timed_briefly(gpu, stream, duration, calls):
    assert time_graph_us(gpu, [stream.call_taking(duration)], lambda: None, cutoff=20) == pytest.approx(duration)
    assert len(stream.replays[-1]) == calls
    assert len(stream.replays) <= 4


def test_a_contender_that_only_seemed_hopeless_is_timed_in_full(gpu, stream):
    stream.disturbances = {1: 20}  # This stands for the cost of launching a graph of one call.
    assert time_graph_us(gpu, [stream.call_taking(10)], lambda: None, cutoff=20) == pytest.approx(10)
    assert stream.replays[-REPLAYS - 1 :] == [[10] * 34] * (REPLAYS + 1)


def test_a_cold_first_replay_and_outliers_do_not_count(gpu, stream):
    call = stream.call_taking(30)
    time_graph_us(gpu, [call], lambda: None)
    warm_up = 2 * len(stream.replays) - REPLAYS - 1
    stream.disturbances = {warm_up: 5000, warm_up + 1: 5000, warm_up + 3: 5000}
    assert time_graph_us(gpu, [call], lambda: None) == pytest.approx(30)


def test_the_output_is_reset_before_the_timed_replays_and_under_the_gpus_lock(gpu, stream, tmp_path):
    replays_before = []

    def reset():
        replays_before.append(len(stream.replays))
        with pytest.raises(Timeout):
            FileLock(tmp_path / f"gsparse-{gpu.uuid}.lock").acquire(blocking=False)

    time_graph_us(gpu, [stream.call_taking(30)], reset)
    assert len(stream.replays) - replays_before[-1] == REPLAYS + 1


def test_a_call_that_raises_leaves_no_capture_open(gpu, stream):
    def fail_in_capture(pointer):
        if stream.capturing is not None:
            raise ValueError("not capturable")

    with pytest.raises(ValueError, match="not capturable"):
        time_graph_us(gpu, [fail_in_capture], lambda: None)
    assert stream.capturing is None


WAIT = """extern "C" __global__ void wait_200_us(int* calls) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 200000);
  ++*calls;
}"""


@pytest.mark.gpu
def test_a_kernel_of_known_duration():
    gpu = open_device("cuda")
    kernel, calls = gpu.xp.RawKernel(WAIT, "wait_200_us"), gpu.xp.zeros(1, np.int32)

    def call(stream):
        with gpu.timing_stream:
            kernel((1,), (1,), (calls,))

    # The kernel cannot end before its time, whatever else the GPU does.
    assert time_graph_us(gpu, [call], lambda: calls.fill(0)) > 160
    assert int(calls[0]) >= FEWEST_CALLS * (REPLAYS + 1)
