"""A written out column by column, so that a kernel can skip any column and cuBLAS can read all of them."""

from dataclasses import dataclass

import numpy as np

from gsparse.kernels.family import Encoding
from gsparse.kernels.tensor_cores import with_stored_zeros, without_stored_zeros
from gsparse.matrices.csr import Csr
from gsparse.xp import namespace, owners_of

LINE = 64  # weights in 128 bytes, a line of the caches


def pitch_of(rows: int) -> int:
    """The weights from the start of one column to that of the next."""
    return -(-rows // LINE) * LINE


@dataclass(frozen=True, eq=False)
class ColumnsEncoding(Encoding):
    def decode(self) -> Csr:
        (rows, cols), xp = self.shape, namespace(self.data)
        bits = xp.ascontiguousarray(self.data.view(np.uint16).reshape(cols, pitch_of(rows))[:, :rows].T)
        return Csr.from_dense(without_stored_zeros(bits).view(self.precision.storage), bits != 0, self.precision)


def encode(matrix: Csr) -> ColumnsEncoding:
    (rows, cols), xp = matrix.shape, matrix.xp
    bits = with_stored_zeros(matrix.values.view(np.uint16))
    columns = xp.zeros((cols, pitch_of(rows)), np.uint16)
    if matrix.nnz == rows * cols:
        columns[:, :rows] = bits.reshape(rows, cols).T
    elif matrix.nnz:
        columns[matrix.indices, owners_of(matrix.indptr)] = bits
    return ColumnsEncoding(matrix.shape, matrix.precision, columns.ravel().view(np.uint8))
