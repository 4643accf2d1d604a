"""The order that puts rows with shared columns side by side."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse

from gsparse.core.precision import FP32
from gsparse.core.xp import to_host
from gsparse.matrices import similarity
from gsparse.matrices.convert import to_csr
from gsparse.matrices.similarity import similar_order
from tests.matrix_cases import awkward, scattered


def shuffled_copies(kinds, copies):
    kind = np.random.default_rng(0).permutation(np.arange(kinds).repeat(copies))
    return kind, scipy.sparse.csr_array(scattered(kinds, 500, 0.05))[kind]


@pytest.mark.parametrize("copies", [2, 4, 8])
def test_equal_rows_end_up_in_one_aligned_group(copies):
    kind, matrix = shuffled_copies(40, copies)
    groups = kind[similar_order(to_csr(matrix, FP32))].reshape(-1, copies)
    assert (groups == groups[:, :1]).all()


@pytest.mark.parametrize("seed", range(12))
def test_every_device_finds_the_same_permutation(seed, device):
    matrix = to_csr(awkward(seed), FP32)
    order = similar_order(matrix)
    np.testing.assert_array_equal(np.sort(order), np.arange(matrix.shape[0]))
    with device.active():
        copy = matrix.moved_to(device.xp).with_values(device.xp.zeros(matrix.nnz, np.float32))
        np.testing.assert_array_equal(to_host(similar_order(copy)), order)


def test_a_large_order_is_stored_and_a_damaged_one_is_found_again(monkeypatch, tmp_path):
    monkeypatch.setenv("GSPARSE_CACHE", str(tmp_path))
    monkeypatch.setattr(similarity, "CACHED_FROM", 1)
    matrix = shuffled_copies(40, 4)[1]
    order = similar_order(to_csr(matrix, FP32))
    with mock.patch.object(similarity, "_order", side_effect=AssertionError):
        np.testing.assert_array_equal(similar_order(to_csr(matrix, FP32)), order)
    (entry,) = (tmp_path / "orders").iterdir()
    whole = entry.read_bytes()
    another_permutation = whole[:-16] + whole[-8:] + whole[-16:-8]
    for damage in (whole[:-3], bytes(len(whole)), another_permutation):
        entry.write_bytes(damage)
        np.testing.assert_array_equal(similar_order(to_csr(matrix, FP32)), order)
    monkeypatch.setenv("GSPARSE_CACHE", str(entry))  # This is not a folder, so nothing can be written.
    np.testing.assert_array_equal(similar_order(to_csr(matrix, FP32)), order)


def test_many_empty_rows_make_an_order_worth_storing(monkeypatch, tmp_path):
    monkeypatch.setenv("GSPARSE_CACHE", str(tmp_path))
    similar_order(to_csr(np.eye(similarity.CACHED_FROM, 2), FP32))
    assert any((tmp_path / "orders").iterdir())
