"""Operands in other formats become sorted CSR where they lie."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gsparse.core.xp import to_host
from gsparse.ops.spgemm.multiplier import SparseArrays, sorted_csr

FLOAT = np.dtype(np.float32)


def converted(device, format, outer, inner, values, shape):
    return sorted_csr(SparseArrays(format, *map(device.xp.asarray, (outer, inner, values))), shape, FLOAT)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("entries", [1, 8, 500])
def test_entries_in_any_order_are_sorted_and_summed(device, format, entries):
    rng, shape = np.random.default_rng(entries), (17, 23)
    outer, inner = np.sort(rng.integers(shape[format == "csc"], size=entries)), rng.integers(17, size=entries)
    values = rng.integers(-3, 4, entries).astype(FLOAT)
    expected = scipy.sparse.csr_array((values, (inner, outer) if format == "csc" else (outer, inner)), shape)
    if format != "coo":
        outer = np.searchsorted(outer, np.arange(shape[format == "csc"] + 1))
    found = converted(device, format, outer, inner, values, shape)
    for array, right in zip(found[1:], (expected.indptr, expected.indices, expected.data), strict=True):
        assert_array_equal(to_host(array), right)


@pytest.mark.parametrize(
    ("format", "outer", "inner", "values"),
    [
        ("csr", [0, 2, 1], [0], [1.0]),
        ("csr", [0, 1, 2], [0], [1.0]),
        ("csc", [0, 1], [0], [1.0]),
        ("csc", [0, 1, 1], [2], [1.0]),
        ("coo", [-1], [0], [1.0]),
        ("coo", [0, 0], [0, 0], [3e38, 3e38]),
    ],
)
def test_faulty_matrices_are_left_to_the_host(device, format, outer, inner, values):
    assert converted(device, format, outer, inner, np.float32(values), (2, 2)) is None
