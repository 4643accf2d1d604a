"""How a problem can be dealt to blocks and warps, and a rough ranking of the ways."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from gsparse.ops.spmm.tiles.encoding import tile_counts
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.formats.format import TILE, UNIT
from gsparse.runtime.device import Hardware, View

if TYPE_CHECKING:
    from gsparse.ops.spmm.tiles.plan import TilesPlan

EXPAND_FROM = 256  # the columns from which cuBLAS may repay writing A out
MOST_WARPS = {8: 8, 12: 12, 16: 16, 32: 16}  # in a block, for each number of resident warps
LINE, BARRIER_BYTES, STRIPS_BYTES = 128, 8, 16


class Deal(NamedTuple):
    blocks: int  # for each panel
    panels: int
    row_blocks: int
    steps: int  # in a row block; each covers k_warps tiles


def always_expand_from(plan: "TilesPlan") -> int:
    """The columns from which it surely does. Sparse tensor cores do half the arithmetic, and so keep up for longer."""
    if plan.name != "tile_2_4":
        return 512
    return 768 if plan.quantize else 1280


def panel_for(columns: int) -> int:
    return next(panel for panel in (8, 16, 32, 64) if panel >= min(columns, 64))


def deal(plan: "TilesPlan", shape: tuple[int, int], columns: int, hardware: Hardware) -> Deal:
    row_tiles, k_tiles = tile_counts(shape)
    row_blocks, steps, panels = -(-row_tiles // plan.row_warps), -(-k_tiles // plan.k_warps), -(-columns // plan.panel)
    if plan.split:
        split = min(plan.split, steps)
        return Deal(row_blocks * split, panels, row_blocks, -(-steps // split) * split)
    blocks = min(max(plan.waves * hardware.multiprocessors // panels, 1), row_blocks * steps)
    return Deal(blocks, panels, row_blocks, steps)


def slot_bytes(largest_tile: int) -> int:
    """A tile begins within the first line, and a lane with no values left reads just past its end."""
    return -(-(LINE + largest_tile + UNIT) // LINE) * LINE


def reused_bytes(plan: "TilesPlan", largest_tile: int) -> int:
    """The shared memory in which the products run, and then the sums meet."""
    warps, b_tile = plan.row_warps * plan.k_warps, 2 * TILE * plan.panel
    per_warp = FORMATS[plan.name].workspace_bytes + plan.stages * slot_bytes(largest_tile)
    sums = 4 * TILE * (plan.panel + 4)
    return max(2 * plan.k_warps * b_tile + warps * per_warp, warps * sums)


def shared_bytes(plan: "TilesPlan", largest_tile: int) -> int:
    return reused_bytes(plan, largest_tile) + plan.row_warps * (
        STRIPS_BYTES + plan.k_warps * plan.stages * BARRIER_BYTES
    )


def fitted(plan: "TilesPlan", largest_tile: int, hardware: Hardware) -> "TilesPlan":
    """The plan with fewer stages, and then fewer warps, if its block would not fit. Its kernel stays the same."""
    while shared_bytes(plan, largest_tile) > hardware.shared_bytes and max(plan.stages, plan.k_warps) > 1:
        plan = replace(plan, stages=plan.stages - 1) if plan.stages > 1 else replace(plan, k_warps=plan.k_warps - 1)
    return plan


@lru_cache(maxsize=256)  # Layers of one shape ask alike at each new width.
def ranked(
    plan: "TilesPlan", shape: tuple[int, int], b: View, tile_bytes: int, hardware: Hardware
) -> list["TilesPlan"]:
    """Launches for the format of `plan`, the likeliest winner first."""
    costs: dict[tuple, tuple[float, TilesPlan]] = {}
    for each in _launches(replace(plan, panel=panel_for(b.columns), expand=False), b, hardware):
        blocks_at_once = _blocks_at_once(each, tile_bytes, hardware)
        if _blocks_at_once(lean := replace(each, stages=1), tile_bytes, hardware) > blocks_at_once:
            each, blocks_at_once = lean, _blocks_at_once(lean, tile_bytes, hardware)
        if blocks_at_once:
            each = each if each.split else replace(each, waves=min(blocks_at_once, 2))
            dealt = deal(each, shape, b.columns, hardware)
            key = each.row_warps, each.k_warps, each.resident, each.warpgroup, each.vector, dealt
            costs.setdefault(key, (_cost(each, dealt, blocks_at_once, hardware), each))
    return [each for _, each in sorted(costs.values(), key=lambda entry: entry[0])]


def _launches(plan: "TilesPlan", b: View, hardware: Hardware) -> Iterator["TilesPlan"]:
    for kernel in _kernels(replace(plan, stages=2, warpgroup=False, vector=False), b, hardware):
        sizes = {kernel.resident, kernel.resident // 2, 8, 4}
        for warps in sorted(size for size in sizes if size % kernel.row_warps == 0):
            for split in (1, 2, 4, 8, 0) if warps <= MOST_WARPS[kernel.resident] else ():
                # Clusters pay where the sums are many, and larger ones leave multiprocessors idle.
                cluster = plan.bulk and not hardware.emulated and plan.panel == 64 and split == 2
                yield replace(kernel, k_warps=warps // kernel.row_warps, split=split, cluster=cluster)


def _kernels(plan: "TilesPlan", b: View, hardware: Hardware) -> Iterator["TilesPlan"]:
    """The plans that differ in their code."""
    most_undone = {8: 6, 16: 6, 32: 5, 64: 0}[plan.panel]  # whose addresses fit in registers
    for row_warps in (1, 2, 4):
        resident = {8: 16, 16: 16, 32: 12, 64: 8}[plan.panel]
        kernel = replace(plan, row_warps=row_warps, resident=resident, undo=min(plan.undo, most_undone))
        yield kernel
        if plan.name == "tile_delta" and b.columns == 1 and row_warps < 4:
            yield replace(kernel, vector=True)
    row_major = b.row_stride != 1 and b.column_stride == 1
    if plan.bulk and plan.panel >= 32 and not (hardware.emulated or row_major):
        together = replace(plan, row_warps=4, warpgroup=True, undo=min(plan.undo, 4))
        if plan.name in ("tile_bitmap", "tile_delta"):
            yield replace(together, resident=16 if plan.panel == 32 else 8)
        if (plan.name, plan.panel) in (("tile_bitmap", 32), ("tile_delta", 64)):
            yield replace(together, resident=12, undo=0)


def _blocks_at_once(plan: "TilesPlan", tile_bytes: int, hardware: Hardware) -> int:
    by_memory = hardware.blocks_that_fit(shared_bytes(plan, tile_bytes))
    return min(plan.resident // (plan.row_warps * plan.k_warps), by_memory)


def _cost(plan: "TilesPlan", dealt: Deal, blocks_at_once: int, hardware: Hardware) -> float:
    """The busiest multiprocessor's work, in tiles. The constants fit timings on an H100; they only order the trials."""
    warps, blocks = plan.row_warps * plan.k_warps, -(-dealt.blocks * dealt.panels // hardware.multiprocessors)
    share = -(-dealt.row_blocks * dealt.steps // dealt.blocks)
    crowding = (16 / (min(blocks, blocks_at_once) * warps)) ** 0.32  # fewer warps hide less latency
    tile = (1 + plan.panel / plan.row_warps / 230 + 0.03 * (plan.row_warps > 1)) * (
        0.88 if plan.warpgroup or plan.vector else 1
    )
    sharers = dealt.blocks / dealt.row_blocks + (plan.split == 0)
    adding_up = (sharers > 1) * (40 + sharers * plan.row_warps * plan.panel / 16)
    return blocks * warps * (share * crowding * tile + 1.2) + adding_up
