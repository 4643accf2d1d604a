"""A split plan: dense fragments for tensor cores, and a boxes plan for the nonzeros that are left."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.boxes import launch as boxes
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.family import Encoding
from gsparse.ops.spmm.program import Program
from gsparse.ops.spmm.split import encoding, launch
from gsparse.ops.spmm.split.strips import Selection
from gsparse.ops.spmm.tensor_cores import objection_to_gpu, objection_to_precision
from gsparse.runtime.device import Hardware, View

HEIGHTS, PANELS, WARPS = (16, 32, 64), (8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
MOST_SUMS = 4096  # of one warp: half of the registers that it can have
MOST_DEPTH, MOST_STAGES = 2**20, 8


@dataclass(frozen=True)
class SplitPlan:
    name: str = "split"
    height: int = 16  # the rows of a strip
    threshold: int = 1  # a strip's column goes to tensor cores if so many of its rows use it
    similar: bool = False  # strips hold rows that share columns, not consecutive ones
    panel: int = 32  # the columns of B that a warp takes
    depth: int = 8  # the fragments that a warp takes
    warps: int = 4  # in a block
    stages: int = 3  # fragments in each warp's ring
    rest: BoxesPlan | None = None  # for the other nonzeros. A threshold of 1 leaves none

    @property
    def selection(self) -> Selection:
        return Selection(self.height, self.threshold, self.similar)

    @property
    def deterministic(self) -> bool:
        return self.rest is None or self.rest.deterministic

    @property
    def format(self) -> Hashable:
        return self.selection, self.depth, self.warps, self.stages, self.rest and self.rest.format

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        if objection := self.objection_to_itself(matrix.precision) or objection_to_gpu(hardware):
            return objection
        if (needed := launch.shared_bytes(self, self.panel)) > hardware.shared_bytes:
            return f"a block needs {needed:,} bytes of shared memory, and this GPU has {hardware.shared_bytes:,}"
        return self.rest.unsupported(matrix, hardware) if self.rest else None

    def objection_to_itself(self, precision: Precision) -> str | None:
        if objection := objection_to_precision(precision):
            return objection
        if self.height not in HEIGHTS:
            return "a strip has 16, 32 or 64 rows"
        if not 1 <= self.threshold <= self.height:
            return f"the threshold lies between 1 and a strip's {self.height} rows"
        if (self.threshold == 1) != (self.rest is None):
            return "a threshold above 1 needs a partition for CUDA cores, and a threshold of 1 leaves them nothing"
        if self.panel not in PANELS or self.panel * self.height > MOST_SUMS:
            return f"a panel has 8, 16, 32, 64 or 128 columns, and its product with the height is at most {MOST_SUMS}"
        if not (1 <= self.depth <= MOST_DEPTH and 1 <= self.stages <= MOST_STAGES):
            return f"a warp takes 1 to {MOST_DEPTH} fragments, in a ring of 1 to {MOST_STAGES} stages"
        if self.warps not in WARPS:
            return "a block has 1, 2, 4, 8 or 16 warps"
        if 32 * self.warps * launch.registers(self, self.panel) > launch.REGISTER_FILE:
            return f"the sums of {self.warps} warps do not fit a multiprocessor's registers"
        return None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return encoding.encoder(matrix, self)

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        return launch.source(self, precision, b, c)

    def second_source(
        self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware
    ) -> str | None:
        """That of the kernel on CUDA cores."""
        return boxes.source(self.rest, shape, precision, b, c, addend=True) if self.rest else None

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        return launch.program(self, encoding, b, c)

    def __str__(self) -> str:
        options = [f"panels of {self.panel}", f"depth {self.depth}", f"{self.warps} warps", f"{self.stages} stages"]
        strips = f"{self.name} ({', '.join(options)}): strips of {self.height}{' similar' * self.similar} rows"
        if self.rest is None:
            return f"{strips} on tensor cores"
        return f"{strips}, columns of {self.threshold} or more on tensor cores; the rest by {self.rest}"
