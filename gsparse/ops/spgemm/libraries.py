"""Which library an operand belongs to, and what a sparse product asks of it. Only SciPy is imported here."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from gsparse.core.errors import InputError
from gsparse.ops.spgemm.adapters import CuPy, SciPy, Torch
from gsparse.ops.spgemm.phases import Compressed, Memory
from gsparse.runtime.device import Device


class Library(Memory, Protocol):
    """A library, and the place where its arrays lie. `str()` names both."""

    @property
    def gpu(self) -> int | None: ...

    def from_host(self, array: np.ndarray) -> Any: ...

    def copy(self, array: Any) -> Any: ...

    def is_writable(self, array: Any, dtype: np.dtype) -> bool:
        """Whether a kernel can write items of this type there, one after another."""

    def is_current(self) -> bool:
        """Whether new arrays would lie in this place."""

    def unpacked(self, matrix: Any) -> Compressed | None:
        """The matrix's own arrays, if it is CSR."""

    def sorted_on_gpu(self, matrix: Any, dtype: np.dtype) -> Compressed | None:
        """A sorted copy of a sparse matrix, if it lies on a GPU and `sorted_csr` takes it."""

    def packed(self, matrix: Compressed, legacy: bool) -> Any:
        """A matrix that holds these sorted arrays. `legacy` asks for a `csr_matrix`, whose `*` is a product."""


HOST = SciPy()
_cupy_on, _torch_on = cache(CuPy), cache(Torch)


def library_of(operand: Any) -> Library:
    """Of a sparse matrix or a dense array."""
    return _placer(type(operand))(operand)  # type: ignore[arg-type]


def check_parts(matrix: Any, name: str) -> None:
    """New values are given by assigning to `A.data`, and neither SciPy nor CuPy checks what is assigned."""
    of_cupy = type(matrix).__module__.startswith("cupyx.scipy.sparse")
    if (of_cupy or scipy.sparse.issparse(matrix)) and getattr(matrix, "format", None) in ("csr", "csc"):
        library = sys.modules["cupy"] if of_cupy else np
        for part in ("data", "indices", "indptr"):
            if not isinstance(array := getattr(matrix, part), library.ndarray):
                kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
                raise InputError(f"{name}.{part} must be a {library.__name__}.ndarray, not a {kind}")


def library_on(device: Device) -> Library:
    """The one that `device.xp` belongs to."""
    return HOST if device.emulated else _cupy_on(device.index)  # type: ignore[attr-defined]


@cache
def is_legacy(kind: type) -> bool:
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return issubclass(kind, scipy.sparse.spmatrix) or bool(sparse and issubclass(kind, sparse.spmatrix))


@cache
def _placer(kind: type) -> Callable[[Any], Library]:
    torch, cupy, sparse = (sys.modules.get(name) for name in ("torch", "cupy", "cupyx.scipy.sparse"))
    if torch and issubclass(kind, torch.Tensor):
        return _place_of_tensor
    if cupy and issubclass(kind, cupy.ndarray):
        return lambda array: _cupy_on(array.data.device_id)
    if sparse and issubclass(kind, (sparse.spmatrix, getattr(sparse, "sparray", ()))):
        return lambda matrix: _cupy_on(matrix.data.data.device_id)
    return lambda _: HOST


def _place_of_tensor(tensor: Any) -> Library:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise InputError("a sparse product gives no gradients: detach the tensor, or use torch.no_grad()")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"a tensor on {tensor.device} cannot be multiplied")
    return _torch_on(tensor.get_device() if tensor.is_cuda else None)
