"""Checks a sparse C = A B where it lies, without forming a second product."""

import importlib

import numpy as np
import scipy.sparse

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, namespace, to_host
from gsparse.runtime.arrays import Compressed

_SLAB = 2**24  # Checking so many entries at a time bounds the temporary arrays.
_SAMPLED_ROWS = 64


def find_fault(c: Compressed, a: Compressed, b: Compressed) -> str | None:
    """Return what is wrong with C, or None. All three are in NumPy or in CuPy arrays, and A and B are finite."""
    if c.shape != (a.shape[0], b.shape[1]):
        return f"its shape is {c.shape}"
    rng = np.random.default_rng(0)
    return _fault_of_form(c) or _fault_of_vector_product(c, a, b, rng) or _fault_of_sampled_rows(c, a, b, rng)


def _fault_of_form(c: Compressed) -> str | None:
    entries = len(c.columns)
    if len(c.offsets) != c.shape[0] + 1 or len(c.values) != entries:
        return "its arrays do not pair up"
    if c.offsets[0] != 0 or c.offsets[-1] != entries or (c.offsets[1:] < c.offsets[:-1]).any():
        return "its offsets do not rise from 0 to its entries"
    for start in range(0, entries, _SLAB):
        stop = min(start + _SLAB + 1, entries)
        rows, columns = _rows_of(c, start, stop), c.columns[start:stop]
        if columns.min() < 0 or columns.max() >= c.shape[1]:
            return "a column is out of range"
        if ((columns[1:] <= columns[:-1]) & (rows[1:] == rows[:-1])).any():
            return "a row's columns do not rise"
    return None


def _fault_of_vector_product(c: Compressed, a: Compressed, b: Compressed, rng: np.random.Generator) -> str | None:
    """Check that C x = A (B x). This sees every row, but not an error that is small beside its whole row."""
    xp = namespace(c.values)
    x = xp.asarray(rng.uniform(1, 2, b.shape[1]) * rng.choice([-1, 1], b.shape[1]))
    scale = _times(a, _times(b, abs(x), absolute=True), absolute=True)
    terms = xp.diff(a.offsets)
    # The second part is the rounding of this check itself.
    relative = _relative_bound(terms, c) + np.finfo(np.float64).eps * (terms + xp.diff(c.offsets))
    wrong = ~(abs(_times(c, x) - _times(a, _times(b, x))) <= relative * scale)
    return f"row {int(wrong.argmax())} of C x differs from that of A (B x)" if wrong.any() else None


def _fault_of_sampled_rows(c: Compressed, a: Compressed, b: Compressed, rng: np.random.Generator) -> str | None:
    """Check the pattern and each value of some random rows, and of the longest rows of A and of C."""
    if not c.shape[0]:
        return None
    longest = [int(namespace(c.values).diff(each.offsets).argmax()) for each in (a, c)]
    rows = np.union1d(rng.choice(c.shape[0], min(_SAMPLED_ROWS, c.shape[0]), replace=False), longest)
    found, left = _sample(c, rows), _sample(a, rows)
    needed, renumbered = np.unique(left.indices, return_inverse=True)
    left = scipy.sparse.csr_array((left.data, renumbered, left.indptr), (len(rows), len(needed)))
    right = _sample(b, needed)

    pattern = _ones_at(left) @ _ones_at(right)  # With the real values, SciPy would drop the sums that cancel.
    if len(wrong := (_ones_at(pattern) - _ones_at(found)).nonzero()[0]):
        return f"row {rows[wrong[0]]} has the wrong columns"
    bound = scipy.sparse.diags_array(_relative_bound(np.diff(left.indptr), c)) @ (abs(left) @ abs(right))
    if len(wrong := (abs(found - left @ right) > 2 * bound).nonzero()[0]):  # In fp64, SciPy rounds as much.
        return f"row {rows[wrong[0]]} has a wrong value"
    return None


def _relative_bound(terms: Array, c: Compressed) -> Array:
    """Bound the rounding of a sum of so many products, relative to the sum of their magnitudes."""
    return (1 + 4 * namespace(terms).sqrt(terms.astype(np.float64))) * (float(np.finfo(c.values.dtype).eps) / 2)


def _rows_of(matrix: Compressed, start: int, stop: int) -> Array:
    xp = namespace(matrix.offsets)
    return xp.searchsorted(matrix.offsets[1:], xp.arange(start, stop, dtype=matrix.offsets.dtype), side="right")


def _times(matrix: Compressed, x: Array, absolute: bool = False) -> Array:
    xp = namespace(x)
    sparse = scipy.sparse if xp is np else importlib.import_module("cupyx.scipy.sparse")
    y = xp.zeros(matrix.shape[0])
    for start in range(0, len(matrix.columns), _SLAB):
        stop = min(start + _SLAB, len(matrix.columns))
        values = abs(matrix.values[start:stop]) if absolute else matrix.values[start:stop]
        columns, offsets = matrix.columns[start:stop], matrix.offsets.clip(start, stop) - start
        arrays = values.astype(np.float64), columns.astype(np.int32), offsets.astype(np.int32)
        slab = sparse.csr_matrix(arrays, shape=matrix.shape)
        slab.has_canonical_format = True
        y += slab @ x
    return y


def _sample(matrix: Compressed, rows: np.ndarray) -> scipy.sparse.csr_array:
    """Return these rows, on the host and in float64."""
    xp = namespace(matrix.values)
    begins, ends = (to_host(matrix.offsets[xp.asarray(rows + step)]) for step in (0, 1))
    offsets = counts_to_offsets(ends - begins)
    entries = xp.asarray(np.arange(offsets[-1]) + (begins - offsets[:-1])[expand_offsets(offsets)])
    values, columns = to_host(matrix.values[entries]).astype(np.float64), to_host(matrix.columns[entries])
    return scipy.sparse.csr_array((values, columns, offsets), (len(rows), matrix.shape[1]))


def _ones_at(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
