"""Recognises and builds the structured formats that the vendor's libraries take, on NumPy or CuPy arrays."""

from typing import NamedTuple

from gsparse.core.xp import Array, expand_offsets
from gsparse.matrices.csr import Csr

BLOCK_SIZES = (4, 8, 16, 32, 64)
LARGEST_PADDED_BYTES = 8 << 30  # A format that stores zeros is not tried past this size.


class BlockedEll(NamedTuple):
    """Square blocks pushed to the left, with every block row padded to the longest."""

    block_columns: Array  # This is an int32 array of block rows x slots, in which -1 marks padding.
    values: Array  # This is a row-major array of rows x (slots * block size).


def is_two_four(matrix: Csr) -> bool:
    """Return whether no aligned group of four elements in a row holds more than two nonzeros."""
    rows, columns = matrix.shape
    if columns % 4 or 2 * matrix.nnz > rows * columns:
        return False
    groups = expand_offsets(matrix.indptr) * (columns // 4) + matrix.indices // 4  # These ascend.
    return not (groups[2:] == groups[:-2]).any()


def to_blocked_ell(matrix: Csr, size: int) -> BlockedEll | None:
    """Return the matrix in Blocked-ELL, or None unless it exactly fills aligned blocks and the padding fits."""
    xp, (rows, columns) = matrix.xp, matrix.shape
    if matrix.nnz == 0 or rows % size or columns % size or (matrix.row_lengths % size).any():
        return None
    slots = int(matrix.row_lengths.max()) // size
    if rows * slots * size * matrix.precision.itemsize > LARGEST_PADDED_BYTES:
        return None

    # A run is `size` consecutive nonzeros. Indices ascend, so its two ends tell whether it is one row of a block.
    first, last = matrix.indices[::size], matrix.indices[size - 1 :: size]
    if ((first % size != 0) | (last - first != size - 1)).any():
        return None
    run_offsets = matrix.indptr // size
    run_rows = expand_offsets(run_offsets)
    run_slots = xp.arange(len(run_rows)) - run_offsets[run_rows]

    block_columns = xp.full((rows, slots), -1, xp.int32)
    block_columns[run_rows, run_slots] = first // size
    by_block_row = block_columns.reshape(-1, size, slots)
    if (by_block_row != by_block_row[:, :1]).any():
        return None

    values = xp.zeros((rows, slots, size), matrix.precision.storage)
    values[run_rows, run_slots] = matrix.values.reshape(-1, size)
    return BlockedEll(by_block_row[:, 0].copy(), values.reshape(rows, -1))
