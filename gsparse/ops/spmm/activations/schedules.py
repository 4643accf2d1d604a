"""How a product is shared out among blocks and warps, and which ways are likeliest to be fast."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from gsparse.runtime.device import Hardware

PANELS, ROWS, WARPS, STAGES = (1, 2, 4, 8, 16), (64, 128, 256), (4, 8), (2, 3)
SPLITS = (1, 2, 3, 4, 6, 8)
STEP, GROUP = 16, 8  # the columns of A that a warp multiplies at once, and the rows of B that a thread loads at once
USUAL_SPARSITY = 0.75  # of B, where none is stated
FIXED_MICROSECONDS = 3  # to start, select, wait for the first weights and add up
RESIDENT_WARPS = 16  # that registers leave room for
ENOUGH_BYTES = 32 * 1024  # on their way to a multiprocessor, to hide the memory's latency


@dataclass(frozen=True)
class Schedule:
    panel: int = 1  # the columns of B that a block takes
    rows: int = 64  # and the rows of A
    warps: int = 8
    stages: int = 2  # the steps that a warp has on their way
    split: int = 1  # the blocks that split K, unless their slices would be too long

    @property
    def groups(self) -> int:
        """Those of a thread: one word has a bit for each of their rows, and 64 registers hold their entries."""
        return min(4, 16 // self.panel)

    def parts(self, depth: int) -> int:
        return max(self.split, -(-depth // (32 * self.warps * self.groups * GROUP)))

    def slice(self, depth: int) -> int:
        return -(-depth // (self.parts(depth) * GROUP)) * GROUP

    def shared_bytes(self, depth: int) -> int:
        ring = self.stages * STEP * (2 * self.rows + 16)
        return self.warps * (ring + 4) + 2 * self.slice(depth) + 2 * self.panel * (self.slice(depth) + GROUP)

    def unsupported(self, depth: int, hardware: Hardware) -> str | None:
        if self.panel not in PANELS or self.rows not in ROWS or self.warps not in WARPS or self.stages not in STAGES:
            return "its panel, rows, warps or stages are out of range"
        if self.split not in SPLITS:
            return f"the blocks that split K number one of {list(SPLITS)}"
        if self.shared_bytes(depth) > hardware.shared_bytes:
            return f"it needs {self.shared_bytes(depth):,} bytes of shared memory, more than this GPU has"
        return None

    def __str__(self) -> str:
        return f"panels of {self.panel}, {self.rows} rows, {self.warps} warps, {self.stages} stages, split {self.split}"


def panel_for(columns: int) -> int:
    return next((panel for panel in PANELS if panel >= columns), PANELS[-1])


@lru_cache(maxsize=256)  # Layers of one shape ask alike at each new width.
def ranked(shape: tuple[int, int], columns: int, hardware: Hardware) -> list[Schedule]:
    """The legal schedules, the likeliest winner first."""
    schedules = (Schedule(panel_for(columns), *options) for options in product(ROWS, WARPS, STAGES, SPLITS))
    distinct = {replace(each, split=each.parts(shape[1])): each for each in schedules}.values()
    legal = [each for each in distinct if not each.unsupported(shape[1], hardware)]
    return sorted(legal, key=lambda each: waste(each, shape, hardware))


def waste(schedule: Schedule, shape: tuple[int, int], hardware: Hardware) -> float:
    """Roughly the share of time that it wastes. The weights come from a sweep over the weights suite on an H100."""
    (rows, depth), parts = shape, schedule.parts(shape[1])
    share = 1 - USUAL_SPARSITY
    blocks = rows / schedule.rows * parts / hardware.multiprocessors
    resident = min(hardware.blocks_that_fit(schedule.shared_bytes(depth)), RESIDENT_WARPS // schedule.warps)
    columns_on_their_way = min(schedule.warps * schedule.stages * STEP, share * depth / parts)
    bytes_on_their_way = min(blocks, resident) * columns_on_their_way * 2 * schedule.rows
    microseconds = FIXED_MICROSECONDS + share * 2 * rows * depth / hardware.memory_bandwidth
    return (
        0.3 / microseconds * (parts > 1)  # the sums of blocks meet in memory
        + 0.01 * math.log2(parts)
        + 0.04 * (blocks > resident)
        + 0.05 * math.log2(max(ENOUGH_BYTES / (bytes_on_their_way + 1), 1))
        + 0.01 * schedule.stages
        + 0.001 * schedule.rows / ROWS[0]
    )
