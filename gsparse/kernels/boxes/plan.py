"""A boxes plan: parts by bands of row length, which run in one launch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

from gsparse.kernels.boxes import encoding, launch
from gsparse.kernels.boxes.parts import Geometry, Part
from gsparse.kernels.family import Encoding, Program
from gsparse.matrices.csr import Csr
from gsparse.precision import Precision
from gsparse.runtime.device import Device, Hardware, View
from gsparse.xp import Array

MOST_PARTS = 16


@dataclass(frozen=True)
class BoxesPlan:
    name: str
    parts: tuple[Part, ...]  # shortest rows first
    lanes: int  # neighbouring CUDA threads that share a nonzero
    vector: int  # adjacent columns of B that each of them owns; a wider B is cut into panels
    block_size: int = 256
    growth: float = 1.0  # a part may grow by this factor if padding lets arithmetic replace its offsets
    streamed: bool = False  # A leaves the caches before B does

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "parts": tuple(Part(**part) for part in fields["parts"])})

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.lanes, self.block_size)

    @property
    def format(self) -> Hashable:
        return self.parts, self.geometry, self.growth

    @property
    def deterministic(self) -> bool:
        return True

    def objection(self, matrix: Csr, hardware: Hardware) -> str | None:
        if self.lanes not in (1, 2, 4, 8, 16, 32):
            return "the lanes that share a nonzero number 1, 2, 4, 8, 16 or 32"
        if self.vector not in (1, 2, 4, 8) or self.vector * matrix.precision.itemsize > 16:
            return "a lane owns 1, 2, 4 or 8 columns, in at most 16 bytes"
        if self.block_size not in (32, 64, 128, 256, 512):
            return "a block has 32, 64, 128, 256 or 512 threads"
        if not 1 <= self.growth <= 4:
            return "the cap on growth lies between 1 and 4"
        if not 1 <= len(self.parts) <= MOST_PARTS:
            return f"a plan has 1 to {MOST_PARTS} parts"
        *bounds, last = (part.longest for part in self.parts)
        if last is not None or None in bounds or bounds != sorted(set(bounds)):  # type: ignore[type-var]
            return "the bands must rise, and the last must take all longer rows"
        return next(filter(None, (part.objection(self.geometry) for part in self.parts)), None)

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return encoding.encoder(matrix, self.parts, self.geometry, self.growth)

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        return launch.source(self, shape, precision, b, c)

    def program(self, encoding: Any, b: View, c: View, device: Device, dependent_launch: bool) -> Program:
        return launch.program(self, encoding, b, c, device)

    def __str__(self) -> str:
        bands = "; ".join(f"{part}" if part.longest is None else f"to {part.longest}: {part}" for part in self.parts)
        loads = "/".join(str(load) for load in sorted({part.load for part in self.parts}))
        options = [f"{self.lanes}x{self.vector} columns", f"loads of {loads}", f"blocks of {self.block_size}"]
        options += [f"growth to {self.growth:g}"] * (self.growth > 1) + ["streamed"] * self.streamed
        return f"{self.name} ({', '.join(options)}): {bands}"
