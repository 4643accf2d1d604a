"""Turns any matrix that a user hands over into a `Csr`."""

import importlib
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import scipy.sparse

from gsparse.core.errors import InputError
from gsparse.core.precision import BF16, FP16, Precision
from gsparse.core.recognising import is_edge_index, is_sparse, is_tensor
from gsparse.core.xp import Array, is_nonzero, moved, namespace, offsets_of, store, to_host
from gsparse.matrices import assembly
from gsparse.matrices.csr import Csr
from gsparse.matrices.limits import check_size
from gsparse.matrices.tensors import as_plain, check_elements

_SLAB_ELEMENTS = 2**24  # a dense array is converted in slabs of whole rows, which bounds the temporaries


def to_csr(A: Any, precision: Precision, *, on_host: bool = False) -> Csr:
    """A copy of a SciPy, CuPy or torch sparse matrix, or of the nonzeros of a dense array.

    A dense array on a GPU is converted there, and stays there unless `on_host` is set. All else ends on the host.
    """
    if is_tensor(A):
        A = as_plain(A)
        check_elements(A)
        try:
            return _from_tensor(A.detach(), precision, on_host)
        except (NotImplementedError, TypeError) as error:  # such as a type of less than a byte
            raise InputError(f"a tensor of {A.dtype} cannot be read as numbers; convert it first") from error
    if is_sparse(A):
        return _rounded(assembly.from_sparse(A), precision)
    array = _as_array(A)
    with nullcontext() if namespace(array) is np else array.device:
        if array.dtype == BF16.dtype:
            return _from_dense(array.view(np.uint16), precision, on_host, BF16.unpack)
        return _from_dense(array, precision, on_host)


def to_exact_csr(A: Any, *, on_host: bool = False) -> Csr:
    """As `to_csr`, in A's own floating type. Narrower floats take fp32, and all other numbers fp64."""
    A = as_plain(A) if is_tensor(A) or is_sparse(A) else _as_array(A)
    matrix = to_csr(A, _precision_of(A), on_host=on_host)
    if A.dtype.itemsize >= 8 and not str(A.dtype).endswith("float64"):
        _check_exact(A, matrix)
    return matrix


def is_sparse_matrix(A: Any) -> bool:
    """Whether it is a sparse matrix of any library."""
    return is_sparse(A) or is_edge_index(A) or (is_tensor(A) and "sparse" in str(A.layout))


def _precision_of(A: Any) -> Precision:
    if is_tensor(A):
        name = str(A.dtype).removeprefix("torch.")
        holding = assembly.precision_holding(np.dtype("f4" if A.is_floating_point() and name != "float64" else "f8"))
    else:
        name, holding = A.dtype.name, assembly.precision_holding(A.dtype)
    return {"float16": FP16, "bfloat16": BF16}.get(name, holding)


def _check_exact(A: Any, matrix: Csr) -> None:
    """Only integers of 64 bits and long doubles can hold numbers that fp64 rounds."""
    if is_tensor(A):
        if not (abs(matrix.values) >= 2**53).any():
            return
        values = (A._values() if A.is_sparse else A.values() if is_sparse_matrix(A) else A).numpy(force=True)
    elif A.dtype.kind == "f" or (abs(matrix.values) >= 2**53).any():
        values = to_host(A.tocoo().data if is_sparse(A) else A)
    else:
        return
    with np.errstate(invalid="ignore"):
        if not np.array_equal(values.astype(np.float64).astype(values.dtype), values, equal_nan=True):
            raise InputError(f'the matrix holds {values.dtype} values that fp64 rounds; precision="fp64" allows that')


def _as_array(A: Any) -> Array:
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(A, cupy.ndarray):
        return A
    try:
        array = np.asarray(np.ma.filled(A, 0) if np.ma.isMaskedArray(A) else A)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"this {type(A).__name__} is not a rectangular array of numbers") from error
    if array.ndim == 0:
        raise InputError(f"expected a sparse matrix or a 2-D array, got {type(A).__name__}")
    return array


def _rounded(matrix: scipy.sparse.csr_array, precision: Precision) -> Csr:
    indptr, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
    return Csr(matrix.shape, indptr, indices, precision.pack_checked(matrix.data, "the matrix"), precision)


def _from_dense(
    array: Array, precision: Precision, on_host: bool, decode: Callable[[Array], Array] = lambda slab: slab
) -> Csr:
    assembly.check_real(array.dtype)
    check_size(array.shape)
    xp, (rows, cols) = namespace(array), array.shape
    # A result goes to the host to spare the device's memory, and smaller slabs spare more of it.
    home, elements_at_once = (np, _SLAB_ELEMENTS // 8) if on_host else (xp, _SLAB_ELEMENTS)
    step = max(elements_at_once // max(cols, 1), 1)
    slabs = [slice(start, start + step) for start in range(0, rows if cols else 0, step)]

    lengths, nnz = xp.zeros(rows, np.int64), 0
    for slab in slabs:
        lengths[slab] = xp.count_nonzero(is_nonzero(decode(array[slab])), axis=1)
        nnz += int(lengths[slab].sum())
        check_size(array.shape, nnz)

    indices, values, filled = home.empty(nnz, np.int32), home.empty(nnz, precision.storage), 0
    for slab in slabs:
        elements = decode(array[slab]).ravel()
        positions = xp.flatnonzero(is_nonzero(elements))
        entries = slice(filled, filled + len(positions))
        store(indices[entries], (positions % cols).astype(np.int32))
        store(values[entries], precision.pack_checked(elements[positions], "the matrix"))
        filled = entries.stop
    return Csr((rows, cols), moved(offsets_of(lengths), home), indices, values, precision)


def _from_tensor(tensor: Any, precision: Precision, on_host: bool) -> Csr:
    torch = sys.modules["torch"]
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise InputError("a meta, quantized or nested tensor holds no plain values; pass an ordinary tensor")
    if tensor.is_complex():
        assembly.check_real(np.dtype(complex))
    check_size(tuple(tensor.shape))
    if tensor.layout != torch.strided and not tensor.is_mkldnn and tensor.dense_dim() == 0:
        return _rounded(_from_sparse_tensor(tensor.cpu()), precision)

    tensor = tensor.to_dense().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() == 1:  # neither NumPy nor CuPy has 8-bit floats
        tensor = tensor.to(torch.bfloat16)
    is_bf16 = tensor.dtype == torch.bfloat16
    plain = tensor.view(torch.int16) if is_bf16 else tensor
    cupy = importlib.import_module("cupy") if tensor.is_cuda else None
    with cupy.cuda.Device(tensor.device.index) if cupy else nullcontext():
        array = cupy.from_dlpack(plain) if cupy else plain.cpu().numpy()
        if is_bf16:
            return _from_dense(array.view(np.uint16), precision, on_host, BF16.unpack)
        return _from_dense(array, precision, on_host)


def _from_sparse_tensor(tensor: Any) -> scipy.sparse.csr_array:
    torch, shape = sys.modules["torch"], tuple(tensor.shape)
    if tensor.layout == torch.sparse_coo:
        # The public accessors need `coalesce`, which would sum duplicates in the tensor's own narrow type.
        rows, cols = tensor._indices().numpy()
        return assembly.from_entries(shape, rows, cols, _to_numpy(tensor._values()))
    by_column = tensor.layout in (torch.sparse_csc, torch.sparse_bsc)
    indptr = tensor.ccol_indices() if by_column else tensor.crow_indices()
    indices = tensor.row_indices() if by_column else tensor.col_indices()
    values = _to_numpy(tensor.values())
    return assembly.from_compressed(shape, indptr.numpy(), indices.numpy(), values, by_column=by_column)


def _to_numpy(values: Any) -> np.ndarray:
    is_narrow_float = values.is_floating_point() and values.element_size() < 4
    return (values.float() if is_narrow_float else values).numpy(force=True)
