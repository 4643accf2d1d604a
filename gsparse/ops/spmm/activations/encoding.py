"""Stores A dense and column-major, so that a kernel can skip any column and cuBLAS can read all of them."""

from dataclasses import dataclass

import numpy as np

from gsparse.core.xp import expand_offsets, namespace
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.family import Encoding
from gsparse.ops.spmm.tensor_cores import with_stored_zeros, without_stored_zeros

LINE = 64  # So many weights fill a cache line of 128 bytes.
ENTRY_BYTES = 48  # The temporary arrays take this much for each entry of a slab.


def pitch_of(rows: int) -> int:
    """Return the number of weights from the start of one column to that of the next."""
    return -(-rows // LINE) * LINE


@dataclass(frozen=True, eq=False)
class ColumnsEncoding(Encoding):
    def decode(self) -> Csr:
        (rows, cols), xp = self.shape, namespace(self.data)
        bits = xp.ascontiguousarray(self.data.view(np.uint16).reshape(cols, pitch_of(rows))[:, :rows].T)
        return Csr.from_dense(without_stored_zeros(bits).view(self.precision.storage), bits != 0, self.precision)


def encode(matrix: Csr) -> ColumnsEncoding:
    (rows, cols), xp = matrix.shape, matrix.workspace.xp
    columns = xp.zeros((cols, pitch_of(rows)), np.uint16)
    for some, _, slab in matrix.slabs(ENTRY_BYTES):
        slab = slab.moved_to(xp)
        bits = with_stored_zeros(slab.values.view(np.uint16))
        if slab.nnz == slab.shape[0] * cols:
            columns[:, some] = bits.reshape(slab.shape).T
        elif slab.nnz:
            columns[slab.indices, expand_offsets(slab.indptr) + some.start] = bits
    return ColumnsEncoding(matrix.shape, matrix.precision, columns.ravel().view(np.uint8))
