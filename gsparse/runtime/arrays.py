"""Adapters for the callers' array libraries: NumPy, CuPy and torch. Neither of the last two is imported here."""

import sys
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.precision import BF16, Precision
from gsparse.core.recognising import is_edge_index, is_sparse
from gsparse.core.recognising import is_tensor as is_tensor
from gsparse.runtime.device import Device, View

TORCH_TYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_FOR_SPARSE = {"B": "; gsparse.spgemm multiplies two sparse matrices"}


class DeviceLibrary(Protocol):
    """A library whose arrays lie in a GPU's memory, where kernels use them in place."""

    def owns(self, array: Any) -> bool: ...

    def form_of(self, array: Any) -> tuple[Hashable, int]:
        """The array's GPU, type, shape and strides as one key, and its address."""

    def locate(self, array: Any, precision: Precision) -> tuple[int, bool, int, tuple[int, ...], int]:
        """The array's GPU, whether it has this precision, its address, its strides, and an element in their unit."""

    def empty(self, shape: tuple[int, ...], like: Any, gpu: int) -> tuple[Any, int]:
        """A new row-major array, and its address."""

    def copy(self, array: Any) -> Any: ...

    def stream(self, gpu: int) -> int:
        """The caller's current stream."""


class _CuPy:
    def owns(self, array: Any) -> bool:
        return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)

    def form_of(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        return (data.device_id, array.dtype, array.shape, array.strides), data.ptr

    def locate(self, array: Any, precision: Precision) -> tuple[int, bool, int, tuple[int, ...], int]:
        data, dtype = array.data, array.dtype
        return data.device_id, dtype == precision.dtype, data.ptr, array.strides, dtype.itemsize

    def empty(self, shape: tuple[int, ...], like: Any, gpu: int) -> tuple[Any, int]:
        cupy = sys.modules["cupy"]
        if cupy.cuda.runtime.getDevice() != gpu:  # switching costs as much as allocating
            with like.device:
                return self.empty(shape, like, gpu)
        array = cupy.ndarray(shape, like.dtype)
        return array, array.data.ptr

    def copy(self, array: Any) -> Any:
        with array.device:
            return array.copy()

    def stream(self, gpu: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(gpu).ptr


class _Torch:
    def owns(self, array: Any) -> bool:
        return is_tensor(array) and array.is_cuda

    def form_of(self, array: Any) -> tuple[Hashable, int]:
        _check_plain(array)
        return (array.get_device(), array.dtype, array.shape, array.stride()), array.data_ptr()

    def locate(self, array: Any, precision: Precision) -> tuple[int, bool, int, tuple[int, ...], int]:
        _check_plain(array)
        dtype = getattr(sys.modules["torch"], TORCH_TYPES[precision.name])
        return array.get_device(), array.dtype == dtype, array.data_ptr(), array.stride(), 1

    def empty(self, shape: tuple[int, ...], like: Any, gpu: int) -> tuple[Any, int]:
        tensor = like.new_empty(shape)
        return tensor, tensor.data_ptr()

    def copy(self, array: Any) -> Any:
        return array.clone()

    def stream(self, gpu: int) -> int:
        return sys.modules["torch"].cuda.current_stream(gpu).cuda_stream


_DEVICE_LIBRARIES: tuple[DeviceLibrary, ...] = (_CuPy(), _Torch())


def device_library_of(array: Any) -> DeviceLibrary | None:
    for library in _DEVICE_LIBRARIES:
        if library.owns(array):
            return library
    return None


def device_view(library: DeviceLibrary, array: Any, role: str, precision: Precision, device: Device) -> View:
    """The view of a 1-D or 2-D device array, which must suit the operator as it is."""
    gpu, has_precision, pointer, strides, element = library.locate(array, precision)
    if gpu != getattr(device, "index", None):
        raise InputError(f"{role} is on cuda:{gpu}, but the operator is on {device_name(device)}")
    if not has_precision:
        raise InputError(f"{role} has type {array.dtype}, but the operator's precision is {precision}: convert it")
    if pointer % precision.dtype.itemsize:
        raise InputError(f"{role} lies at an address that is not a multiple of its elements' size")
    if len(strides) == 1:
        return View(pointer, array.shape[0], 1, strides[0] // element, 1)
    rows, columns = array.shape
    return View(pointer, rows, columns, strides[0] // element, strides[1] // element)


def device_name(device: Device) -> str:
    return "emulator" if device.emulated else f"cuda:{getattr(device, 'index', 0)}"


def clashes(a: View, b: View, itemsize: int) -> range:
    """The distances in bytes from `a` to `b` at which the address ranges that they span would meet."""

    def span(view: View) -> tuple[int, int]:
        down, across = (view.rows - 1) * view.row_stride, (view.columns - 1) * view.column_stride
        return min(down, 0) + min(across, 0), max(down, 0) + max(across, 0) + 1

    if 0 in (a.rows, a.columns, b.rows, b.columns):
        return range(0)
    (a_low, a_high), (b_low, b_high) = span(a), span(b)
    return range((a_low - b_high) * itemsize + 1, (a_high - b_low) * itemsize)


def host_array(array: Any, role: str) -> np.ndarray:
    """A NumPy array, CPU tensor or list as NumPy sees it, sharing its memory where there is any."""
    if device_library_of(array):
        raise InputError(f"{role} is on a GPU, but B is not")
    if is_tensor(array):
        _check_plain(array)
        torch, array = sys.modules["torch"], array.detach()
        try:
            return array.view(torch.int16).numpy().view(BF16.dtype) if array.dtype == torch.bfloat16 else array.numpy()
        except (TypeError, RuntimeError):
            raise InputError(f"{role} cannot be used: it is a tensor of {array.dtype} on {array.device}") from None
    if is_sparse(array):
        raise InputError(f"{role} must be a dense array, not a sparse one" + _FOR_SPARSE.get(role, ""))
    try:
        return np.asarray(array)
    except ValueError:
        raise InputError(f"{role} is not a rectangular array") from None


def stored_as(array: np.ndarray, role: str, precision: Precision) -> np.ndarray:
    """A host array's values in the storage type: the array itself if it has that precision."""
    if array.dtype == precision.dtype and array.flags.aligned:
        return array.view(precision.storage)
    if not np.can_cast(array.dtype, np.longdouble):
        raise InputError(f"{role} must be a dense array of real numbers, not of {array.dtype}")
    return precision.pack_checked(array.astype(np.float32) if array.itemsize < 4 else array, role)


def like_input(result: np.ndarray, original: Any) -> Any:
    """A host result in the library that `original` came in."""
    if not is_tensor(original):
        return result
    torch = sys.modules["torch"]
    if result.dtype.name == "bfloat16":
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def _check_plain(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or (type(tensor) is not torch.Tensor and is_edge_index(tensor)):
        raise InputError("an operator multiplies dense tensors, not sparse ones")
    if tensor.is_neg():
        raise InputError("a tensor's negation is still pending: call resolve_neg() on it")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InputError("an operator gives no gradients: detach the tensor, or call it under torch.no_grad()")
