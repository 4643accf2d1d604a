"""The kernels against SciPy."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from gsparse.core.precision import FP32, FP64
from gsparse.ops.spgemm import phases
from gsparse.ops.spgemm.plan import KERNELS, SpgemmPlan, capacities, general_plan, last_bin, panel_plans
from gsparse.runtime.emulator import LIKE_H100, Emulator
from tests.ops.spgemm.operands import (
    PANEL,
    TINY,
    TINY_BY_ROWS,
    analysed,
    check_both_passes,
    of_kinds,
    on,
    with_lengths,
    with_rows,
)
from tests.sanitizer import run_sanitized

# Entries of A, entries in each row of B, distinct columns, span.
KINDS = [
    (3, 4, 12, 100),
    (7, 6, 30, 5000),
    (12, 5, 50, 100_000),
    (20, 20, 200, 400),
    (30, 30, 800, 30_000),
    (20, 20, 300, 6000),
    (15, 12, 240, 1_000_000),
    (40, 40, 1500, 3000),
    (40, 50, 3000, 50_000),
    (60, 100, 6000, 100_000),
    (33, 30, 1000, 1_000_000),
    (70, 80, 4000, 3_000_000),
    (40, 300, 5000, 16_000),
    (40, 80, 4000, 120_000),
    (1100, 12, 6000, 10_000),
    (30, 1000, 25_000, 400_000),
    (20, 600, 9000, 3_000_000),
    (200, 700, 5000, 200_000),
]


def test_every_bin_of_the_general_plan_is_reached_and_right(device):
    plan = general_plan(device.hardware, FP32)
    analysis = check_both_passes(device, plan, *of_kinds(KINDS, np.random.default_rng(0)))
    assert min(analysis.counting) > 0
    assert min(analysis.filling) > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_gpu_with_little_shared_memory_in_any_order_of_threads(seed):
    device = Emulator(seed, hardware=replace(LIKE_H100, arch=75, multiprocessors=1, shared_bytes=65536))
    operands = of_kinds(KINDS, np.random.default_rng(seed))
    check_both_passes(device, general_plan(device.hardware, FP64), *operands, FP64)


@st.composite
def operands(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, inner = (draw(st.sampled_from([40, 300, 7, 1, 0])) for _ in range(2))
    width = draw(st.sampled_from([300, 2000, 257, 33, 1, 0]))

    def lengths(count):
        even = rng.integers(0, draw(st.sampled_from([4, 12, 2, 1])), count)
        return even + (rng.pareto(0.8, count) if draw(st.booleans()) else 0)

    return with_lengths(lengths(rows), inner, rng), with_lengths(lengths(inner), width, rng)


@settings(max_examples=40)
@given(operands())
def test_empty_rectangular_and_skewed_operands(device, pair):
    for plan in (TINY, TINY_BY_ROWS, PANEL):
        if not plan.unsupported(phases.sizes_of(*(on(device, each) for each in pair)), FP32):
            check_both_passes(device, plan, *pair)


@pytest.mark.parametrize("entries", [7, 8, 9, 31, 32, 33, 63, 64, 65, 255, 256, 257, 512])
@pytest.mark.parametrize("stride", [1, 4])
def test_rows_at_the_limits_of_bins_and_windows(device, entries, stride):
    rng, columns = np.random.default_rng(0), 5 + stride * np.arange(entries)
    check_both_passes(
        device, TINY, with_rows([[0, 1]] * 3, 2, rng), with_rows([columns[::2], columns[1::2]], 3000, rng)
    )


def test_rows_of_a_for_a_few_lanes_a_warp_and_a_block(device):
    rng = np.random.default_rng(0)
    a = with_lengths(rng.permutation([1] * 3000 + [17, 40, 70, 1024, 1025, 1500, 2000]), 2000, rng)
    b = with_lengths(rng.integers(0, 3, 2000), 500, rng)
    check_both_passes(device, TINY, a, b)


@pytest.mark.slow
def test_more_rows_than_one_round_of_the_tiles_or_of_a_grid(device):
    rng, rows = np.random.default_rng(0), 600_000
    a = scipy.sparse.random_array((rows, 300), density=0.0001, format="csr", rng=rng).ceil()
    for plan in (TINY, TINY_BY_ROWS):
        check_both_passes(device, plan, a, with_lengths(rng.pareto(1, 300) + 1, 900, rng))


@pytest.mark.parametrize("plan", [TINY, TINY_BY_ROWS, PANEL], ids=["even", "by rows", "panel"])
@pytest.mark.parametrize("precision", [FP32, FP64], ids=str)
def test_dense_sums_keep_entries_that_are_zero_of_either_sign(device, plan, precision):
    rng, tiny = np.random.default_rng(0), np.finfo(precision.dtype).tiny
    a = with_rows([[0, 1, 2]], 3, rng, precision.dtype)
    b = with_rows([[0, 2, 4, 6], [4], [9]], 10, rng, precision.dtype)
    a.data[:], b.data[:] = [-tiny, tiny, -0.0], [0.0, -0.0, 1, tiny, 1, 1]
    c = analysed(device, plan, a, b, precision).fill()
    assert (c.columns.tolist(), c.values.tolist()) == ([0, 2, 4, 6, 9], [0] * 5)


def test_a_blind_count_is_repeated_if_the_last_bin_has_rows(device):
    operands = of_kinds([(4, 9, 30, 38), (9, 30, 200, 1900)], np.random.default_rng(0))
    assert check_both_passes(device, TINY_BY_ROWS, *operands).counting == [5, 0, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "wide"), [(FP32, False), (FP64, True)], ids=["fp32", "fp64"])
def test_every_kernel_that_the_planner_may_pick_is_right(device, precision, wide):
    a, b = of_kinds(
        [(3, 4, 12, 100), (4, 20, 60, 900), (40, 9, 60, 700), (300, 40, 500, 900)], np.random.default_rng(0)
    )
    limits = {"span": 1024, "entries": 64}

    def bins(kernel, fills):
        sized = kernel._replace(**{name: limits[name] for name in capacities(kernel, fills)})
        return sized, last_bin(fills, precision, device.hardware)

    for counting, filling in zip(cycle(KERNELS[False]), KERNELS[True]):
        plan = SpgemmPlan(bins(counting, False), bins(filling, True))
        analysis = check_both_passes(device, plan, a, b, precision, wide=wide)
        assert min(analysis.counting[0], analysis.filling[0]) > 0
    for plan in panel_plans(phases.sizes_of(on(device, a), on(device, b)), precision, device.hardware)[::3]:
        check_both_passes(device, plan, a, b, precision, wide=wide)


def test_columns_up_to_the_limit(device):
    rng, width = np.random.default_rng(0), 2**31 - 1
    b = with_rows([[0, *rng.choice(width - 2, n, replace=False) + 1, width - 1] for n in (0, 1, 20, 70)], width, rng)
    check_both_passes(device, TINY, with_rows([[0, 1], [1, 2], [2, 3]], 4, rng), b)


def test_a_result_too_large_for_32_bit_offsets_gets_64(device, monkeypatch):
    monkeypatch.setattr("gsparse.ops.spgemm.multiplier.MAX_INT32_ENTRIES", 100)
    a, b = of_kinds([(2, 3, 6, 9), (5, 9, 40, 900), (9, 30, 200, 900)], np.random.default_rng(0))
    assert check_both_passes(device, TINY, a, b, FP64).offsets.dtype == np.int64


def spoiled_operands():
    """Pairs in which one number of one operand's pattern is wrong."""
    good = scipy.sparse.csr_array(np.float32([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1]]))
    faults = [("indices", 1, 0), ("indices", 5, 3), ("indices", 2, 4), ("indices", 0, -1), ("indices", 7, 2**31 - 1)]
    faults += [("indptr", 0, 1), ("indptr", 2, 2), ("indptr", 4, 7), ("indptr", 4, 9), ("indptr", 1, -(2**31))]
    for array, position, number in faults:
        bad = good.copy()
        getattr(bad, array)[position] = number
        yield from ((bad, good), (good, bad), (bad, bad))


def test_the_survey_finds_any_flaw_in_a_pattern(device):
    for a, b in spoiled_operands():
        for plan in (TINY, TINY_BY_ROWS, PANEL):
            with pytest.raises(phases.NotSortedCsr):
                analysed(device, plan, a, b)


@pytest.mark.slow
def test_no_kernel_strays_outside_its_arrays():
    script = (
        "import tests.conftest; from tests.ops.spgemm.test_accumulators import *; device = Emulator(sanitize=True);"
        "test_the_survey_finds_any_flaw_in_a_pattern(device); test_empty_rectangular_and_skewed_operands(device);"
        "test_every_bin_of_the_general_plan_is_reached_and_right(device)"
    )
    child = run_sanitized(script)
    assert child.returncode == 0, child.stderr
