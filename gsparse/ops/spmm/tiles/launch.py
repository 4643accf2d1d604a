"""From a plan and a call's operands to its kernel's source and launch."""

import struct
from typing import TYPE_CHECKING, NamedTuple

from gsparse.core.precision import Precision
from gsparse.ops.rendering import render
from gsparse.ops.spmm.dense_product import SQUARE, with_recomputation
from gsparse.ops.spmm.family import Operands, Program, kernel_step
from gsparse.ops.spmm.tiles.encoding import TilesEncoding, tile_counts
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.formats.format import TILE, UNIT
from gsparse.ops.spmm.tiles.schedules import (
    BARRIER_BYTES,
    MOST_WARPS,
    STRIPS_BYTES,
    deal,
    fitted,
    reused_bytes,
    shared_bytes,
    slot_bytes,
)
from gsparse.runtime import cublas
from gsparse.runtime.device import Device, Hardware, Shape, View, address_of
from gsparse.runtime.memory import Need

if TYPE_CHECKING:
    from gsparse.ops.spmm.tiles.plan import TilesPlan

EXPANDING_WARPS, EXPANDED_TILES, EXPANDING_STAGES = 4, 4, 2


class Schedule(NamedTuple):
    """The fields of `struct Params` that say who does what."""

    panels: int
    cluster: int
    steps: int
    share: int
    longer: int
    k_warps: int
    stages: int
    reused_bytes: int = 0


def source(plan: "TilesPlan", precision: Precision, b: View, c: View, template: str = "tiles/kernel.cu.j2") -> str:
    context = {"plan": plan, "precision": precision, "format": FORMATS[plan.name], "quantised": plan.quantised}
    if plan.expand:
        return render(
            "tiles/expand.cu.j2",
            **context,
            panel=TILE,
            row_warps=1,
            warpgroup=False,
            vector=False,
            b_access="by_column",
            threads=32 * EXPANDING_WARPS,
            workspace_bytes=cublas.WORKSPACE_BYTES,
        )
    return render(
        template,
        **context,
        panel=plan.panel,
        row_warps=plan.row_warps,
        b_access=_access(b),
        vector=plan.vector and b.columns == 1,
        warpgroup=plan.warpgroup and _access(b) != "by_row",
        c_by_column=_by_column(c),
        whole_quads=_whole_quads(c),
        most_threads=32 * MOST_WARPS[plan.resident],
    )


def recomputing_source(plan: "TilesPlan", precision: Precision) -> str:
    """Returns the source of the kernel that follows cuBLAS."""
    context = {"plan": plan, "precision": precision, "format": FORMATS[plan.name], "quantised": plan.quantised}
    return render("tiles/recompute.cu.j2", **context, threads=SQUARE, workspace_bytes=cublas.WORKSPACE_BYTES)


def program(plan: "TilesPlan", encoding: TilesEncoding, b: View, c: View, device: Device, dependent: bool) -> Program:
    if plan.expand:
        return _expanding_program(plan, encoding, b, c, device, dependent)
    shape, rest, need = arranged(plan, encoding, b, c, device.hardware, dependent)
    return Program([kernel_step(device, source(plan, encoding.precision, b, c), shape, encoding.precision, rest)], need)


def arranged(
    plan: "TilesPlan", encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> tuple[Shape, bytes, Need]:
    """The launch, its parameters after the operands, and its scratch memory."""
    plan = fitted(plan, encoding.largest_tile, hardware)
    blocks, panels, row_blocks, steps = deal(plan, encoding.shape, b.columns, hardware)
    cluster = blocks // row_blocks if plan.cluster else 1
    share, longer = divmod(row_blocks * steps, blocks)
    reused = reused_bytes(plan, encoding.largest_tile)
    schedule = Schedule(panels, cluster, steps, share, longer, plan.k_warps, plan.stages, reused)

    threads = 32 * plan.row_warps * plan.k_warps
    shape = Shape((blocks * panels, 1, 1), threads, shared_bytes(plan, encoding.largest_tile), dependent, cluster)
    rest = _parameters(encoding, b, c, schedule)
    if plan.cluster or (longer == 0 and share % steps == 0):  # no sum goes through memory
        return shape, rest, Need()
    tickets, mailboxes = -(-blocks * panels // 4) * 4, (blocks + row_blocks) * panels  # both start as zeros
    return shape, rest, Need(counters=tickets + mailboxes * plan.row_warps * TILE * plan.panel)


def _expanding_program(
    plan: "TilesPlan", encoding: TilesEncoding, b: View, c: View, device: Device, dependent: bool
) -> Program:
    (row_tiles, k_tiles), precision = tile_counts(encoding.shape), encoding.precision
    fixed = 8192 + EXPANDING_WARPS * (2048 + FORMATS[plan.name].workspace_bytes)
    per_stage = EXPANDING_WARPS * (slot_bytes(encoding.largest_tile) + BARRIER_BYTES)
    stages = min(EXPANDING_STAGES, (device.hardware.shared_bytes - fixed) // per_stage)
    blocks = -(-row_tiles * k_tiles // (EXPANDING_WARPS * EXPANDED_TILES))
    shape = Shape((blocks, 1, 1), 32 * EXPANDING_WARPS, fixed + stages * per_stage, dependent)
    rest = _parameters(encoding, b, c, Schedule(1, 1, 1, EXPANDED_TILES, 0, 1, stages))
    expand = kernel_step(device, source(plan, precision, b, c), shape, precision, rest)
    dense_bytes = 2 * row_tiles * k_tiles * TILE * TILE

    def multiply(call: Operands, stream: int) -> None:
        a = View(call.scratch, *encoding.shape, k_tiles * TILE, 1)
        operands = a, b._replace(pointer=call.b), c._replace(pointer=call.c)
        workspace, beta = call.scratch + dense_bytes, 1.0 if call.bias else call.beta
        with device.active():
            cublas.gemm(*operands, precision.name, stream, workspace, cublas.WORKSPACE_BYTES, call.alpha, beta)

    last = recomputing_source(plan, precision)
    return with_recomputation([expand, multiply], last, rest, dense_bytes, c, precision, device)


def _parameters(encoding: TilesEncoding, b: View, c: View, schedule: Schedule) -> bytes:
    """`struct Params` after its operands."""
    (row_tiles, k_tiles), tiles = tile_counts(encoding.shape), address_of(encoding.data)
    pointers = tiles, tiles + encoding.tile_bytes, tiles + encoding.tile_bytes + row_tiles * STRIPS_BYTES
    sizes = *encoding.shape, b.columns, row_tiles, k_tiles, slot_bytes(encoding.largest_tile)
    divisors = [word for value in (*schedule[:4], schedule.share + 1) for word in _divisor(value)]
    return struct.pack("3Q4q26I", *pointers, *b[3:], *c[3:], *sizes, *divisors, *schedule[4:], encoding.has_fillers)


def _divisor(value: int) -> tuple[int, int, int]:
    """A `struct Divisor`."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(2**shift) // value), shift


def _by_column(view: View) -> bool:
    return view.columns == 1 or abs(view.row_stride) < abs(view.column_stride)


def _whole_quads(c: View) -> bool:
    """Whether all of C can be written four neighbours at a time."""
    if _by_column(c):
        length, along, across = c.rows, c.row_stride, c.column_stride * (c.columns > 1)
    else:
        length, along, across = c.columns, c.column_stride, c.row_stride
    return along == 1 and length % 4 == across % 4 == c.pointer % 8 == 0


def _access(b: View) -> str:
    """Which way 16 bytes of B can be copied at once."""
    if b.pointer % UNIT == 0 and b.row_stride == 1 and (b.columns == 1 or b.column_stride % 8 == 0):
        return "by_column"
    if b.pointer % UNIT == 0 and b.column_stride == 1 and b.row_stride % 8 == b.columns % 8 == 0:
        return "by_row"
    return "by_element"
