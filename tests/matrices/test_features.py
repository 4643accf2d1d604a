"""The features are right for patterns whose features are known."""

import json

import numpy as np
import pytest
import scipy.sparse

from gsparse.core.precision import FP16, FP32
from gsparse.matrices.convert import to_csr
from gsparse.matrices.features import WINDOWS, length_features, locality_features, longest_first
from tests.matrix_cases import awkward, scattered, with_row_lengths
from tests.planning import summary_of


def test_the_histogram_is_exact_for_short_rows_and_loses_no_nonzero():
    features = length_features(np.array([0, 3, 3, 16, 17, 20, 21, 1000, 1024, 1025]))
    assert features["longest"] == [0, 3, 16, 20, 21, 1024, 1025]
    assert features["rows"] == [1, 2, 1, 2, 1, 2, 1]
    assert features["nonzeros"] == [0, 6, 16, 37, 21, 2024, 1025]


def test_disorder_tells_sorted_rows_from_shuffled_ones():
    lengths = np.random.default_rng(0).integers(0, 100, 50_000)
    assert min(length_features(lengths)["disorder"]) > 0.95
    assert max(length_features(np.sort(lengths))["disorder"]) < 0.01
    assert length_features(np.full(100, 7))["disorder"] == [0, 0, 0]
    assert length_features(lengths.repeat(4))["disorder"] == pytest.approx([0.25, 1, 1], abs=0.05)


def test_the_locality_of_a_diagonal():
    features = locality_features(to_csr(scipy.sparse.eye_array(2**15), FP32))
    assert features["along"][WINDOWS.index(2048)] == pytest.approx([1, 1 / 8, 1 / 32], rel=0.02)
    assert features["across"] == pytest.approx([1, 1 / 8, 1 / 32], rel=0.02)


def test_the_locality_of_equal_rows():
    features = locality_features(to_csr(np.tile(np.arange(2048) % 32 == 0, (256, 1)), FP32))
    assert features["along"][:3] == [pytest.approx([share] * 3, rel=0.01) for share in (1, 64 / 256, 64 / 2048)]
    assert features["across"] == pytest.approx([1 / 32] * 3, rel=0.01)


def test_locality_in_an_order_is_that_of_the_reordered_matrix():
    pattern = awkward(4)
    order = longest_first(np.diff(pattern.indptr))
    assert (np.diff(np.diff(pattern[order].indptr)) <= 0).all()
    assert locality_features(to_csr(pattern, FP32), order) == locality_features(to_csr(pattern[order], FP32))


@pytest.mark.parametrize(
    "pattern",
    [*map(awkward, range(4)), scattered(0, 5, 1), scattered(5, 0, 1), with_row_lengths([0, 0], 3), np.ones((1, 1))],
)
def test_a_summary_is_plain_data_that_depends_on_the_pattern_alone(pattern, device):
    summary = summary_of(to_csr(pattern, FP32))
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    with device.active():
        assert summary_of(to_csr(-2 * pattern, FP16).moved_to(device.xp)) == summary
