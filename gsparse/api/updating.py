"""Gives an encoded matrix new values, with the same pattern and plan."""

import importlib
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.precision import BF16, Precision
from gsparse.core.xp import Array
from gsparse.matrices.quantisation import quantise
from gsparse.ops.spmm.product import Product
from gsparse.runtime import arrays
from gsparse.runtime.device import Device

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu


class Updater:
    """Holds the work that depends on the pattern alone. An operator makes one at its first update."""

    def __init__(self, product: Product) -> None:
        matrix = product.encoding.decode()
        self._encode, self._quantised = product.plan.encoder(matrix), matrix if matrix.scales else None

    def __call__(self, product: Product, values: Array) -> Array:
        """Writes the values into the product's memory, and returns what they have become there."""
        encode = self._encode
        if self._quantised and self._quantised.scales:  # new values need new scales
            matrix = quantise(self._quantised.with_values(values), self._quantised.scales.quantisation)
            encode, values = product.plan.encoder(matrix), matrix.values
        fitted = product.overwrite(encode(values))
        assert fitted, "the size of an encoding depends on the pattern alone"
        return values


def check_not_capturing(values: Any, device: Device) -> None:
    if not device.emulated:
        gpu, library = cast("Gpu", device), arrays.device_library_of(values)
        if gpu.capture_id(library.stream(gpu.index) if library else gpu.xp.cuda.get_current_stream().ptr):
            raise InputError("values cannot be updated while a graph is captured")


def shape_of(values: Any) -> tuple[int, ...]:
    return tuple((values if hasattr(values, "shape") else arrays.host_array(values, "values")).shape)


def stored_values(values: Any, shape: tuple[int, ...], precision: Precision, device: Device) -> Array:
    """A user's values, flat and in the storage type, ready on the device for the work on CuPy's current stream."""
    library = arrays.device_library_of(values)
    if arrays.is_tensor(values):
        values = values.detach()
    array = values if library else arrays.host_array(values, "values")
    if tuple(array.shape) != shape:
        raise InputError(f"values must have shape {shape}, with one for each of A's, not {tuple(array.shape)}")
    array = array.reshape(-1)
    if library is None:
        return device.xp.asarray(arrays.stored_as(array, "values", precision))

    index, has_precision, *_ = library.locate(array, precision)
    if index != getattr(device, "index", None):
        raise InputError(f"values is on cuda:{index}, but the operator is on {arrays.device_name(device)}")
    array = device.xp.ascontiguousarray(_from_tensor(array) if arrays.is_tensor(array) else array)
    if has_precision:
        return array.view(precision.storage)
    if array.dtype == BF16.dtype:
        array = BF16.unpack(array.view(np.uint16))
    if array.dtype.kind not in "biuf":
        raise InputError(f"values must be real numbers, not of {array.dtype}")
    return precision.pack_checked(array.astype(np.float32) if array.itemsize < 4 else array, "values")


def _from_tensor(tensor: Any) -> Array:
    """DLPack makes CuPy's current stream wait for torch's."""
    torch, cupy = map(importlib.import_module, ("torch", "cupy"))
    if tensor.is_complex() or tensor.is_quantized:
        raise InputError(f"values must be real numbers, not of {tensor.dtype}")
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    if tensor.dtype == torch.bfloat16:
        return cupy.from_dlpack(tensor.contiguous().view(torch.int16)).view(BF16.dtype)
    return cupy.from_dlpack(tensor)
