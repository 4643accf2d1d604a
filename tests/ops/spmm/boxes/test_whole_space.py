"""Seeded draws from the whole space of plans, on awkward matrices, in every precision."""

import functools
import random
from itertools import product

import numpy as np
import pytest
from scipy.sparse import csr_array

from gsparse.core.precision import PRECISIONS
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.boxes.parts import LEVELS, PARTITIONS
from gsparse.runtime.emulator import Emulator
from tests.matrix_cases import awkward, integers, with_random_values, with_row_lengths
from tests.ops.spmm.drawing import (
    SWITCHES,
    WIDEST,
    assert_is_exact,
    assert_passes_under_the_sanitizer,
    boxes_plan,
    operator_of,
)
from tests.products import assert_rounds_from, on_device

QUICK, SLOW = range(24), range(24, 300)
SANITIZED = range(37, 40)  # These seeds draw small blocks.
CUTS = list(product(LEVELS, PARTITIONS))
SIZES = {
    "vector": (8, 4, 2, 1),
    "vectors": (1, 2, 4),
    "lanes": (1, 2, 4, 8, 16, 32),
    "block_size": (32, 64, 128, 256, 512, 1024),
    "bundle": (1, 2, 4, 8),
    "growth": (4,),
}
CHOICES = [(name, size) for name, sizes in SIZES.items() for size in sizes]


@functools.cache
def case(seed):
    """Draw a plan, a precision, and a width that fills the plan's panel or cuts it short.

    Cuts and sizes take turns at being required, so that a few seeds reach them all.
    """
    draw, precision = random.Random(seed), list(PRECISIONS.values())[seed % len(PRECISIONS)]
    wanted_cut, (name, size) = CUTS[seed % len(CUTS)], CHOICES[seed % len(CHOICES)]
    while True:
        plan = boxes_plan(draw, precision, **{name: size})
        if wanted_cut in [(cut.level, cut.partition) for cut in plan.parts[-1].cuts]:
            break
    return plan, precision, draw.choice((plan.panel, plan.panel, plan.panel + plan.vector, max(plan.panel - 1, 1)))


def matrices(seed, plan):
    """Make an awkward matrix, long rows among empty ones, and an extreme. Large blocks are slow to emulate."""
    draw, rows = random.Random(seed), 90 if plan.block_size <= 128 else 35
    yield awkward(draw.randrange(10**6))[:rows]
    lengths = [0, 2, WIDEST // plan.lanes, 0, 0, 40, 700 // plan.lanes, 1, 0]
    yield with_row_lengths(draw.sample(lengths, len(lengths)), WIDEST, seed)
    shape = draw.choice([(0, 0), (0, 3), (3, 0), (1, 1), (9, 255), (9, 256), (1, 257)])
    yield csr_array(integers(shape, seed) * draw.choice((0, 1, 1)))


def assert_an_infinity_stays_in_its_rows(op, matrix, device, columns):
    """Check infinities in B's first and last rows, at which padding may point, and in a row that A uses."""
    B = integers((matrix.shape[1], columns))
    B[[0, -1, matrix.indices[matrix.nnz // 2]], [0, -1, columns // 2]] = np.inf
    assert_rounds_from(op @ on_device(device, B, op.dtype), matrix @ B)


def assert_case_is_right(seed, device):
    plan, precision, columns = case(seed)
    for matrix in matrices(seed, plan):
        op = operator_of(plan, matrix, precision, device)
        assert_is_exact(op, matrix, device, columns)
        if matrix.nnz:
            assert_an_infinity_stays_in_its_rows(op, matrix, device, columns)
        operator_of(plan, with_random_values(matrix, precision.dtype, seed), precision, device)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW)])
def test_a_drawn_plan(seed):
    assert_case_is_right(seed, Emulator(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("device_name", ["cuda"], scope="session")
@pytest.mark.parametrize("seed", QUICK[:12])
def test_a_drawn_plan_on_a_gpu(seed, device):
    assert_case_is_right(seed, device)


@pytest.mark.parametrize("seeds", [SANITIZED, pytest.param(SLOW[:40], marks=pytest.mark.slow)], ids=str)
def test_drawn_plans_stay_within_their_arrays(seeds):
    assert_passes_under_the_sanitizer(assert_case_is_right, seeds)


def test_the_quick_draws_cover_every_option():
    plans = [case(seed)[0] for seed in QUICK]
    options = SIZES | {"growth": (1, 1.5, 4)} | dict.fromkeys(SWITCHES, (False, True))
    for name in vars(plans[0]).keys() - {"name", "parts"}:
        assert {getattr(plan, name) for plan in plans} == set(options[name]), name

    # Only the parts that get rows count.
    working = []
    for seed, plan in zip(QUICK, plans, strict=True):
        for matrix in matrices(seed, plan):
            csr = to_csr(matrix, case(seed)[1])
            sections = plan.encoder(csr)(csr.values).sections
            working += [(part, plan) for part, section in zip(plan.parts, sections, strict=True) if section.blocks]
    parts = [part for part, _ in working]
    assert {(cut.level, cut.partition) for part in parts for cut in part.cuts} == set(CUTS)
    assert len({tuple(cut.level for cut in part.cuts) for part in parts}) == 2 ** len(LEVELS) - 1
    assert {(part.longest is None, part.until is None) for part in parts} == set(product((False, True), repeat=2))
    assert {(part.sort, plan.similar) for part, plan in working} == set(product((False, True), repeat=2))
    assert {part.load for part in parts} == {1, 2, 4, 8}
    reductions = {each for part, plan in working for each in part.reductions(plan.geometry).items()}
    assert reductions == set(product(LEVELS, ("TOTAL", "BITMAP", "SEGMENT"))) - {("thread", "SEGMENT")}
