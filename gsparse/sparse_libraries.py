"""The sparse matrices of SciPy, CuPy and torch as flat arrays, and back. Only SciPy is imported here."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from gsparse.errors import InputError
from gsparse.kernels.spgemm.phases import Compressed, Memory
from gsparse.runtime.arrays import is_tensor


class Library(Memory, Protocol):
    """A library, and the place where its arrays lie. `str()` names both."""

    @property
    def gpu(self) -> int | None: ...

    def from_host(self, array: np.ndarray) -> Any: ...

    def copy(self, array: Any) -> Any: ...

    def unpacked(self, matrix: Any) -> Compressed | None:
        """The matrix's own arrays, if it is CSR."""

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        """A matrix that holds these sorted arrays. `legacy` asks for a `csr_matrix`, whose `*` is a product."""


@dataclass(frozen=True)
class SciPy:
    gpu = None

    def __str__(self) -> str:
        return "SciPy or NumPy"

    def empty(self, count: int, dtype: np.dtype) -> Any:
        return np.empty(count, dtype)

    def zeros(self, count: int, dtype: np.dtype) -> Any:
        return np.zeros(count, dtype)

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        return np.require(array, dtype, ("C", "A"))

    def dtype_of(self, array: Any) -> np.dtype:
        return array.dtype

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def from_host(self, array: np.ndarray) -> Any:
        return array

    def copy(self, array: Any) -> Any:
        return array.copy()

    def stream(self) -> int:
        return 0

    def unpacked(self, matrix: Any) -> Compressed | None:
        is_csr = scipy.sparse.issparse(matrix) and matrix.format == "csr"
        return Compressed(matrix.shape, matrix.indptr, matrix.indices, matrix.data) if is_csr else None

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        kind = scipy.sparse.csr_matrix if legacy else scipy.sparse.csr_array
        result = kind((matrix.values, matrix.columns, matrix.offsets), shape=matrix.shape)
        result.has_canonical_format = True
        return result


@dataclass(frozen=True)
class CuPy:
    """Its GPU must be CuPy's current one."""

    gpu: int

    def __str__(self) -> str:
        return f"CuPy on cuda:{self.gpu}"

    def empty(self, count: int, dtype: np.dtype) -> Any:
        return sys.modules["cupy"].empty(count, dtype)

    def zeros(self, count: int, dtype: np.dtype) -> Any:
        return sys.modules["cupy"].zeros(count, dtype)

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        return array if array.dtype == dtype and array.flags.c_contiguous else array.astype(dtype, order="C")

    def dtype_of(self, array: Any) -> np.dtype:
        return array.dtype

    def address(self, array: Any) -> int:
        return array.data.ptr

    def to_host(self, array: Any) -> np.ndarray:
        return array.get()

    def from_host(self, array: np.ndarray) -> Any:
        return sys.modules["cupy"].asarray(array)

    def copy(self, array: Any) -> Any:
        return array.copy()

    def stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(self.gpu).ptr

    def unpacked(self, matrix: Any) -> Compressed | None:
        is_csr = getattr(matrix, "format", None) == "csr"
        return Compressed(matrix.shape, matrix.indptr, matrix.indices, matrix.data) if is_csr else None

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        sparse = importlib.import_module("cupyx.scipy.sparse")
        kind, arrays = (
            sparse.csr_matrix if legacy else sparse.csr_array,
            (matrix.values, matrix.columns, matrix.offsets),
        )
        if hasattr(kind, "_from_parts"):  # the constructor would wait for the GPU, to check the offsets
            return kind._from_parts(*arrays, matrix.shape, has_canonical_format=True)
        return kind(arrays, shape=matrix.shape)


@dataclass(frozen=True)
class Torch:
    gpu: int | None

    def __str__(self) -> str:
        return f"torch on {self._place}"

    @property
    def _place(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def empty(self, count: int, dtype: np.dtype) -> Any:
        torch = sys.modules["torch"]
        try:
            return torch.empty(count, dtype=self._type(dtype), device=self._place)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    def zeros(self, count: int, dtype: np.dtype) -> Any:
        return self.empty(count, dtype).zero_()

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        return array.to(self._type(dtype)).resolve_neg().contiguous()

    def dtype_of(self, array: Any) -> np.dtype:
        try:
            return np.dtype(str(array.dtype).removeprefix("torch."))
        except TypeError:
            raise InputError(f"a tensor of {array.dtype} cannot be multiplied") from None

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def to_host(self, array: Any) -> np.ndarray:
        return array.numpy(force=True)

    def from_host(self, array: np.ndarray) -> Any:
        return sys.modules["torch"].from_numpy(array).to(self._place)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def stream(self) -> int:
        return 0 if self.gpu is None else sys.modules["torch"].cuda.current_stream(self.gpu).cuda_stream

    def unpacked(self, matrix: Any) -> Compressed | None:
        if matrix.layout != sys.modules["torch"].sparse_csr:
            return None
        return Compressed(tuple(matrix.shape), matrix.crow_indices(), matrix.col_indices(), matrix.values())

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        arrays = matrix.offsets, matrix.columns, matrix.values
        return sys.modules["torch"].sparse_csr_tensor(*arrays, matrix.shape, device=self._place, check_invariants=False)

    def _type(self, dtype: np.dtype) -> Any:
        return getattr(sys.modules["torch"], dtype.name)


def library_of(operand: Any) -> Library:
    """Of a sparse matrix or a dense array."""
    if is_tensor(operand):
        if operand.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise InputError("a sparse product gives no gradients: detach the tensor, or use torch.no_grad()")
        if operand.device.type not in ("cpu", "cuda"):
            raise InputError(f"a tensor on {operand.device} cannot be multiplied")
        return Torch(operand.get_device() if operand.is_cuda else None)
    cupy, sparse = sys.modules.get("cupy"), sys.modules.get("cupyx.scipy.sparse")
    array = operand.data if sparse and sparse.issparse(operand) else operand
    return CuPy(array.data.device_id) if cupy and isinstance(array, cupy.ndarray) else SciPy()


def is_legacy(matrix: Any) -> bool:
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return isinstance(matrix, scipy.sparse.spmatrix) or bool(sparse and isinstance(matrix, sparse.spmatrix))
