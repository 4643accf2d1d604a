"""The check of a sparse product passes a right one, and names each kind of wrong one."""

import numpy as np
import pytest
import scipy.sparse

from gsparse.ops.spgemm import workload
from gsparse.ops.spgemm.workload import find_fault
from tests.ops.spgemm.operands import on, with_lengths


@pytest.fixture(params=[np.float32, np.float64])
def product(request, monkeypatch):
    monkeypatch.setattr(workload, "_SLAB", 1000)
    rng = np.random.default_rng(0)
    a, b = (with_lengths(rng.integers(1, 9, 300), width, rng, request.param) for width in (300, 500))
    for matrix in (a, b):
        matrix.data[:] = rng.uniform(0.5, 1, matrix.nnz)
    return (a @ b).sorted_indices(), a, b


def fault(device, *matrices):
    return find_fault(*(on(device, matrix) for matrix in matrices))


def test_a_right_product_passes(device, product):
    assert fault(device, *product) is None


@pytest.mark.parametrize(("rows", "inner", "width"), [(0, 3, 2), (3, 0, 2), (3, 2, 0), (3, 3, 3)])
def test_an_empty_product_passes(device, rows, inner, width):
    assert fault(device, *map(scipy.sparse.csr_array, [(rows, width), (rows, inner), (inner, width)])) is None


@pytest.mark.parametrize("wrong", [0, np.nan, 100])
def test_one_wrong_value_fails_in_any_row(device, product, wrong):
    for row in range(0, 300, 37):
        c = product[0].copy()
        c.data[c.indptr[row]] = wrong
        assert fault(device, c, *product[1:]) == f"row {row} of C x differs from that of A (B x)"


def test_an_error_too_small_for_its_row_fails_in_the_longest(device, product):
    c = product[0]
    row = np.diff(c.indptr).argmax()
    c.data[c.indptr[row]] *= 1 + 30 * np.finfo(c.dtype).eps
    assert fault(device, *product) == f"row {row} has a wrong value"


def test_an_extra_zero_fails_in_the_longest_row(device, product):
    c = product[0].tocoo()
    row = np.bincount(c.row).argmax()
    column = np.setdiff1d(np.arange(500), c.col[c.row == row])[0]
    entries = np.append(c.data, c.dtype.type(0)), (np.append(c.row, row), np.append(c.col, column))
    assert fault(device, scipy.sparse.csr_array(entries, c.shape), *product[1:]) == f"row {row} has the wrong columns"


def test_an_unsorted_row_fails(device, product):
    c = product[0]
    at = c.indptr[np.diff(c.indptr).argmax()]
    for array in (c.indices, c.data):
        array[[at, at + 1]] = array[[at + 1, at]]
    assert fault(device, *product) == "a row's columns do not rise"
