"""Plans beyond the named ones: any legal composition of pieces is right, and an illegal one says why."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from gsparse.core.precision import FP16, FP32, FP64
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes.parts import Cut, Part
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.operation import Spmm
from gsparse.runtime.emulator import LIKE_H100, Emulator
from tests.matrix_cases import scattered, with_row_lengths, with_split_rows
from tests.ops.spmm.drawing import boxes_plan, operator_of
from tests.planning import shortlist
from tests.products import assert_multiplies

SMALL = to_csr(scattered(4, 4, 0.5), FP32)


def part(level, partition, size, **options):
    return Part((Cut(level, partition, size),), **options)


LEGAL = BoxesPlan("banded", (part("warp", "rows", 1),), lanes=4, vector=4)


def assert_plan_is_right(plan, matrix, columns, device):
    assert_multiplies(operator_of(plan, matrix, FP32, device), matrix, device, columns)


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
        program = plan.program(
            encoding, problem.view(9100), problem.view(6), Emulator().hardware, dependent_launch=False
        )
        assert any(program.scratch) == splits


def test_column_indices_take_16_bits_while_they_fit():
    def nbytes(cols):
        matrix = to_csr(with_row_lengths([1024] * 8, cols), FP16)
        return LEGAL.encoder(matrix)(matrix.values).data.nbytes

    assert nbytes(65_535) < 8192 * 4.1
    assert nbytes(65_536) - nbytes(65_535) == 8192 * 2


def test_a_plan_survives_json():
    for plan in (boxes_plan(random.Random(seed), FP32) for seed in range(20)):
        assert Spmm.plan_from_data(json.loads(json.dumps(Spmm.plan_to_data(plan)))) == plan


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
    assert reason in replace(LEGAL, **change).unsupported(SMALL, LIKE_H100)


def test_a_vector_is_at_most_16_bytes():
    assert LEGAL.unsupported(SMALL, LIKE_H100) is None
    assert "16 bytes" in LEGAL.unsupported(to_csr(np.eye(2), FP64), LIKE_H100)
