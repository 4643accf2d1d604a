"""Plans beyond the named ones: any legal composition of pieces is right, and an illegal one says why."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gsparse.kernels import plan_as_data, plan_from_data
from gsparse.kernels.boxes.parts import PARTITIONS, Cut, Part
from gsparse.kernels.boxes.plan import BoxesPlan
from gsparse.kernels.family import Problem
from gsparse.kernels.product import Product
from gsparse.matrices.convert import to_csr
from gsparse.precision import FP16, FP32, FP64
from gsparse.runtime.device import View
from gsparse.runtime.emulator import LIKE_H100, Emulator
from gsparse.tuning.search import shortlist
from tests.matrix_cases import awkward, integers, scattered, with_row_lengths, with_split_rows
from tests.products import assert_rounds_from, on_device

SMALL = to_csr(scattered(4, 4, 0.5), FP32)


def part(level, partition, size, **options):
    return Part((Cut(level, partition, size),), **options)


LEGAL = BoxesPlan("banded", (part("warp", "rows", 1),), lanes=4, vector=4)


def assert_plan_is_right(plan, matrix, columns, device):
    """It multiplies exactly, twice over, and its encoding decodes to the matrix."""
    csr, B = to_csr(matrix, FP32), integers((matrix.shape[1], columns))
    with device.active():
        moved = csr.moved_to(device.xp)
        encoding = plan.encoder(moved)(moved.values)
        product, b = Product(plan, encoding, Problem(columns), device), on_device(device, B, np.float32)
        for _ in range(2):  # on a GPU, the second call finds the counters as the first left them
            c = on_device(device, np.full((matrix.shape[0], columns), np.nan), np.float32)
            product(View.of(b), View.of(c), stream=0)
            assert_rounds_from(c, matrix @ B)
        decoded = encoding.decode().moved_to(np)
    for name in ("indptr", "indices", "values"):
        np.testing.assert_array_equal(getattr(decoded, name), getattr(csr, name), strict=True)


def random_plan(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def some_part(longest):
        levels = [level for level in ("block", "warp", "thread") if pick(False, True)] or ["thread"]
        cuts = tuple(Cut(level, pick(*PARTITIONS), pick(1, 2, 3, 4, 7, 32, 100)) for level in levels)
        return Part(cuts, pick("thread", "warp", "block"), longest, None, pick(False, True), pick(1, 2, 4, 8))

    while True:
        bounds = [*sorted(random.choice(70, pick(0, 0, 1, 2), replace=False).tolist()), None]
        flags = "similar", "interleave", "narrow", "relative", "arithmetic", "stream_a", "stream_c", "atomic"
        plan = BoxesPlan(
            "banded",
            tuple(map(some_part, bounds)),
            lanes=pick(1, 2, 4, 8, 16, 32),
            vector=pick(1, 2, 4),
            vectors=pick(1, 2),
            block_size=pick(32, 64, 128, 512),
            bundle=pick(1, 1, 2, 4, 8),
            growth=pick(1.0, 1.5, 4.0),
            **{flag: pick(False, True) for flag in flags},
        )
        if plan.objection(to_csr(scattered(2, 3000, 0.01), FP32), LIKE_H100) is None:
            return plan


def assert_random_plan_is_right(seed, device):
    plan = random_plan(seed)
    assert plan.objection(SMALL, device.hardware) is None
    for matrix in (awkward(seed), awkward(seed + 1), with_row_lengths([0, 2, 1500, 0, 0, 40, 700, 1], 1500)):
        assert_plan_is_right(plan, matrix, 12, device)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_plan(seed, device):
    assert_random_plan_is_right(seed, device)


@pytest.mark.parametrize(
    "seed", [*range(6, 24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 120))]
)
def test_a_random_plan_in_another_order_of_threads(seed):
    assert_random_plan_is_right(seed, Emulator(seed))


def test_every_banded_plan_of_the_shortlist():
    matrix = with_row_lengths([0, 1, 4, 8, 9, 17, 33, 70, 130, 300, 600, 1100, 2100, 9000], 9000)
    for plan in shortlist(to_csr(matrix, FP32), Problem(8), LIKE_H100, "banded"):
        assert len(plan.parts) > 1
        assert_plan_is_right(plan, matrix, 8, Emulator())


def test_more_panels_of_b_than_grid_y_can_count(device):
    plan = BoxesPlan("banded", (part("thread", "nonzeros", 2),), lanes=1, vector=1, block_size=32)
    assert_plan_is_right(plan, with_row_lengths([3, 0, 1], 3), 65_537, device)


def test_only_plans_that_split_rows_need_scratch():
    matrix, problem = to_csr(with_split_rows(), FP32), Problem(16)
    for only, splits in [(part("warp", "rows", 1), False), (part("thread", "nonzeros", 32), True)]:
        plan = replace(LEGAL, parts=(only,))
        encoding = plan.encoder(matrix)(matrix.values)
        program = plan.program(encoding, problem.view(9100), problem.view(6), Emulator(), dependent_launch=False)
        assert any(program.need) == splits


def test_column_indices_take_16_bits_while_they_fit():
    def nbytes(cols):
        matrix = to_csr(with_row_lengths([1024] * 8, cols), FP16)
        return LEGAL.encoder(matrix)(matrix.values).data.nbytes

    assert nbytes(65_535) < 8192 * 4.1
    assert nbytes(65_536) - nbytes(65_535) == 8192 * 2


def test_a_plan_survives_json():
    for plan in map(random_plan, range(20)):
        assert plan_from_data(json.loads(json.dumps(plan_as_data(plan)))) == plan


def bands(*bounds):
    return tuple(part("warp", "rows", 1, longest=bound) for bound in bounds)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"lanes": 3}, "lanes"),
        ({"lanes": 64}, "lanes"),
        ({"vector": 3}, "1, 2, 4 or 8 columns"),
        ({"block_size": 48}, "a block has"),
        ({"growth": 0.5}, "growth"),
        ({"parts": ()}, "1 to 16 parts"),
        ({"parts": bands(*range(16), None)}, "1 to 16 parts"),
        ({"parts": bands(8)}, "must take all rows that are left"),
        ({"parts": bands(8, 4, None)}, "must rise"),
        ({"parts": bands(None, None)}, "must rise"),
        ({"parts": (part("grid", "rows", 1),)}, "the levels are"),
        ({"parts": (part("warp", "merge", 1),)}, "the partitions are"),
        ({"parts": (part("thread", "runs", 0),)}, "at least one"),
        ({"parts": (part("thread", "rows", 1, load=3),)}, "loads 1, 2, 4 or 8"),
        ({"parts": (Part((Cut("thread", "rows", 1), Cut("warp", "rows", 1))),)}, "from block to thread"),
    ],
)
def test_an_illegal_plan_gives_its_reason(change, reason):
    assert reason in replace(LEGAL, **change).objection(SMALL, LIKE_H100)


def test_a_vector_is_at_most_16_bytes():
    assert LEGAL.objection(SMALL, LIKE_H100) is None
    assert "16 bytes" in LEGAL.objection(to_csr(np.eye(2), FP64), LIKE_H100)
