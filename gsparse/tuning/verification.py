"""Two checks of a product: random values against a float64 reference, and integers whose sums are exact."""

import importlib
from dataclasses import dataclass
from types import ModuleType

import ml_dtypes
import numpy as np

from gsparse.matrices.csr import Csr
from gsparse.precision import Precision
from gsparse.xp import Array, namespace, owners_of

DENSE_REFERENCE_FROM = 0.04  # from this density on, a dense float64 product is the quicker reference on a GPU


@dataclass(frozen=True)
class Check:
    """A right-hand side, with what the product must be. `b` is in the storage type."""

    precision: Precision
    b: Array
    expected: Array  # float64, or float32 if it is exact
    bound: Array | None  # for each element; None if the result must be exact


def random_array(shape: tuple[int, ...], precision: Precision, xp: ModuleType, seed: int) -> Array:
    return precision.pack(_normal(shape, precision.accumulator, xp, seed))


def random_check(matrix: Csr, columns: int, seed: int, activation_sparsity: float = 0.0) -> Check:
    xp, precision = matrix.xp, matrix.precision
    b = random_array((matrix.shape[1], columns), precision, xp, seed)
    if activation_sparsity:
        b[xp.asarray(_zeros_of(b.shape, activation_sparsity, seed))] = 0
    return check_of(matrix, b)


def check_of(matrix: Csr, b: Array) -> Check:
    """Allows the output's rounding, and for a row of n nonzeros 4 sqrt(n) roundings of the accumulator."""
    xp, precision = matrix.xp, matrix.precision
    wide_a, wide_b = _in_float64(matrix), precision.unpack(b).astype(np.float64)
    expected = wide_a @ wide_b
    roundings = 4 * xp.sqrt(xp.diff(matrix.indptr).astype(np.float64))[:, None]
    bound = roundings * (np.finfo(precision.accumulator).eps / 2) * (abs(wide_a) @ abs(wide_b))
    bound += precision.roundoff * abs(expected) + float(ml_dtypes.finfo(precision.dtype).smallest_subnormal)
    return Check(precision, b, expected, bound)


class IntegerValues:
    """Values for which a single lost nonzero shows, even in a very long row and in bf16.

    B is an outer product, and A's values make each row's second half cancel its first. So every sum is exact, every
    result is small, and no rounding of the output can hide a term.
    """

    def __init__(self, matrix: Csr, seed: int) -> None:
        xp, self._precision = matrix.xp, matrix.precision
        self._row_factors = _ones_and_twos(matrix.shape[1], xp, seed)
        terms = 2 * _ones_and_twos(matrix.nnz + 1, xp, seed + 1)
        starts, ends = matrix.indptr[:-1], matrix.indptr[1:]
        mirror = (starts + ends - 1)[owners_of(matrix.indptr)]
        entry = xp.arange(matrix.nnz)
        mirror -= entry
        signed = xp.where(entry <= mirror, terms[:-1], -terms[mirror])
        self.values = self._precision.pack(signed / self._row_factors[matrix.indices])
        self._row_sums = xp.where((ends - starts) % 2 == 1, terms[(starts + ends) // 2], np.float32(0))

    def check(self, columns: int) -> Check:
        column_factors = (namespace(self.values).arange(columns) % 7 + 1).astype(np.float32)
        b = self._precision.pack(self._row_factors[:, None] * column_factors)
        return Check(self._precision, b, self._row_sums[:, None] * column_factors, None)


def _zeros_of(shape: tuple[int, int], share: float, seed: int) -> np.ndarray:
    """Marks that share of each column, at places of its own."""
    marked = np.arange(shape[0])[:, None] < round(share * shape[0])
    return np.random.default_rng(seed).permuted(np.broadcast_to(marked, shape), axis=0)


def _normal(shape: tuple[int, ...], dtype: np.dtype, xp: ModuleType, seed: int) -> Array:
    if 0 in shape:
        return xp.zeros(shape, dtype)
    return xp.random.default_rng(seed).standard_normal(shape, dtype=dtype.type)


def _ones_and_twos(count: int, xp: ModuleType, seed: int) -> Array:
    draws = _normal((count,), np.dtype(np.float32), xp, seed)
    return xp.copysign((abs(draws) > 0.7).astype(np.float32) + 1, draws)


def _in_float64(matrix: Csr) -> Array:
    xp, (rows, cols) = matrix.xp, matrix.shape
    if xp is np:
        return matrix.to_scipy().astype(np.float64)
    if matrix.nnz >= DENSE_REFERENCE_FROM * rows * cols:
        return matrix.precision.unpack(matrix.to_dense()).astype(np.float64)
    arrays = matrix.precision.unpack(matrix.values).astype(np.float64), matrix.indices, matrix.indptr.astype(np.int32)
    wide = importlib.import_module("cupyx.scipy.sparse").csr_matrix(arrays, shape=matrix.shape)
    wide.has_canonical_format = True  # CuPy takes seconds to compile its own check
    return wide
