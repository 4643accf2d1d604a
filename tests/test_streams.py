"""Streams and graphs, with a matrix whose split rows make every call use scratch memory."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from gsparse.runtime.devices import open_device
from gsparse.runtime.memory import ScratchPool
from tests.matrix_cases import integers, with_split_rows
from tests.products import STRATEGIES, assert_rounds_from, on_device, suited, untuned

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 20_000_000  # some 10 ms: far longer than the host takes to enqueue what follows
DELAY = """extern "C" __global__ void delay(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


class Case:
    """An operator that has made one eager call, two right-hand sides, and an output of NaN for each."""

    def __init__(self, strategy="banded"):
        self.gpu = open_device("cuda")
        matrix = suited(with_split_rows(), strategy)
        self.op = untuned(matrix, "cuda", strategy)
        sides = [integers((matrix.shape[1], 24), seed) for seed in (1, 2)]
        self.expected = [matrix @ B for B in sides]
        self.inputs = [on_device(self.gpu, B) for B in sides]
        self.outputs = [on_device(self.gpu, np.full(C.shape, np.nan)) for C in self.expected]
        self.streams = [self.gpu.xp.cuda.Stream(non_blocking=True) for _ in sides]
        self.op @ self.inputs[0]
        self.synchronize()

    def call(self, side, **options):
        with self.streams[side]:
            self.op(self.inputs[side], out=self.outputs[side], **options)

    def capture(self, side, calls=1):
        """In global mode, where a sync or a cudaMalloc is an error."""
        self.streams[side].begin_capture(self.gpu.xp.cuda.runtime.streamCaptureModeGlobal)
        try:
            for _ in range(calls):
                self.call(side)
        finally:
            graph = self.streams[side].end_capture()
        return graph

    def delay(self, side):
        with self.streams[side]:
            self.gpu.xp.RawKernel(DELAY, "delay")((1,), (1,), (np.int64(DELAY_CYCLES),))

    def synchronize(self):
        self.gpu.xp.cuda.runtime.deviceSynchronize()

    def assert_right(self, *sides):
        self.synchronize()
        for side in sides:
            assert_rounds_from(self.outputs[side], self.expected[side])

    def forbidding_set_up(self):
        refusal = mock.Mock(side_effect=AssertionError("a captured call compiled, allocated or waited"))
        return mock.patch.multiple(self.gpu, build=refusal, launcher=refusal, side_stream=refusal, synchronize=refusal)


@pytest.fixture
def case():
    return Case()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.fixture
def slots_taken(monkeypatch):
    """For each stream, the addresses of the scratch memory that its calls got."""
    taken, take = {}, ScratchPool.take

    def recording_take(pool, need, stream, capture):
        slot = take(pool, need, stream, capture)
        taken.setdefault(stream, set()).update({slot.memory, slot.counters} - {0})
        return slot

    monkeypatch.setattr(ScratchPool, "take", recording_take)
    return taken


def assert_apart(slots_taken, streams):
    first, second = (slots_taken[stream.ptr] for stream in streams)
    assert first
    assert second
    assert first.isdisjoint(second)


def test_cupys_current_stream_is_read_at_each_call(case):
    for side, stream in enumerate(case.streams):
        with stream:
            B = case.gpu.xp.zeros_like(case.inputs[side])
            case.op @ B  # sets the stream's scratch memory up, which could outlast the delay
            case.delay(side)
            B[...] = case.inputs[side]  # on any other stream, the call would still see zeros
            case.op(B, out=case.outputs[side])
        case.assert_right(side)


def test_torchs_current_stream_is_read_at_each_call(case, torch):
    for side in (0, 1):
        source, out = (torch.as_tensor(each[side], device="cuda") for each in (case.inputs, case.outputs))
        with torch.cuda.stream(torch.cuda.Stream()):
            B = torch.zeros_like(source)
            case.op @ B
            torch.cuda._sleep(DELAY_CYCLES)
            B.copy_(source)
            case.op(B, out=out)
        case.assert_right(side)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_capture_on_a_new_stream_needs_no_compile_sync_or_malloc(strategy):
    case = Case(strategy)
    with case.forbidding_set_up():
        graph = case.capture(0, calls=3)
    case.synchronize()
    assert np.isnan(case.outputs[0].get()).all(), "the calls ran, and were not captured"
    for _ in range(2):
        graph.launch(case.streams[1])
    case.assert_right(0)


def test_capture_by_torch_needs_no_compile_sync_or_malloc(case, torch):
    B, graph = torch.as_tensor(case.inputs[0], device="cuda").clone(), torch.cuda.CUDAGraph()
    with case.forbidding_set_up(), torch.cuda.graph(graph, capture_error_mode="global"):
        C = case.op @ B
    for side in (0, 1):
        B.copy_(torch.as_tensor(case.inputs[side], device="cuda"))
        graph.replay()
        assert_rounds_from(C.cpu().numpy(), case.expected[side])


def test_two_streams_never_share_scratch(case, slots_taken):
    for side in (0, 1):
        case.call(side)
    for side in (0, 1):
        case.delay(side)  # so that the calls queue up, and then run side by side
    for _ in range(50):
        case.call(0)
        case.call(1)
    case.assert_right(0, 1)
    assert_apart(slots_taken, case.streams)


def test_two_graphs_replayed_at_once_never_share_scratch(case, slots_taken):
    graphs = [case.capture(side, calls=20) for side in (0, 1)]
    for side in (0, 1):
        case.delay(side)
    for _ in range(3):
        for graph, stream in zip(graphs, case.streams, strict=True):
            graph.launch(stream)
    case.assert_right(0, 1)
    assert_apart(slots_taken, case.streams)


def test_a_graph_survives_later_calls_that_need_more_scratch(case):
    graph = case.capture(0)
    with case.streams[0]:
        case.op @ case.gpu.xp.tile(case.inputs[1], (1, 40))
    graph.launch(case.streams[0])
    case.assert_right(0)


def test_calls_from_threads_that_have_never_used_the_gpu(case):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda side: [case.call(side) for _ in range(20)], (0, 1)))
    case.assert_right(0, 1)
