"""The floating-point formats that gsparse computes in: fp16, bf16, fp32 and fp64, and pairs of the last two."""

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.xp import Array, cast, namespace


@dataclass(frozen=True)
class Precision:
    """A floating-point format, with the types in which its values are stored and summed."""

    name: str
    dtype: np.dtype  # Users' arrays have this type.
    storage: np.dtype  # gsparse's arrays have this type. bf16 is kept as its bits, which every library can move.
    accumulator: np.dtype
    ctype: str  # This is the element type's name in device.cuh or complex.cuh.

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple:
        """Pickle by name, because precisions are compared by identity."""
        return precision_named, (self.name,)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real(self) -> "Precision":
        """The format of a number's real part."""
        return {COMPLEX64: FP32, COMPLEX128: FP64}.get(self, self)

    @property
    def widest(self) -> "Precision":
        """The format in which references are computed, and duplicate entries are summed."""
        return COMPLEX128 if self.is_complex else FP64

    @property
    def roundoff(self) -> float:
        """The unit roundoff: the largest relative error of rounding to this format."""
        return float(ml_dtypes.finfo(self.real.dtype).eps) / 2

    def pack(self, values: Array) -> Array:
        """Round `values` to the nearest numbers of this format, and return them in the storage type."""
        xp = namespace(values)
        with np.errstate(over="ignore"):
            if self.name != "bf16":
                return cast(values, self.storage)
            single = cast(values, np.float32)
        bits = single.view(xp.uint32)
        rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        return xp.where(xp.isnan(single), xp.uint32(0x7FC0), rounded).astype(xp.uint16)

    def unpack(self, stored: Array) -> Array:
        """Convert an array from the storage type to the accumulator's type, which is exact."""
        if self.name == "bf16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(self.accumulator, copy=False)

    def pack_checked(self, values: Array, owner: str) -> Array:
        """Pack `values`, but raise an InputError that names `owner` if a finite one would become infinite."""
        xp = namespace(values)
        if values.dtype.kind == "c":
            if not self.is_complex:
                raise InputError(
                    f"{owner} is complex, but {self} holds only real numbers, unlike complex64 and complex128"
                )
            parts = xp.ascontiguousarray(values).reshape(-1).view(values.real.dtype)
            return self.real.pack_checked(parts, owner).view(self.storage).reshape(values.shape)
        stored = self.pack(values)
        overflowed = xp.isinf(self.unpack(stored)) & xp.isfinite(values)
        if overflowed.any():
            value, largest = float(values[overflowed][0]), float(ml_dtypes.finfo(self.real.dtype).max)
            raise InputError(
                f"{owner} holds {value:g}, which overflows {self} (largest: {largest:g}); "
                "scale it or choose a wider precision"
            )
        return stored


FP16 = Precision("fp16", np.dtype(np.float16), np.dtype(np.float16), np.dtype(np.float32), "f16")
BF16 = Precision("bf16", np.dtype(ml_dtypes.bfloat16), np.dtype(np.uint16), np.dtype(np.float32), "bf16")
FP32 = Precision("fp32", np.dtype(np.float32), np.dtype(np.float32), np.dtype(np.float32), "float")
FP64 = Precision("fp64", np.dtype(np.float64), np.dtype(np.float64), np.dtype(np.float64), "double")
_PAIR32, _PAIR64 = np.dtype(np.complex64), np.dtype(np.complex128)
COMPLEX64 = Precision("complex64", _PAIR32, _PAIR32, _PAIR32, "Complex<float>")
COMPLEX128 = Precision("complex128", _PAIR64, _PAIR64, _PAIR64, "Complex<double>")
PRECISIONS = {precision.name: precision for precision in (FP16, BF16, FP32, FP64)}
WITH_COMPLEX = PRECISIONS | {precision.name: precision for precision in (COMPLEX64, COMPLEX128)}


def precision_named(name: str, among: Mapping[str, Precision] = WITH_COMPLEX) -> Precision:
    """Return the precision called `name`, or raise InputError."""
    if not isinstance(name, str) or name not in among:
        raise InputError(f"unknown precision {name!r}; choose from {', '.join(among)}")
    return among[name]
