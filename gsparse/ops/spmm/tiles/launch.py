"""Turns a tiles plan and a call's operands into the kernels' sources and launches."""

from typing import TYPE_CHECKING, Any, NamedTuple

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.ops.spmm.program import (
    OPERANDS,
    RECOMPUTED_SQUARE,
    STRIDES,
    Gemm,
    Program,
    dense_program,
    recompute_config,
    render,
    stride_values,
)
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
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.memory import ScratchSize

if TYPE_CHECKING:
    from gsparse.ops.spmm.tiles.plan import TilesPlan

EXPANDING_WARPS, EXPANDED_TILES, EXPANDING_STAGES = 4, 4, 2

_DIVISOR = Struct("Divisor", Field("u32", "value, reciprocal, shift", "the quotient is exact below 2^31"))
PARAMS = Struct(
    "Params",
    Field(OPERANDS, "call"),
    Field("const uint4*", "tiles", "one row of tiles after another"),
    Field("const Strips*", "strips", "the strips of each row of tiles"),
    Field("const u32*", "offsets", "where each tile begins, and where the last ends"),
    STRIDES,
    Field("u32", "rows, depth, columns", "M, K and N"),
    Field("u32", "row_tiles, k_tiles"),
    Field("u32", "slot_bytes", "the shared memory of one stage of a warp's pipeline"),
    Field(_DIVISOR, "panels"),
    Field(_DIVISOR, "cluster", "the blocks in a cluster, which share one row block"),
    Field(_DIVISOR, "steps", "the steps in a row of tiles; each covers k_warps tiles"),
    Field(_DIVISOR, "share, more", "a block takes `share` steps, and the first `longer` blocks one more"),
    Field("u32", "longer, k_warps, stages"),
    Field("u32", "reused_bytes", "the shared memory that the sums overwrite"),
    Field("u32", "has_fillers", "whether the fillers' masks follow the offsets"),
)


class Schedule(NamedTuple):
    """The members of `struct Params` that divide the work among blocks and warps."""

    panels: int
    cluster: int
    steps: int
    share: int
    longer: int
    k_warps: int
    stages: int
    reused_bytes: int = 0


def source(
    plan: "TilesPlan", precision: Precision, b: View, c: View, template: str = "tiles/kernel.cu.j2", **extra: object
) -> str:
    """Return the source of a plan's main kernel. `template` may extend that kernel, and gets `extra` too."""
    context = _context(plan, precision) | extra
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
        b_access=_copy_direction(b),
        vector=plan.vector and b.columns == 1,
        warpgroup=plan.warpgroup and _copy_direction(b) != "by_row",
        c_by_column=_is_column_major(c),
        whole_quads=_has_whole_quads(c),
        max_threads=32 * MOST_WARPS[plan.resident],
    )


def recomputing_source(plan: "TilesPlan", precision: Precision) -> str:
    """Return the source of the kernel that follows cuBLAS, and recomputes what it left Inf or NaN."""
    context = _context(plan, precision)
    return render("tiles/recompute.cu.j2", **context, threads=RECOMPUTED_SQUARE, workspace_bytes=cublas.WORKSPACE_BYTES)


def _context(plan: "TilesPlan", precision: Precision) -> dict[str, object]:
    return {
        "params": PARAMS,
        "plan": plan,
        "precision": precision,
        "format": FORMATS[plan.name],
        "quantised": plan.quantised,
    }


def program(
    plan: "TilesPlan", encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> Program:
    if plan.expand:
        return _expanding_program(plan, encoding, b, c, hardware, dependent)
    config, values, scratch = configure(plan, encoding, b, c, hardware, dependent)
    return Program([Launch(source(plan, encoding.precision, b, c), config, PARAMS, values)], scratch)


def configure(
    plan: "TilesPlan", encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> tuple[LaunchConfig, dict[str, Any], ScratchSize]:
    """Return the kernel's launch configuration, its parameters except the operands, and its scratch memory."""
    plan = fitted(plan, encoding.largest_tile, hardware)
    blocks, panels, row_blocks, steps = deal(plan, encoding.shape, b.columns, hardware)
    cluster = blocks // row_blocks if plan.cluster else 1
    share, longer = divmod(row_blocks * steps, blocks)
    reused = reused_bytes(plan, encoding.largest_tile)
    schedule = Schedule(panels, cluster, steps, share, longer, plan.k_warps, plan.stages, reused)

    threads = 32 * plan.row_warps * plan.k_warps
    config = LaunchConfig(
        (blocks * panels, 1, 1), threads, shared_bytes(plan, encoding.largest_tile), dependent, cluster
    )
    values = _parameters(encoding, b, c, schedule)
    if plan.cluster or (longer == 0 and share % steps == 0):  # No block shares its rows.
        return config, values, ScratchSize()
    semaphores, partials = -(-blocks * panels // 4) * 4, (blocks + row_blocks) * panels  # Both start as zeros.
    return config, values, ScratchSize(counters=semaphores + partials * plan.row_warps * TILE * plan.panel)


def _expanding_program(
    plan: "TilesPlan", encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> Program:
    """Return the steps that write A out dense, multiply with cuBLAS, and repair what is not finite."""
    (row_tiles, k_tiles), precision = tile_counts(encoding.shape), encoding.precision
    fixed = 8192 + EXPANDING_WARPS * (2048 + FORMATS[plan.name].workspace_bytes)
    per_stage = EXPANDING_WARPS * (slot_bytes(encoding.largest_tile) + BARRIER_BYTES)
    stages = min(EXPANDING_STAGES, (hardware.shared_bytes - fixed) // per_stage)
    blocks = -(-row_tiles * k_tiles // (EXPANDING_WARPS * EXPANDED_TILES))
    config = LaunchConfig((blocks, 1, 1), 32 * EXPANDING_WARPS, fixed + stages * per_stage, dependent)
    values = _parameters(encoding, b, c, Schedule(1, 1, 1, EXPANDED_TILES, 0, 1, stages))
    expand = Launch(source(plan, precision, b, c), config, PARAMS, values)
    dense = View(0, *encoding.shape, k_tiles * TILE, 1)
    gemm = Gemm(dense, b, c, precision, in_scratch="a", workspace_offset=2 * row_tiles * k_tiles * TILE * TILE)
    recompute = Launch(recomputing_source(plan, precision), recompute_config(c, hardware), PARAMS, values)
    return dense_program(expand, gemm, recompute)


def _parameters(encoding: TilesEncoding, b: View, c: View, schedule: Schedule) -> dict[str, Any]:
    """Return the members of `struct Params` that follow the operands."""
    (row_tiles, k_tiles), tiles = tile_counts(encoding.shape), address_of(encoding.data)
    return {
        "tiles": tiles,
        "strips": tiles + encoding.tile_bytes,
        "offsets": tiles + encoding.tile_bytes + row_tiles * STRIPS_BYTES,
        **stride_values(b, c),
        "rows": encoding.shape[0],
        "depth": encoding.shape[1],
        "columns": b.columns,
        "row_tiles": row_tiles,
        "k_tiles": k_tiles,
        "slot_bytes": slot_bytes(encoding.largest_tile),
        **schedule._asdict(),
        **{name: _divisor(getattr(schedule, name)) for name in ("panels", "cluster", "steps", "share")},
        "more": _divisor(schedule.share + 1),
        "has_fillers": encoding.has_fillers,
    }


def _divisor(value: int) -> tuple[int, int, int]:
    """Return the `struct Divisor` that divides by `value` with a multiplication and a shift."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(2**shift) // value), shift


def _is_column_major(view: View) -> bool:
    return view.columns == 1 or abs(view.row_stride) < abs(view.column_stride)


def _has_whole_quads(c: View) -> bool:
    """Return whether all of C can be written four neighbours at a time."""
    if _is_column_major(c):
        length, along, across = c.rows, c.row_stride, c.column_stride * (c.columns > 1)
    else:
        length, along, across = c.columns, c.column_stride, c.row_stride
    return along == 1 and length % 4 == across % 4 == c.pointer % 8 == 0


def _copy_direction(b: View) -> str:
    """Return the direction in which 16 bytes of B can be copied at once."""
    if b.pointer % UNIT == 0 and b.row_stride == 1 and (b.columns == 1 or b.column_stride % 8 == 0):
        return "by_column"
    if b.pointer % UNIT == 0 and b.column_stride == 1 and b.row_stride % 8 == b.columns % 8 == 0:
        return "by_row"
    return "by_element"
