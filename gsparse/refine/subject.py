"""What the loop and the judge need to know of a product. spmm.py and spgemm.py each provide it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.protocol import Call
from gsparse.refine.arena import Arena
from gsparse.runtime.device import Device, Hardware

OUTPUT = "C"  # its name in the arena


class Values(NamedTuple):
    """Of A and of B: flat, on the host, and in the storage type."""

    a: np.ndarray
    b: np.ndarray


class Rig(Protocol):
    """A product set up in guarded memory. The references stay on the host, where no kernel can find them."""

    arena: Arena
    sizes: tuple[int, int]  # of `Values`

    def bind(self, plan: Any, values: Values, device: Device) -> Call:
        """Writes the operands in the place of the last ones. The output and scratch memory stay as they are."""

    def integers(self, seed: int) -> Values:
        """Values for which every sum is exact."""

    def reference(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The output in float64, and the bound on each element's error; both flat, in the order of memory."""

    def position(self, index: int) -> str:
        """Of an element of the output, in words."""

    def confines_nan(self, plan: Any) -> bool:
        """Whether a NaN in B must reach only the sums that it belongs to."""

    def layout(self, plan: Any) -> str:
        """How the matrix is stored, in words."""

    def least_bytes(self, plan: Any) -> int:
        """What a call must read and write."""


class Subject(Protocol):
    """A product to refine. It holds patterns and no values, so none can reach the model or its code."""

    precision: Precision
    hardware: Hardware
    key: str  # names it among the kept winners
    rules: str  # what a kernel must compute, and how to write a plan

    def features(self) -> str: ...

    def other_plans(self) -> list[Any]:
        """A few that an answer may pick by number."""

    def plan_from(self, words: dict[str, Any]) -> Any:
        """The plan that an answer spells out. Raises an Error that says what is wrong with it."""

    def plan_as_data(self, plan: Any) -> Any: ...

    def rig(self, device: Device) -> Rig: ...
