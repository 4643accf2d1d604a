"""A tiles plan: a format, which decides the encoding, and a launch, which does not."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.matrices.quantisation import parse_quantisation
from gsparse.ops.spmm.family import Encoding
from gsparse.ops.spmm.program import Program
from gsparse.ops.spmm.tensor_cores import objection_to_gpu, objection_to_precision
from gsparse.ops.spmm.tiles import launch, schedules
from gsparse.ops.spmm.tiles.encoding import encode, tile_counts
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.formats.format import TILE
from gsparse.ops.spmm.tiles.formats.quantised import QUANTISED_FORMATS, QuantisedFormat
from gsparse.ops.spmm.tiles.structure import structure_of
from gsparse.runtime import cublas
from gsparse.runtime.device import Hardware, View

MOST_TILES = 2**20  # 2^32 weights: every weight is visited, whether it is zero or not


@dataclass(frozen=True)
class TilesPlan:
    name: str  # the format
    panel: int = 8  # the columns of B that a block takes
    row_warps: int = 1  # a block's warps on different rows, which share B
    k_warps: int = 4  # and those that split K
    split: int = 1  # the blocks that split K; 0 deals the steps of all rows evenly to `waves` blocks a multiprocessor
    waves: int = 1
    stages: int = 2  # tiles in each warp's ring
    resident: int = 16  # the warps that a multiprocessor should hold, which sets the budget of registers
    bulk: bool = False  # tiles arrive by bulk copies (sm_90), not by the 16-byte copies of every GPU since sm_80
    undo: int = 0  # tile_delta takes back this many rounds of writes; it clears a fuller tile instead
    cluster: bool = False  # the blocks that split K form a cluster (sm_90), and need no scratch memory
    warpgroup: bool = False  # four row warps multiply together and in the background (sm_90), unless B is row-major
    vector: bool = False  # tile_delta multiplies a single column on CUDA cores
    expand: bool = False  # write A out dense and call cuBLAS, which pays for very wide B
    quantize: str = ""  # the name of the weights' quantisation, which is part of the format

    @property
    def format(self) -> Hashable:
        return (self.name, self.quantize) if self.quantize else self.name

    @property
    def quantised(self) -> QuantisedFormat | None:
        return QUANTISED_FORMATS[self.name](parse_quantisation(self.quantize)) if self.quantize else None

    @property
    def deterministic(self) -> bool:
        return True

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        return self._objection_to_itself() or self._objection_to(hardware) or self._objection_to_pattern(matrix)

    def _objection_to_itself(self) -> str | None:
        if self.name not in FORMATS:
            return f"the formats are {', '.join(FORMATS)}"
        if self.quantize and self.name not in QUANTISED_FORMATS:
            return f"only {' and '.join(QUANTISED_FORMATS)} hold quantised weights"
        if self.panel not in (8, 16, 32, 64):
            return "a panel has 8, 16, 32 or 64 columns"
        if self.resident not in schedules.MOST_WARPS:
            return f"the resident warps number one of {list(schedules.MOST_WARPS)}"
        most = schedules.MOST_WARPS[self.resident]
        if self.row_warps not in (1, 2, 4) or not 1 <= self.row_warps * self.k_warps <= most:
            return f"a block has 1, 2 or 4 row warps, and at most {most} warps"
        if self.warpgroup and (self.row_warps != 4 or self.name not in ("tile_bitmap", "tile_delta")):
            return "warpgroup products take four row warps, and tile_bitmap or tile_delta"
        if self.vector and (self.name != "tile_delta" or self.warpgroup or self.panel != 8):
            return "the path for vectors takes tile_delta, a panel of 8, and no warpgroup products"
        if self.cluster and not 2 <= self.split <= 8:
            return "a cluster has 2 to 8 blocks, as `split` says"
        if not (0 <= self.split <= 64 and 1 <= self.waves <= 8 and 1 <= self.stages <= 8 and 0 <= self.undo <= 8):
            return "split, waves, stages or undo is out of range"
        return None

    def _objection_to(self, hardware: Hardware) -> str | None:
        if objection := objection_to_gpu(hardware):
            return objection
        if (self.bulk or self.cluster or self.warpgroup) and hardware.arch != 90:
            return "bulk copies, clusters and warpgroup products need sm_90"
        if (self.cluster or self.warpgroup or self.expand) and hardware.emulated:
            return "the emulator has no clusters, warpgroup products or cuBLAS"
        return None

    def _objection_to_pattern(self, matrix: Csr) -> str | None:
        row_tiles, k_tiles = tile_counts(matrix.shape)
        if objection := objection_to_precision(matrix.precision):
            return objection
        if self.quantize != matrix.quantize:
            return f"it is for {self.quantize or 'unquantised'} weights, not {matrix.quantize or 'unquantised'} ones"
        if row_tiles * k_tiles > MOST_TILES:
            return f"it has {row_tiles * k_tiles:,} tiles of 64x64, and the limit is {MOST_TILES:,}"
        if self.name == "tile_2_4" and (crowded := structure_of(matrix).crowded_group):
            row, column = crowded
            return f"it is not 2:4: row {row} has more than two nonzeros in columns {column} to {column + 3}"
        return None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return lambda values: encode(replace(matrix, values=values), self.name)

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        return launch.source(self.serving(shape, b, c, hardware), precision, b, c)

    def second_source(
        self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware
    ) -> str | None:
        """Returns the source of the kernel that follows cuBLAS, if the call uses that."""
        return launch.recomputing_source(self, precision) if self.serving(shape, b, c, hardware).expand else None

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        plan = self.serving(encoding.shape, b, c, hardware)
        return launch.program(plan, encoding, b, c, hardware, dependent_launch and hardware.arch >= 90)

    def serving(self, shape: tuple[int, int], b: View, c: View, hardware: Hardware) -> "TilesPlan":
        """This plan, or for a width far from its own, the likeliest launch for that width on the same encoding."""
        wide = b.columns >= (schedules.EXPAND_FROM if self.expand else schedules.always_expand_from(self))
        if wide and min(shape) > 0 and not hardware.emulated and cublas.accepts(b) and cublas.accepts(c):
            return replace(self, expand=True)
        if self.panel == schedules.panel_for(b.columns) and not self.expand:
            return self
        typical_tile = 1536 if self.name == "tile_delta" else 4608
        if quantised := self.quantised:
            typical_tile = quantised.tile_bytes(TILE**2 // 2)
        return schedules.ranked(self, shape, b._replace(pointer=0), typical_tile, hardware)[0]

    def __str__(self) -> str:
        copies = "bulk copies" if self.bulk else "async copies"
        name = f"{self.name} {self.quantize}".rstrip()
        if self.expand:
            return f"{name} ({copies}): expanded for cuBLAS"
        options = [f"panels of {self.panel}", f"{self.stages} stages", copies, f"{self.resident} resident warps"]
        options += [f"undo {self.undo}"] * bool(self.undo)
        options += ["warpgroup products"] * self.warpgroup + ["vector"] * self.vector
        blocks = f"{'cluster' if self.cluster else 'split'} {self.split}" if self.split else f"stream-K x{self.waves}"
        return f"{name} ({', '.join(options)}): {self.row_warps}x{self.k_warps} warps, {blocks}"
