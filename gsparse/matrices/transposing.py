"""The transpose of a matrix, on the device that holds it."""

import numpy as np

from gsparse.core.xp import Array, owners_of
from gsparse.matrices.csr import Csr


def transposed(matrix: Csr) -> tuple[Csr, Array]:
    """The transpose, and for each of its entries the index of that entry in `matrix`."""
    xp, (rows, cols) = matrix.xp, matrix.shape
    order = xp.argsort(matrix.indices, kind="stable")
    indptr = xp.searchsorted(matrix.indices[order], xp.arange(cols + 1, dtype=np.int32)).astype(np.int64)
    indices = owners_of(matrix.indptr)[order].astype(np.int32)
    return Csr((cols, rows), indptr, indices, matrix.values[order], matrix.precision), order
