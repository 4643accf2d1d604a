"""A quick look at an operand. Operands that look alike pass the same checks and get the same plan.

A look holds all that the host can see of an operand but its addresses, and nothing of its pattern.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse

Glance = tuple[tuple, Any]  # the look, and the address of an array or the three of a CSR matrix


def glance(operand: Any) -> Glance | None:
    """Of the CSR matrices and the arrays of CuPy, SciPy and NumPy."""
    try:
        return _glancer(type(operand))(operand)  # type: ignore[arg-type]
    except AttributeError:  # a part of the matrix is no array of its library, which `check_parts` will say
        return None


@cache
def _glancer(kind: type) -> Callable[[Any], Glance | None]:
    known: dict[type, Callable[[Any], Glance | None]] = {np.ndarray: _at_host_array}
    known |= dict.fromkeys((scipy.sparse.csr_array, scipy.sparse.csr_matrix), _at_host_matrix)
    if cupy := sys.modules.get("cupy"):
        known[cupy.ndarray] = _at_gpu_array
    if sparse := sys.modules.get("cupyx.scipy.sparse"):
        known |= dict.fromkeys((getattr(sparse, "csr_array", sparse.csr_matrix), sparse.csr_matrix), _at_gpu_matrix)
    return known.get(kind, lambda _: None)


def _at_host_array(array: np.ndarray) -> Glance:
    return (array.dtype, array.shape, array.strides, array.flags.behaved), array.ctypes.data


def _at_host_matrix(matrix: Any) -> Glance:
    looks, addresses = zip(*map(_at_host_array, (matrix.indptr, matrix.indices, matrix.data)), strict=True)
    return (type(matrix), matrix.shape, looks), addresses


def _at_gpu_array(array: Any) -> Glance:
    memory = array.data
    return (memory.device_id, array.dtype, array.shape, array.strides), memory.ptr


def _at_gpu_matrix(matrix: Any) -> Glance:
    """Written out, since it comes before every small product."""
    offsets, columns, values = matrix.indptr, matrix.indices, matrix.data
    look = (
        type(matrix), matrix.shape, values.data.device_id,
        offsets.dtype, offsets.shape, offsets.strides,
        columns.dtype, columns.shape, columns.strides,
        values.dtype, values.shape, values.strides,
    )  # fmt: skip
    return look, (offsets.data.ptr, columns.data.ptr, values.data.ptr)
