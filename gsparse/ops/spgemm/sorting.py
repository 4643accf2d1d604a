"""Turns CSC, COO and unsorted CSR into sorted CSR where they lie, so that an operand need not leave its GPU."""

from typing import Literal, NamedTuple

import numpy as np

from gsparse.core.xp import Array, cast, expand_offsets, namespace
from gsparse.matrices.limits import MAX_SIZE
from gsparse.ops.spgemm.phases import INT32
from gsparse.runtime.arrays import Compressed


class Stored(NamedTuple):
    """The unchecked arrays of a sparse matrix, as NumPy or CuPy sees them."""

    format: Literal["csr", "csc", "coo"]
    outer: Array  # These are the offsets, or for COO each entry's row.
    inner: Array
    values: Array


def sorted_csr(stored: Stored, shape: tuple[int, int], dtype: np.dtype) -> Compressed | None:
    """Return the matrix as sorted CSR, with duplicates summed.

    Return None if it is empty, unusual or faulty. The conversion on the host takes those, and names any fault.
    """
    if not (coordinates := _coordinates(stored, shape)):
        return None
    (rows, columns), xp = coordinates, namespace(stored.values)
    if ((rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= shape[1])).any():
        return None
    keys = rows * shape[1] + columns
    order = keys.argsort()
    keys, values = keys[order], cast(stored.values, dtype)[order]

    is_first = xp.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    if not is_first.all():
        with np.errstate(over="ignore"):
            keys, values = keys[is_first], cast(xp.bincount(is_first.cumsum() - 1, cast(values, np.float64)), dtype)
        if not xp.isfinite(values).all():  # A sum may have overflowed.
            return None
    offsets = xp.searchsorted(keys, xp.arange(shape[0] + 1, dtype=np.int64) * shape[1])
    return Compressed(shape, offsets.astype(INT32), (keys % shape[1]).astype(INT32), values)


def _coordinates(stored: Stored, shape: tuple[int, int]) -> tuple[Array, Array] | None:
    """Return each entry's row and column, or None if the arrays do not fit together."""
    format, outer, inner, values = stored
    if not (
        values.dtype.kind in "biuf"
        and outer.dtype.kind == inner.dtype.kind == "i"
        and inner.shape == values.shape == (values.size,)
        and outer.shape == (values.size if format == "coo" else shape[format == "csc"] + 1,)
        and 0 < values.size <= MAX_SIZE
    ):
        return None
    outer, inner = outer.astype(np.int64), inner.astype(np.int64)
    if format != "coo":
        if (outer[0] != 0) | (outer[-1] != values.size) | (outer[1:] < outer[:-1]).any():
            return None
        outer = expand_offsets(outer)
    return (inner, outer) if format == "csc" else (outer, inner)
