"""A boxes plan: parts that run in one launch, a division of B, and a layout. This module says which are legal."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import Encoding
from gsparse.ops.spmm.boxes import bundles, encoding, launch
from gsparse.ops.spmm.boxes.parts import BoxesConfig, Cut, Part
from gsparse.ops.spmm.program import Program
from gsparse.runtime.device import Hardware, View

MAX_PARTS = 16
MAX_SUM_BYTES = 256  # A lane's sums must fit its registers.

# These are the seven strategies of GeneralSparse.
NAMED = {
    "thread_total": Part((Cut("thread", "rows", 1),), sort=True),
    "thread_bitmap": Part((Cut("thread", "nonzeros", 32),)),
    "warp_total": Part((Cut("warp", "rows", 1),)),
    "warp_bitmap": Part((Cut("thread", "runs", 64),), join="warp"),
    "warp_segment": Part((Cut("thread", "nonzeros", 32),), join="warp"),
    "block_total": Part((Cut("block", "rows", 1),)),
    "block_bitmap": Part((Cut("thread", "runs", 64),), join="block"),
}

# These are the steps of an ablation. Each adds to the one before.
STAGES = ("block_total", "named", "partitions", "levels", "layout", "everything")


@dataclass(frozen=True)
class BoxesPlan(BoxesConfig):
    """A plan for the kernel on CUDA cores."""

    @property
    def deterministic(self) -> bool:
        return not self.atomic

    @property
    def format(self) -> Hashable:
        return replace(self, name="", vector=1, vectors=1, stream_a=False, stream_c=False, atomic=False)

    @property
    def stage(self) -> str:
        """The first of the ablation's STAGES that contains this plan."""
        if self.name in NAMED:
            return "block_total" if self.name == "block_total" else "named"
        if self.bundle > 1:
            return "everything"
        plain = BoxesPlan(self.name, tuple(replace(part, sort=False, load=4) for part in self.parts), 1, 1)
        if replace(self, lanes=1, vector=1) != plain:
            return "layout"
        one_level = len(self.parts) == len(self.parts[0].reductions(self.geometry)) == 1
        return "partitions" if one_level else "levels"

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        return self.why_illegal(matrix.precision) or self._unsupported_on(matrix, hardware)

    def why_illegal(self, precision: Precision) -> str | None:
        """Return why the plan is illegal in this precision on any matrix and GPU, or None if it is legal."""
        if self.lanes not in (1, 2, 4, 8, 16, 32):
            return "the lanes that share a nonzero number 1, 2, 4, 8, 16 or 32"
        if self.vector not in (1, 2, 4, 8) or self.vector * precision.itemsize > 16:
            return "a lane loads 1, 2, 4 or 8 columns at once, in at most 16 bytes"
        if self.vectors not in (1, 2, 4):
            return "a lane has 1, 2 or 4 vectors"
        if self.bundle not in bundles.SIZES:
            return "a bundle has 1, 2, 4 or 8 rows"
        if launch.accumulator_bytes_per_lane(self, precision) > MAX_SUM_BYTES:
            return f"a lane's sums, for each row of a bundle and each of its columns, may take {MAX_SUM_BYTES} bytes"
        if self.block_size not in (32, 64, 128, 256, 512, 1024):
            return "a block has 32, 64, 128, 256, 512 or 1024 threads"
        if not 1 <= self.growth <= 4:
            return "the cap on growth lies between 1 and 4"
        if not 1 <= len(self.parts) <= MAX_PARTS:
            return f"a plan has 1 to {MAX_PARTS} parts"
        if reason := next(filter(None, map(Part.unsupported, self.parts)), None):
            return reason
        if (self.parts[-1].longest, self.parts[-1].until) != (None, None):
            return "the last part must take all rows that are left"
        if any(earlier.covers(later) for earlier, later in combinations(self.parts, 2)):
            return "the bounds of the parts must rise, or a part would get no rows"
        if self.relative and any(part.scheme(self.geometry).multirow for part in self.parts):
            return "relative columns need boxes within one row"
        return None

    def _unsupported_on(self, matrix: Csr, hardware: Hardware) -> str | None:
        if self.relative and (span := bundles.bundle_stats(matrix, self.bundle, self.similar).widest_span) >= 0xFFFF:
            return f"relative columns take 16 bits, and a row's columns lie {span:,} apart"
        if (needed := launch.shared_bytes(self, matrix.precision)) > hardware.shared_bytes:
            return f"a block needs {needed:,} bytes of shared memory, and this GPU has {hardware.shared_bytes:,}"
        if (needed := launch.registers(self, matrix.precision)) > launch.max_registers(self):
            return f"a thread needs about {needed} registers, and can have {launch.max_registers(self)} in such a block"
        return None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return encoding.encoder(matrix, self)

    def sources(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> list[str]:
        return [launch.source(self, shape, precision, b, c)]

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        return launch.program(self, encoding, b, c)

    def __str__(self) -> str:
        loads = "/".join(str(load) for load in sorted({part.load for part in self.parts}))
        columns = f"{self.lanes}x{self.vector}" + f"x{self.vectors}" * (self.vectors > 1)
        options = {
            f"{columns} columns, loads of {loads}, blocks of {self.block_size}": True,
            f"bundles of {self.bundle}": self.bundle > 1,
            "sorted by shared columns": self.similar,
            f"growth to {self.growth:g}": self.growth > 1,
            "not interleaved": not self.interleave,
            "wide columns": not self.narrow,
            "relative columns": self.relative,
            "offset arithmetic": self.arithmetic,
            "A streamed": self.stream_a,
            "C streamed": self.stream_c,
            "atomic": self.atomic,
        }
        parts = "; ".join(part.described(self.geometry) for part in self.parts)
        return f"{self.name} ({', '.join(text for text, applies in options.items() if applies)}): {parts}"
