"""What a threshold is: an entry of B counts as zero if its magnitude is no greater."""

import reprlib
import sys
from numbers import Real
from typing import Any

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision


def is_threshold(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    # NumPy would compare in the value's own type, where the limit is infinite.
    return is_number and 0 <= (value.item() if isinstance(value, np.generic) else value) <= sys.float_info.max


def checked_threshold(value: Any, where: str = "the threshold") -> float:
    if not is_threshold(value):
        raise InputError(f"{where} must be a finite number that is not negative, not {reprlib.repr(value)}")
    return float(value)


def largest_dropped(threshold: float, precision: Precision) -> np.ndarray:
    """Round the threshold down to this precision, which drops the same entries. Return it in the storage type."""
    nearest = precision.pack(np.array([abs(threshold)], np.float64))
    too_large = float(precision.unpack(nearest)[0]) > threshold
    return (nearest.view(f"u{precision.itemsize}") - too_large).view(precision.storage)
