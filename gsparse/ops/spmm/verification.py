"""Two checks of a product: random values against a float64 reference, and integers whose sums are exact."""

import importlib
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import ml_dtypes
import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.xp import Array, copy_into, expand_offsets, move_to, namespace
from gsparse.matrices.csr import Csr
from gsparse.runtime.checks import random_array

DENSE_REFERENCE_FROM = 0.04  # from this density on, a dense float64 product is the quicker reference on a GPU
# The temporary arrays take this much for each entry of a slab, and a dense reference for each of its elements.
ENTRY_BYTES, ELEMENT_BYTES = 56, 24


@dataclass(frozen=True)
class Check:
    """A right-hand side, with what the product must be. `b` is in the storage type."""

    precision: Precision
    b: Array
    expected: Array  # float64, or float32 if it is exact
    bound: Array | None  # for each element; None if the result must be exact


def random_values(matrix: Csr, seed: int) -> Array:
    """One for each entry, in the library that holds the matrix."""
    precision, workspace, draws = matrix.precision, matrix.workspace, _Draws(seed)
    values = matrix.xp.empty(matrix.nnz, precision.storage)
    for some in workspace.ranges(matrix.nnz, ENTRY_BYTES):
        drawn = draws.normal((some.stop - some.start,), precision.accumulator, workspace.xp)
        copy_into(values[some], precision.pack(drawn))
    return values


def random_check(matrix: Csr, columns: int, seed: int, activation_sparsity: float = 0.0) -> Check:
    xp, precision = matrix.workspace.xp, matrix.precision
    b = random_array((matrix.shape[1], columns), precision, xp, seed)
    if activation_sparsity:
        b[xp.asarray(_zeros_of(b.shape, activation_sparsity, seed))] = 0
    return check_of(matrix, b)


def check_of(matrix: Csr, b: Array) -> Check:
    """Allows the output's rounding, and for a row of n nonzeros 4 sqrt(n) roundings of the accumulator."""
    precision, (rows, cols) = matrix.precision, matrix.shape
    expected, bound = (namespace(b).empty((rows, b.shape[1]), np.float64) for _ in range(2))
    dense = namespace(b) is not np and matrix.nnz >= DENSE_REFERENCE_FROM * rows * cols
    elements = rows * (2 * b.shape[1] + dense * cols)

    @cache
    def wide_b_in(xp: ModuleType) -> tuple[Array, Array]:
        """B and its magnitudes, in the order that the library's sparse product takes without a copy."""
        wide = precision.unpack(move_to(b, xp)).astype(np.float64, order="C" if xp is np else "F")
        return wide, abs(wide)

    for some, _, slab in matrix.slabs(ENTRY_BYTES + ELEMENT_BYTES * elements / max(matrix.nnz + rows, 1)):
        xp, wide_a, (wide_b, magnitudes) = slab.xp, _in_float64(slab, dense), wide_b_in(slab.xp)
        sums = wide_a @ wide_b
        roundings = 4 * xp.sqrt(xp.diff(slab.indptr).astype(np.float64))[:, None]
        errors = roundings * (np.finfo(precision.accumulator).eps / 2) * (abs(wide_a) @ magnitudes)
        errors += precision.roundoff * abs(sums) + float(ml_dtypes.finfo(precision.dtype).smallest_subnormal)
        copy_into(expected[some], sums)
        copy_into(bound[some], errors)
        del wide_a, sums, errors
    return Check(precision, b, expected, bound)


class IntegerValues:
    """Values for which a single lost nonzero shows, even in a very long row and in bf16.

    B is an outer product, and A's values make each row's second half cancel its first. So every sum is exact, every
    result is small, and no rounding of the output can hide a term.
    """

    def __init__(self, matrix: Csr, seed: int) -> None:
        xp, self._precision, draws = matrix.workspace.xp, matrix.precision, _Draws(seed)
        self._row_factors = draws.ones_and_twos(matrix.shape[1], xp)
        self.values = matrix.xp.empty(matrix.nnz, self._precision.storage)
        self._row_sums = xp.empty(matrix.shape[0], np.float32)
        for rows, entries, slab in matrix.slabs(ENTRY_BYTES):
            values, row_sums = self._cancelling(slab, 2 * draws.ones_and_twos(slab.nnz + 1, slab.xp))
            copy_into(self.values[entries], values)
            copy_into(self._row_sums[rows], row_sums)

    def _cancelling(self, slab: Csr, terms: Array) -> tuple[Array, Array]:
        """The values that give each row's first half these terms, and the sum that is left of each row."""
        xp, starts, ends = slab.xp, slab.indptr[:-1], slab.indptr[1:]
        mirror = (starts + ends - 1)[expand_offsets(slab.indptr)]
        entry = xp.arange(slab.nnz)
        mirror -= entry
        signed = xp.where(entry <= mirror, terms[:-1], -terms[mirror])
        values = self._precision.pack(signed / move_to(self._row_factors, xp)[slab.indices])
        return values, xp.where((ends - starts) % 2 == 1, terms[(starts + ends) // 2], np.float32(0))

    def check(self, columns: int) -> Check:
        column_factors = (namespace(self._row_sums).arange(columns) % 7 + 1).astype(np.float32)
        b = self._precision.pack(self._row_factors[:, None] * column_factors)
        return Check(self._precision, b, self._row_sums[:, None] * column_factors, None)


def _zeros_of(shape: tuple[int, int], share: float, seed: int) -> np.ndarray:
    """Marks that share of each column, at places of its own."""
    marked = np.arange(shape[0])[:, None] < round(share * shape[0])
    return np.random.default_rng(seed).permuted(np.broadcast_to(marked, shape), axis=0)


class _Draws:
    """Seeded random numbers. Each array library has one generator, since CuPy's are slow to make."""

    def __init__(self, seed: int) -> None:
        self._generator = cache(lambda xp: xp.random.default_rng(seed))

    def normal(self, shape: tuple[int, ...], dtype: np.dtype, xp: ModuleType) -> Array:
        if 0 in shape:
            return xp.zeros(shape, dtype)
        return self._generator(xp).standard_normal(shape, dtype=dtype.type)

    def ones_and_twos(self, count: int, xp: ModuleType) -> Array:
        draws = self.normal((count,), np.dtype(np.float32), xp)
        return xp.copysign((abs(draws) > 0.7).astype(np.float32) + 1, draws)


def _in_float64(matrix: Csr, dense: bool) -> Array:
    if matrix.xp is np:
        return matrix.to_scipy().astype(np.float64)
    if dense:
        return matrix.precision.unpack(matrix.to_dense()).astype(np.float64)
    arrays = matrix.precision.unpack(matrix.values).astype(np.float64), matrix.indices, matrix.indptr.astype(np.int32)
    wide = importlib.import_module("cupyx.scipy.sparse").csr_matrix(arrays, shape=matrix.shape)
    wide.has_canonical_format = True  # CuPy takes seconds to compile its own check
    return wide
