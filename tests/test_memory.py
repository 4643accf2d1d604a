"""The memory that `compile` takes stays in proportion to its operator, and goes back afterwards."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.runtime.devices import open_device
from gsparse.runtime.memory import leaving_no_arrays

SIDE = 2**19


def two_entries(rows, cols):
    return scipy.sparse.coo_array(([1.0, 2.0], ([0, rows - 1], [0, cols - 1])), (rows, cols))


def host_peak(A, **settings):
    tracemalloc.start()
    try:
        op = gsparse.compile(A, precision="fp16", columns=8, device="emulator", **settings)
        return op, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("strategy", ["auto", "tile_bitmap", "tile_delta", "thread_bitmap", "bundled", "split"])
@pytest.mark.parametrize("shape", [(SIDE, 1), (1, SIDE)], ids=["column", "row"])
def test_two_entries_in_a_huge_shape_take_little_host_memory(shape, strategy):
    op, peak = host_peak(two_entries(*shape), strategy=strategy)
    assert peak < 100 * shape[0] + op.nbytes + 2**24


@pytest.mark.parametrize(
    ("shape", "strategy"), [((1, 2**22), "tile_2_4"), ((1, 2**22), "activations"), ((2**16, 2**16), "tile_bitmap")]
)
def test_a_format_that_would_store_little_but_zeros_is_refused(shape, strategy):
    with pytest.raises(gsparse.Error, match=r"too sparse for this format.* for 2 entries"):
        host_peak(two_entries(*shape), strategy=strategy)


def test_more_rows_than_the_host_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**20, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(gsparse.Error, match="2,147,483,647 rows are past this host's limit"):
        gsparse.compile(two_entries(2**31 - 1, 1), device="emulator")


def stencil(side):
    line = scipy.sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side), dtype=np.float32)
    return scipy.sparse.kron(scipy.sparse.kron(line, line, "csr"), line, "csr")


def pruned(rows, cols):
    generator = np.random.default_rng(0)
    weights = generator.standard_normal((rows, cols), np.float32).astype(np.float16)
    return weights * (generator.random((rows, cols), np.float32) < 0.5)


LARGE = {
    "stencil": lambda: (stencil(80), {"columns": 8}),
    "wide B": lambda: (stencil(80), {"columns": 128}),
    "fragments": lambda: (stencil(90), {"columns": 64, "precision": "fp16"}),
    "weights": lambda: (pruned(8192, 8192), {"columns": 8}),
    "int8": lambda: (pruned(8192, 12288), {"columns": 8, "quantize": "int8"}),
}


@pytest.fixture
def cupy(monkeypatch, tmp_path):
    """Its pool starts empty, and no winner is remembered."""
    monkeypatch.setattr("gsparse.tuning.winners.WINNERS.name", tmp_path)
    xp = open_device("cuda").xp
    gc.collect()
    xp.get_default_memory_pool().free_all_blocks()
    yield xp
    xp.get_default_memory_pool().set_limit(size=0)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_a_large_operator_needs_eight_times_its_memory_and_can_do_with_four(name, cupy, tmp_path):
    (A, settings), pool = LARGE[name](), cupy.get_default_memory_pool()
    total = pool.total_bytes()

    class Peak(cupy.cuda.MemoryHook):
        name, most = "peak", 0

        def malloc_postprocess(self, **_):
            self.most = max(self.most, pool.total_bytes() - total)

    with Peak() as peak:
        size = (op := gsparse.compile(A, **settings)).nbytes
    assert size >= 50_000_000
    assert peak.most <= 8 * size
    assert pool.total_bytes() - total < 1.05 * size
    b = np.random.default_rng(0).standard_normal(A.shape[1]).astype(op.dtype)
    expected = op @ b

    del op
    for winner in tmp_path.iterdir():
        winner.unlink()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 4 * size)
    op = gsparse.compile(A, **settings)
    pool.set_limit(size=0)
    np.testing.assert_allclose(op @ b, expected, atol=0.01 * abs(expected).max())
    if "quantize" not in settings:
        np.testing.assert_allclose(expected, A @ b.astype(np.float32), atol=0.01 * abs(expected).max())


@pytest.mark.gpu
def test_blocks_that_the_caller_has_cached_stay_in_the_pool(cupy):
    pool = cupy.get_default_memory_pool()
    cached = [cupy.empty(2**26, np.uint8) for _ in range(3)]
    del cached
    total = pool.total_bytes()
    op = gsparse.compile(stencil(20), columns=8)
    assert total <= pool.total_bytes() <= total + op.nbytes + 2**20


@pytest.mark.gpu
def test_the_arrays_of_failed_work_are_freed_before_the_next_begins(cupy):
    used = cupy.get_default_memory_pool().used_bytes()
    with leaving_no_arrays(open_device("cuda")):
        cycle = [cupy.empty(2**24, np.uint8)]
        cycle.append(cycle)
        del cycle
    assert cupy.get_default_memory_pool().used_bytes() == used
