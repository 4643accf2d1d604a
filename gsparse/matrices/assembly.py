"""Builds sorted SciPy CSR without duplicates from index arrays that nobody has checked.

SciPy's own conversions trust their indices, and write out of bounds when those are wrong.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gsparse.core.errors import InputError
from gsparse.core.precision import FP32, FP64, Precision
from gsparse.core.xp import to_host
from gsparse.matrices.limits import check_size

Shape = tuple[int, ...]


def check_real(dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise InputError("complex matrices are not supported; multiply the real and imaginary parts separately")
    if dtype.kind != "f" and not np.can_cast(dtype, np.float64):
        raise InputError(f"a matrix holds real numbers, but this holds {dtype}")


def precision_holding(dtype: np.dtype) -> Precision:
    """fp32 for floats of up to 32 bits, and fp64 for all other real numbers."""
    check_real(dtype)
    return FP32 if dtype.kind not in "biu" and dtype.itemsize <= 4 else FP64


def from_entries(shape: Shape, rows: np.ndarray, cols: np.ndarray, values: np.ndarray) -> csr_array:
    """A new matrix from coordinates in any order. Explicit zeros stay, and duplicates are summed in float64."""
    check_size(shape, values.size)
    if not rows.shape == cols.shape == values.shape == (values.size,):
        raise InputError(f"{rows.size} row indices, {cols.size} column indices and {values.size} values do not pair up")
    coordinates = _checked_indices(rows, shape[0], "row"), _checked_indices(cols, shape[1], "column")
    precision = precision_holding(values.dtype)
    if values.dtype != precision.dtype:
        values = precision.pack_checked(values, "the matrix")
    matrix = csr_array((values, coordinates), shape=shape)
    if matrix.nnz < len(values):
        if values.dtype != np.float64:
            return csr_array((values.astype(np.float64), coordinates), shape=shape)
        _check_sums(matrix, coordinates, values)
    return matrix


def from_compressed(
    shape: Shape, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, *, by_column: bool = False
) -> csr_array:
    """A new matrix from CSR arrays, or CSC arrays if `by_column`. Three-dimensional `values` are blocks."""
    check_size(shape, values.size)
    block = values.shape[1:] if values.ndim == 3 else (1, 1)
    if 0 in block or shape[0] % block[0] or shape[1] % block[1]:
        raise InputError(f"blocks of {block[0]} x {block[1]} do not tile a {shape[0]} x {shape[1]} matrix")
    if indices.ndim != 1 or values.ndim not in (1, 3) or len(indices) != len(values):
        raise InputError(f"indices of shape {indices.shape} and values of shape {values.shape} do not pair up")
    runs = shape[by_column] // block[by_column]
    owners = np.repeat(np.arange(runs, dtype=np.int32), _checked_lengths(indptr, runs, len(indices)))
    indices, values = indices[: len(owners)], values[: len(owners)]
    rows, cols = (indices, owners) if by_column else (owners, indices)
    if values.ndim == 3:
        rows = _checked_indices(rows, shape[0] // block[0], "block row")[:, None, None] * block[0]
        cols = _checked_indices(cols, shape[1] // block[1], "block column")[:, None, None] * block[1]
        rows, cols = np.broadcast_arrays(rows + np.arange(block[0])[:, None], cols + np.arange(block[1]))
    return from_entries(shape, rows.ravel(), cols.ravel(), values.ravel())


def from_sparse(matrix: Any) -> csr_array:
    """A new matrix from a SciPy or CuPy sparse matrix in any format."""
    check_size(matrix.shape)
    if matrix.format in ("csr", "csc", "bsr"):
        arrays = map(to_host, (matrix.indptr, matrix.indices, matrix.data))
        return from_compressed(matrix.shape, *arrays, by_column=matrix.format == "csc")
    entries = matrix if matrix.format == "coo" else matrix.tocsc().tocoo()
    return from_entries(matrix.shape, *map(to_host, (entries.row, entries.col, entries.data)))


def mirrored(shape: Shape, rows: np.ndarray, cols: np.ndarray, values: np.ndarray, *, sign: int) -> csr_array:
    """A new matrix from one half of a symmetric one, or of a skew-symmetric one if `sign` is -1."""
    if shape[0] != shape[1]:
        raise InputError(f"the matrix is declared symmetric but is not square: {shape[0]} x {shape[1]}")
    below, above = rows > cols, rows < cols
    if below.any() and above.any():
        lower = rows[below].astype(np.int64) * shape[1] + cols[below]
        upper = cols[above].astype(np.int64) * shape[1] + rows[above]
        if len(twice := np.intersect1d(lower, upper)):
            row, col = (index + 1 for index in divmod(int(twice[0]), shape[1]))
            raise InputError(
                f"the matrix is declared symmetric but lists both ({row}, {col}) and ({col}, {row}); "
                "keep one triangle, or declare it general"
            )
    off_diagonal = below | above
    return from_entries(
        shape,
        np.concatenate([rows, cols[off_diagonal]]),
        np.concatenate([cols, rows[off_diagonal]]),
        np.concatenate([values, sign * values[off_diagonal]]),
    )


def _checked_indices(indices: np.ndarray, count: int, what: str) -> np.ndarray:
    if indices.size:
        if indices.dtype.kind not in "iu":
            raise InputError(f"{what} indices must be integers, not {indices.dtype}")
        for index in (int(indices.min()), int(indices.max())):
            if not 0 <= index < count:
                raise InputError(f"{what} index {index} is out of range: there are {count} {what}s, counted from 0")
    return indices.astype(np.int32, copy=False)


def _checked_lengths(indptr: np.ndarray, runs: int, stored: int) -> np.ndarray:
    if indptr.dtype.kind not in "iu" or indptr.shape != (runs + 1,):
        raise InputError(f"expected {runs + 1} integer offsets, found {indptr.size} of type {indptr.dtype}")
    if indptr[0] != 0 or indptr[-1] > stored or (indptr[1:] < indptr[:-1]).any():
        raise InputError(f"the offsets must start at 0, never fall, and stay within the {stored} stored entries")
    return np.diff(indptr.astype(np.int32, copy=False))


def _check_sums(matrix: csr_array, coordinates: tuple[np.ndarray, np.ndarray], values: np.ndarray) -> None:
    if not np.isfinite(matrix.data).all():
        was_not_finite = csr_array((~np.isfinite(values), coordinates), shape=matrix.shape).data
        if not (np.isfinite(matrix.data) | was_not_finite).all():
            raise InputError("the sum of duplicate entries overflows fp64")
