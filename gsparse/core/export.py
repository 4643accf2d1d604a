"""What an operation provides so that one of its plans can be exported as a C library."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from gsparse.core.launch import Step
from gsparse.core.precision import Precision
from gsparse.core.protocol import Device, Operation
from gsparse.core.xp import Array


class FixedProduct(NamedTuple):
    """A product C = alpha A B + bias + beta C of fixed sizes, as a list of launches."""

    # The first member of each launch's parameters holds the call's operands, which the library supplies.
    # Every other pointer is null or points into `encoded`.
    launches: list[Step]
    encoded: Array  # These are the bytes of A, on the device.
    scratch_bytes: int
    counters: int  # A call finds so many 32-bit words at zero, and leaves them so.
    alignment: int  # B and C must be aligned to so many bytes.
    # These are a random B, C in float64, and the bound on each element's error, all flat and in the order of memory.
    reference: tuple[np.ndarray, np.ndarray, np.ndarray]
    shape: tuple[int, int]
    nnz: int
    columns: int
    layout: str
    precision: Precision
    quantize: str
    threshold: float  # An element of B counts as zero unless its magnitude exceeds this.
    plan: str


class Exportable(Operation):
    """An operation whose plans can be exported."""

    @abstractmethod
    def export(self, plan: Any, device: Device) -> FixedProduct:
        """Encode the fixed operands for a plan, and return the launches that serve every call."""
