"""The partitions cut where their definitions say, and the formulas for offsets leave little to store."""

from itertools import pairwise

import numpy as np
import pytest

from gsparse.core.xp import counts_to_offsets
from gsparse.ops.spmm.boxes.formulas import BREAKPOINTS, fit_formula
from gsparse.ops.spmm.boxes.parts import PARTITIONS, Cut, divide


def cut_one_by_one(parents, rows, partition, size):
    """Cut the stream one nonzero at a time, as the partitions are defined."""
    ends = [0]
    for begin, end in pairwise(parents):
        count = 0
        for place in range(begin + 1, end + 1):
            row_ends = place in rows
            count += row_ends if partition == "rows" else 1
            full = count >= size and (row_ends or partition != "balanced")
            if full or (partition == "runs" and row_ends):
                ends.append(place)
                count = 0
            if partition == "merge_path" and row_ends and (count := (count + 1) % size) == 0:
                ends.append(place)
        ends.append(end)
    return sorted(set(ends))


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_partition_cuts_where_its_definition_says(partition):
    random = np.random.default_rng(0)
    for _ in range(60):
        rows, size = counts_to_offsets(random.geometric(0.25, random.integers(1, 30))), int(random.integers(1, 12))
        parents = np.unique([0, *random.integers(0, rows[-1], random.integers(4)), rows[-1]])
        expected = cut_one_by_one(parents.tolist(), set(rows.tolist()), partition, size)
        assert divide(parents, rows, Cut("thread", partition, size)).tolist() == expected


INDEX = np.arange(3000)
NOISE = np.random.default_rng(0).integers(0, 2**32, len(INDEX))


@pytest.mark.parametrize(
    ("values", "stored_bytes"),
    [
        (7 + 3 * INDEX, 0),
        (90_000 - 3 * INDEX, 0),
        (counts_to_offsets(np.repeat([9, 5, 2, 0], 750)), 0),
        (counts_to_offsets(np.resize([4, 1, 1, 700, 2, 6, 3], 2999)), 7 * 2),
        (1000 * INDEX + NOISE % 100, 3000),
        (1000 * INDEX + NOISE % 10_000, 2 * 3000),
        (NOISE, 4 * 3000),
        (np.array([5]), 0),
    ],
    ids=["rising", "falling", "branches", "periodic", "bytes", "halves", "random", "single"],
)
def test_a_formula_gives_its_array_back_from_the_smallest_table(values, stored_bytes):
    formula, table = fit_formula(values, arithmetic=True, breakpoints=BREAKPOINTS)
    stored = np.zeros(0, np.uint8) if table is None else table.view(np.uint8)
    assert len(stored) == stored_bytes
    np.testing.assert_array_equal(formula.values(len(values), stored), values)
