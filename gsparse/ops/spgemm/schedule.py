"""All that a plan and the operands' sizes decide about a product, worked out once."""

from functools import lru_cache

from gsparse.core.errors import OutOfMemoryError
from gsparse.ops.spgemm.launch import MOST_TILES, STEP_PARAMS, STEP_THREADS, Kernels, Launch
from gsparse.ops.spgemm.plan import Sizes

MOST_NARROW_ENTRIES = 2**31 - 1  # a larger result gets 64-bit indices
_pack_step = STEP_PARAMS.packer("size", "row_blocks", "tells_host")


class Schedule:
    def __init__(self, kernels: Kernels, sizes: Sizes) -> None:
        self.kernels, self.sizes = kernels, sizes
        rows, plan = sizes.rows, kernels.plan
        self.workspace_words = kernels.row_words * rows + 2 * MOST_TILES
        self.panel_values = rows * plan.parts * sizes.width if plan.panel else 0

        tile = STEP_THREADS * (rows // (STEP_THREADS * MOST_TILES) + 1)
        self.survey = self._survey(tells_host=True)
        self.regroup = (
            kernels.regroup.launcher(-(-rows // tile), False),
            _pack_step(tile, 0, 1) + kernels.filling_limits,
        )
        counts = [each.blind_launch(rows, kernels.overlap and order > 0) for order, each in enumerate(kernels.blind)]
        self.blind = [self._survey(tells_host=False), *counts, self.regroup] if counts else []

    def too_large(self, entries: int, bound: str = "") -> OutOfMemoryError:
        index_bytes = 8 if entries > MOST_NARROW_ENTRIES else self.kernels.index.itemsize
        needed = entries * (index_bytes + self.kernels.precision.itemsize) + (self.sizes.rows + 1) * index_bytes
        return OutOfMemoryError(
            f"the product has {bound}{entries:,} entries and needs {bound}{needed:,} bytes, "
            f"more than is free of the device's {self.kernels.capacity:,}; multiply fewer rows of A at a time"
        )

    def _survey(self, tells_host: bool) -> Launch:
        kernels, (rows, inner, _, a_entries, b_entries) = self.kernels, self.sizes
        most_blocks = 16 * kernels.device.hardware.multiprocessors
        lanes = min(1 << (a_entries // (4 * rows + 1)).bit_length(), 32)  # for about four entries each
        if lanes > 1 and rows * lanes > most_blocks * STEP_THREADS // 4:  # more than the GPU holds at once
            lanes //= 2
        row_blocks = 0 if kernels.plan.panel else min(rows * lanes // STEP_THREADS + 1, most_blocks)
        checking_blocks = min(max(a_entries, b_entries, rows, inner) // (8 * STEP_THREADS) + 1, most_blocks)
        launcher = kernels.survey.launcher(row_blocks + checking_blocks, False)
        return launcher, _pack_step(lanes, row_blocks, tells_host) + kernels.counting_limits


schedule_of = lru_cache(1024)(Schedule)
