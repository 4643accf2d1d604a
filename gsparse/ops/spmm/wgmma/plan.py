"""A wgmma plan, and which plans are legal."""

from dataclasses import dataclass
from typing import Any

from gsparse.core.precision import Precision
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.program import Program
from gsparse.ops.spmm.tiles.formats import TILE
from gsparse.ops.spmm.wgmma import config
from gsparse.ops.spmm.wgmma.config import WgmmaConfig
from gsparse.ops.spmm.wgmma.launch import build_program, render_source, rounding_for
from gsparse.runtime.device import Hardware, View
from gsparse.runtime.nvcc import has_sparse_wgmma

# These are the formats that have a decoder, each with the bytes of a tile that has no zeros.
FULL_TILE_BYTES = {"tile_bitmap": 8704, "tile_delta": 11296, "tile_2_4": 4608}
CHOICES = {
    "panel": (32, 64, 128, 192, 256),
    "consumers": (2, 3, 4),
    "k_groups": (1, 2, 3, 4),
    "tiles": (1, 2),
    "depth": (1, 2),
    "cluster": (1, 2, 4),
    "multicast": (1, 2),
    "resident": (1, 2),
    "split": range(65),
    "undo": range(9),
}


@dataclass(frozen=True)
class WgmmaPlan(WgmmaConfig):
    """A format of tiles, which decides the encoding, and a launch, which does not."""

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        return self._why_illegal() or self.unsupported_matrix(matrix) or self.unsupported_on(hardware)

    def _why_illegal(self) -> str | None:
        if self.name not in FULL_TILE_BYTES:
            return f"wgmma takes the formats {', '.join(FULL_TILE_BYTES)}"
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                return f"{name} is out of range"
        if self.consumers % self.k_groups or self.scattering_warps % self.slots:
            return "k_groups must divide the consumers, and a stage's tiles the warps that scatter tile_delta"
        if self.depth * self.operand_bytes < 2:
            return "FP8 tensor cores take two tiles along K in each step"
        return None

    def unsupported_on(self, hardware: Hardware) -> str | None:
        """Return why a legal plan does not fit this GPU. It must fit whatever the matrix holds."""
        if hardware.arch != 90:
            return "wgmma needs sm_90"
        if self.name == "tile_2_4" and not (hardware.emulated or has_sparse_wgmma()):
            return "wgmma on 2:4 weights needs nvcc 12.2 or later"
        registers = config.divide_registers(self)
        instruction = config.OTHER_REGISTERS + self.panel // 2 // config.instructions_per_product(self) + 4
        if config.needed_registers(self) > registers.consumer or instruction > registers.launch:
            return "its sums do not fit the registers"
        if registers.consumer < registers.launch or registers.producer > registers.launch:
            return "its warpgroups leave no registers to hand to the consumers"
        full_tile = self.quantised.tile_bytes(TILE**2) if self.quantised else FULL_TILE_BYTES[self.name]
        has_stages = config.stages_that_fit(self, full_tile, hardware) >= max(self.scattering_warps // self.slots, 2)
        if not has_stages or (self.sharers > 1 and config.sums_bytes(self) > config.room_for_ring(self, hardware)):
            return "its stages or its sums do not fit shared memory"
        return None

    def sources(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> list[str]:
        main, rounding = render_source(self, precision, b, c), rounding_for(self, b, precision)
        return [main, rounding.source] if rounding else [main]

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        return build_program(self, encoding, b, c, hardware, dependent_launch)

    def __str__(self) -> str:
        options = ["wgmma", f"panels of {self.panel}", f"{self.tiles}x{self.depth} tiles a step"]
        options += ["multicast"] * (self.multicast > 1) + [f"{self.resident} resident blocks"] * (self.resident > 1)
        options += [f"undo {self.undo}"] * bool(self.undo)
        blocks = f"cluster {self.cluster}" if self.sharers > 1 else f"split {self.split}" if self.split else "stream-K"
        groups = f"{self.consumers // self.k_groups}x{self.k_groups} warpgroups"
        return f"{f'{self.name} {self.quantize}'.rstrip()} ({', '.join(options)}): {groups}, {blocks}"
