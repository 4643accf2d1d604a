"""The sparse matrices of SciPy, CuPy and torch as flat arrays, and back. Each class is a `Library` of libraries.py.

CuPy and torch are already loaded when one of their arrays comes here.
"""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from gsparse.core.errors import InputError
from gsparse.core.xp import cast
from gsparse.ops.spgemm.phases import Compressed
from gsparse.ops.spgemm.sorting import Stored, sorted_csr


@dataclass(frozen=True)
class SciPy:
    gpu = None

    def __str__(self) -> str:
        return "SciPy or NumPy"

    def empty(self, count: int, dtype: np.dtype) -> Any:
        return np.empty(count, dtype)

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

    def is_writable(self, array: Any, dtype: np.dtype) -> bool:
        return array.dtype == dtype and array.flags.carray

    def stream(self) -> int:
        return 0

    def is_current(self) -> bool:
        return True

    def unpacked(self, matrix: Any) -> Compressed | None:
        is_csr = scipy.sparse.issparse(matrix) and matrix.format == "csr"
        return Compressed(matrix.shape, matrix.indptr, matrix.indices, matrix.data) if is_csr else None

    def sorted_on_gpu(self, matrix: Any, dtype: np.dtype) -> Compressed | None:
        return None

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
        return sys.modules["cupy"].ndarray(count, dtype)

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        if array.dtype == dtype and array.flags.c_contiguous:
            return array
        return sys.modules["cupy"].ascontiguousarray(cast(array, dtype))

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

    def is_writable(self, array: Any, dtype: np.dtype) -> bool:
        return self.converted(array, dtype) is array

    def stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(self.gpu).ptr

    def is_current(self) -> bool:
        return sys.modules["cupy"].cuda.runtime.getDevice() == self.gpu

    def unpacked(self, matrix: Any) -> Compressed | None:
        is_csr = getattr(matrix, "format", None) == "csr"
        return Compressed(matrix.shape, matrix.indptr, matrix.indices, matrix.data) if is_csr else None

    def sorted_on_gpu(self, matrix: Any, dtype: np.dtype) -> Compressed | None:
        match getattr(matrix, "format", None):
            case "csr" | "csc":
                return sorted_csr(
                    Stored(matrix.format, matrix.indptr, matrix.indices, matrix.data), matrix.shape, dtype
                )
            case "coo":
                return sorted_csr(Stored("coo", matrix.row, matrix.col, matrix.data), matrix.shape, dtype)
        return None

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        sparse = sys.modules.get("cupyx.scipy.sparse") or importlib.import_module("cupyx.scipy.sparse")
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

    def is_writable(self, array: Any, dtype: np.dtype) -> bool:
        return self.converted(array, dtype) is array

    def stream(self) -> int:
        return 0 if self.gpu is None else sys.modules["torch"].cuda.current_stream(self.gpu).cuda_stream

    def is_current(self) -> bool:
        return True

    def unpacked(self, matrix: Any) -> Compressed | None:
        if matrix.layout != sys.modules["torch"].sparse_csr:
            return None
        return Compressed(tuple(matrix.shape), matrix.crow_indices(), matrix.col_indices(), matrix.values())

    def sorted_on_gpu(self, matrix: Any, dtype: np.dtype) -> Compressed | None:
        torch = sys.modules["torch"]
        formats: dict = {torch.sparse_csr: "csr", torch.sparse_csc: "csc", torch.sparse_coo: "coo"}
        if self.gpu is None or not (format := formats.get(matrix.layout)) or matrix.dense_dim():
            return None
        if format == "coo":
            parts = *matrix._indices(), matrix._values()
        elif format == "csc":
            parts = matrix.ccol_indices(), matrix.row_indices(), matrix.values()
        else:
            parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        cupy = sys.modules["cupy"]
        parts = *parts[:2], self.converted(parts[2], dtype)
        seen = [cupy.from_dlpack(part.detach()) for part in parts]
        if not (copy := sorted_csr(Stored(format, *seen), tuple(matrix.shape), dtype)):
            return None
        # The two libraries may be on different streams, and each would reuse memory that the other still reads.
        cupy.cuda.get_current_stream().synchronize()
        tensors = [torch.from_dlpack(array).clone() for array in copy[1:]]
        torch.cuda.current_stream(self.gpu).synchronize()
        return Compressed(copy.shape, *tensors)

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        arrays = matrix.offsets, matrix.columns, matrix.values
        return sys.modules["torch"].sparse_csr_tensor(*arrays, matrix.shape, device=self._place, check_invariants=False)

    def _type(self, dtype: np.dtype) -> Any:
        return getattr(sys.modules["torch"], dtype.name)
