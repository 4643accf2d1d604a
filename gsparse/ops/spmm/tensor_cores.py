"""The requirements, and the storage of zeros, that all families on tensor cores share."""

import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.xp import Array, namespace
from gsparse.runtime.device import Hardware

STORED_ZERO = 0x8000  # An entry whose value is zero is stored as -0, which tells it from padding.


def unsupported_precision(precision: Precision) -> str | None:
    return None if precision.itemsize == 2 else f"tensor cores take fp16 or bf16, not {precision}"


def unsupported_gpu(hardware: Hardware) -> str | None:
    if hardware.arch < 80:
        return f"its tensor-core instructions need sm_80 or later, and this GPU is sm_{hardware.arch}"
    return None


def with_stored_zeros(bits: Array) -> Array:
    """Replace each +0 among these 16-bit values by -0."""
    return namespace(bits).where(bits == 0, np.uint16(STORED_ZERO), bits)


def without_stored_zeros(bits: Array) -> Array:
    """Replace each -0 among these 16-bit values by +0."""
    return namespace(bits).where(bits == STORED_ZERO, np.uint16(0), bits)
