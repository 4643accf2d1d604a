"""What is detected in a pattern, and the formats that `auto` then considers."""

import numpy as np
import pytest

from gsparse.core.precision import FP16, FP32
from gsparse.matrices.pruning import pruned_weights
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.tiles import TILES
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.structure import block_fill, crowded_group, fullest_tile
from gsparse.runtime.emulator import LIKE_H100
from tests.matrix_cases import with_mask
from tests.ops.spmm.tiles.cases import stored
from tests.planning import shortlist


def matrix_of(mask, device):
    return stored(with_mask(np.asarray(mask, bool)), device.xp)


def strategies_for(pattern, sparsity, shape=(512, 512), precision=FP16):
    matrix = pruned_weights(*shape, pattern, sparsity, precision)
    return [plan.name for plan in shortlist(matrix, Problem(8, "column"), LIKE_H100)]


def test_a_group_of_four_does_not_run_on_into_the_next_row(device):
    assert (
        crowded_group(matrix_of([[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [1, 0, 0, 1]], device)) is None
    )


def test_four_neighbours_across_two_groups_are_2_4(device):
    assert crowded_group(matrix_of([[0, 0, 1, 1, 1, 1, 0, 0]], device)) is None


def test_the_first_crowded_group_is_named_in_random_patterns(device):
    for seed in range(40):
        mask = np.random.default_rng(seed).random((6, 8)) < 0.3
        mask[seed % 6] = False
        crowded = [(row, 4 * group) for row, group in np.argwhere(mask.reshape(6, 2, 4).sum(axis=2) > 2)]
        assert crowded_group(matrix_of(mask, device)) == (crowded[0] if crowded else None)


def test_a_pattern_without_entries_has_no_structure(device):
    empty = matrix_of(np.zeros((5, 9)), device)
    assert (crowded_group(empty), block_fill(empty), fullest_tile(empty)) == (None, 0, 0)


def test_block_fill_counts_only_blocks_that_hold_something(device):
    mask = np.zeros((70, 70))
    mask[4:8, 8:12] = mask[69, 69] = 1
    assert block_fill(matrix_of(mask, device)) == 17 / 32


def test_the_fullest_tile_is_found_in_a_ragged_matrix(device):
    mask = np.zeros((120, 100), bool)
    mask[:64, 64:] = mask[119, :] = True  # four full strips, which two tiles share
    assert fullest_tile(matrix_of(mask, device)) == (2 * 16 + 1) * 36


@pytest.mark.parametrize(
    ("pattern", "sparsity", "suitable"),
    [
        ("2:4", 0.5, {"tile_2_4"}),
        ("1:4", 0.75, {"tile_bitmap", "tile_delta"}),
        ("4:8", 0.5, {"tile_bitmap"}),
        ("block_4x4", 0.7, {"tile_block"}),
        ("block_8x8", 0.9, {"tile_block"}),
        ("random", 0.5, {"tile_bitmap"}),
        ("random", 0.9, {"tile_delta"}),
    ],
)
def test_the_first_format_that_the_family_offers_suits_the_pruning(pattern, sparsity, suitable):
    matrix = pruned_weights(512, 512, pattern, sparsity, FP16)
    assert TILES.shortlist(matrix, Problem(8, "column"), LIKE_H100, "auto")[0].name in suitable
    assert suitable & set(strategies_for(pattern, sparsity))


def test_unstructured_weights_are_offered_no_structured_format():
    assert set(strategies_for("magnitude", 0.6)).isdisjoint({"tile_2_4", "tile_block"})


def test_auto_leaves_very_sparse_small_or_fp32_matrices_to_cuda_cores():
    others = strategies_for("random", 0.999) + strategies_for("random", 0.5, shape=(8, 512))
    assert set(others + strategies_for("random", 0.5, precision=FP32)).isdisjoint(FORMATS)
