"""Translates between torch and gsparse's runtime: devices, streams, types, and arrays in a tensor's memory.

A "place" is a `torch.device`, and a "device" is the runtime's GPU or emulator that runs kernels there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gsparse.core.errors import DeviceError, InputError
from gsparse.core.precision import BF16, FP16, FP32, FP64, Precision
from gsparse.core.xp import Array, copy_into
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device

DTYPES = {FP16: torch.float16, BF16: torch.bfloat16, FP32: torch.float32, FP64: torch.float64}
PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}


def precision_of(dtype: torch.dtype) -> Precision:
    if dtype not in PRECISIONS:
        raise InputError(f"gsparse multiplies in float16, bfloat16, float32 or float64, not in {dtype}")
    return PRECISIONS[dtype]


def parse_place(name: str | int | torch.device) -> torch.device:
    """Return the CPU, or one GPU with its index."""
    try:
        place = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"unknown device {name!r}; choose cpu, cuda or cuda:N") from None
    if place.type == "cpu":
        return torch.device("cpu")
    if place.type != "cuda":
        raise InputError(f"gsparse.torch runs on cpu and cuda, not on {place}")
    if (place.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"there is no {place}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return place if place.index is not None else torch.device("cuda", torch.cuda.current_device())


def choose_place(name: str | int | torch.device) -> torch.device:
    """Parse a place, where "auto" is a GPU if there is one."""
    return parse_place(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def device_for(place: torch.device) -> Device | None:
    """Return the device that runs kernels in this place, or None for the CPU, which uses array operations."""
    return open_device(str(place)) if parse_place(place).type == "cuda" else None


def stream_of(tensor: Tensor) -> int:
    """Return torch's current stream on the tensor's GPU, without the microseconds that a Stream object takes."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


@contextmanager
def cupy_scope(place: torch.device) -> Iterator[None]:
    """Surround work in CuPy, whose streams and memory pool are not torch's: wait at both ends, and empty that pool."""
    if place.type != "cuda":
        yield
        return
    gpu = open_device(str(place))
    with torch.cuda.device(place):
        if torch.cuda.is_current_stream_capturing():
            raise DeviceError("a kernel cannot be prepared while a CUDA graph is captured: run the step eagerly first")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with gpu.active():
            try:
                yield
            finally:
                torch.cuda.synchronize()
                gpu.xp.get_default_memory_pool().free_all_blocks()


def array_of(tensor: Tensor) -> Array:
    """Return the NumPy or CuPy array in the tensor's memory, with bfloat16 as its bits."""
    if tensor.dtype == torch.bfloat16:
        return array_of(tensor.detach().view(torch.int16)).view(np.uint16)
    if not tensor.is_cuda:
        return tensor.detach().numpy()
    cupy = open_device(str(tensor.device)).xp
    if tensor.numel() == 0:
        return cupy.empty(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    return cupy.from_dlpack(tensor.detach())


def tensor_from(array: Array, dtype: torch.dtype, place: torch.device) -> Tensor:
    """Copy an array to memory in `place` that torch allocates and counts."""
    with torch.inference_mode(False):  # The tensor outlives this call, and may serve one that needs gradients.
        tensor = torch.empty(array.shape, dtype=dtype, device=place)
    copy_into(array_of(tensor), array)
    return tensor


def keep_in(place: torch.device) -> Callable[[Array], Array]:
    """Return a function that moves an encoding to torch's allocator, to take the room that dense weights leave."""
    return lambda data: array_of(tensor_from(data, torch.uint8, place))


def host_tensor(stored: np.ndarray, precision: Precision) -> Tensor:
    """Return the tensor that shares the memory of a host array of the storage type."""
    return torch.from_numpy(stored.view(np.int16) if precision is BF16 else stored).view(DTYPES[precision])
