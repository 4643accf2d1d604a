"""A tiles plan, the ways to divide its work among blocks and warps, and its launches."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.matrices.quantisation import parse_quantisation
from gsparse.ops.spmm.family import Encoding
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
from gsparse.ops.spmm.tensor_cores import unsupported_gpu, unsupported_precision
from gsparse.ops.spmm.tiles.encoding import TilesEncoding, encode
from gsparse.ops.spmm.tiles.formats import FORMATS, TILE, UNIT
from gsparse.ops.spmm.tiles.quantised import QUANTISED_FORMATS, QuantisedFormat
from gsparse.ops.spmm.tiles.structure import structure_of, tile_counts
from gsparse.runtime import cublas
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.memory import ScratchSize

MAX_TILES = 2**20  # That is 2^32 weights. Every weight is visited, whether it is zero or not.


@dataclass(frozen=True)
class TilesPlan:
    """A format, which decides the encoding, and a launch, which does not."""

    name: str  # This names the format.
    panel: int = 8  # A block takes so many columns of B.
    row_warps: int = 1  # So many of a block's warps work on different rows, and share B,
    k_warps: int = 4  # and so many split K.
    split: int = 1  # So many blocks split K. 0 means stream-K, with `waves` blocks for each multiprocessor.
    waves: int = 1
    stages: int = 2  # Each warp's pipeline holds so many tiles.
    resident: int = 16  # A multiprocessor should hold so many warps, which sets the budget of registers.
    bulk: bool = False  # Tiles arrive by cp.async.bulk (sm_90), not by cp.async.
    undo: int = 0  # tile_delta undoes up to so many rounds of writes, and clears a fuller tile instead.
    cluster: bool = False  # The blocks that split K form a cluster (sm_90), and need no scratch memory.
    warpgroup: bool = False  # Four row warps multiply together by wgmma (sm_90), unless B is row-major.
    vector: bool = False  # tile_delta multiplies a single column on CUDA cores.
    expand: bool = False  # A is written out dense for cuBLAS, which pays for a very wide B.
    quantize: str = ""  # This names the weights' quantisation, which is part of the format.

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
        return self._why_illegal() or self._unsupported_on(hardware) or self._unsupported_matrix(matrix)

    def _why_illegal(self) -> str | None:
        if self.name not in FORMATS:
            return f"the formats are {', '.join(FORMATS)}"
        if self.quantize and self.name not in QUANTISED_FORMATS:
            return f"only {' and '.join(QUANTISED_FORMATS)} hold quantised weights"
        if self.panel not in (8, 16, 32, 64):
            return "a panel has 8, 16, 32 or 64 columns"
        if self.resident not in MAX_WARPS:
            return f"the resident warps number one of {list(MAX_WARPS)}"
        limit = MAX_WARPS[self.resident]
        if self.row_warps not in (1, 2, 4) or not 1 <= self.row_warps * self.k_warps <= limit:
            return f"a block has 1, 2 or 4 row warps, and at most {limit} warps"
        if self.warpgroup and (self.row_warps != 4 or self.name not in ("tile_bitmap", "tile_delta")):
            return "warpgroup products take four row warps, and tile_bitmap or tile_delta"
        if self.vector and (self.name != "tile_delta" or self.warpgroup or self.panel != 8):
            return "the path for vectors takes tile_delta, a panel of 8, and no warpgroup products"
        if self.cluster and not 2 <= self.split <= 8:
            return "a cluster has 2 to 8 blocks, as `split` says"
        if not (0 <= self.split <= 64 and 1 <= self.waves <= 8 and 1 <= self.stages <= 8 and 0 <= self.undo <= 8):
            return "split, waves, stages or undo is out of range"
        return None

    def _unsupported_on(self, hardware: Hardware) -> str | None:
        if reason := unsupported_gpu(hardware):
            return reason
        if (self.bulk or self.cluster or self.warpgroup) and hardware.arch != 90:
            return "bulk copies, clusters and warpgroup products need sm_90"
        if (self.cluster or self.warpgroup or self.expand) and hardware.emulated:
            return "the emulator has no clusters, warpgroup products or cuBLAS"
        return None

    def _unsupported_matrix(self, matrix: Csr) -> str | None:
        row_tiles, k_tiles = tile_counts(matrix.shape)
        if reason := unsupported_precision(matrix.precision):
            return reason
        if self.quantize != matrix.quantize:
            return f"it is for {self.quantize or 'unquantised'} weights, not {matrix.quantize or 'unquantised'} ones"
        if row_tiles * k_tiles > MAX_TILES:
            return f"it has {row_tiles * k_tiles:,} tiles of 64x64, and the limit is {MAX_TILES:,}"
        if self.name == "tile_2_4" and (crowded := structure_of(matrix).crowded_group):
            row, column = crowded
            return f"it is not 2:4: row {row} has more than two nonzeros in columns {column} to {column + 3}"
        return None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return lambda values: encode(replace(matrix, values=values), self.name)

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        return render_source(self.serving(shape, b, c, hardware), precision, b, c)

    def second_source(
        self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware
    ) -> str | None:
        """Return the source of the kernel that follows cuBLAS, if the call uses cuBLAS."""
        return recomputing_source(self, precision) if self.serving(shape, b, c, hardware).expand else None

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        plan = self.serving(encoding.shape, b, c, hardware)
        return build_program(plan, encoding, b, c, hardware, dependent_launch and hardware.arch >= 90)

    def serving(self, shape: tuple[int, int], b: View, c: View, hardware: Hardware) -> "TilesPlan":
        """Return this plan or, for a width far from its own, that width's best-ranked plan on the same encoding."""
        wide = b.columns >= (EXPAND_FROM if self.expand else always_expand_from(self))
        if wide and min(shape) > 0 and not hardware.emulated and cublas.accepts(b) and cublas.accepts(c):
            return replace(self, expand=True)
        if self.panel == panel_for(b.columns) and not self.expand:
            return self
        typical_tile = 1536 if self.name == "tile_delta" else 4608
        if quantised := self.quantised:
            typical_tile = quantised.tile_bytes(TILE**2 // 2)
        return rank_plans(self, shape, b._replace(pointer=0), typical_tile, hardware)[0]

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


# ---- Dividing the work

EXPAND_FROM = 256  # From so many columns on, cuBLAS may repay writing A out dense.
MAX_WARPS = {8: 8, 12: 12, 16: 16, 32: 16}  # This is the largest block for each number of resident warps.
LINE, BARRIER_BYTES, STRIPS_BYTES = 128, 8, 16


class WorkPartition(NamedTuple):
    """The division of a product among blocks, by split-K or stream-K."""

    blocks: int  # The blocks for each panel.
    panels: int
    row_blocks: int
    steps: int  # The steps in a row block. Each covers k_warps tiles.


def always_expand_from(plan: TilesPlan) -> int:
    """Return the columns from which cuBLAS surely wins. 2:4 tiles take half the arithmetic, and keep up longer."""
    if plan.name != "tile_2_4":
        return 512
    return 768 if plan.quantize else 1280


def panel_for(columns: int) -> int:
    return next(panel for panel in (8, 16, 32, 64) if panel >= min(columns, 64))


def partition_work(plan: TilesPlan, shape: tuple[int, int], columns: int, hardware: Hardware) -> WorkPartition:
    row_tiles, k_tiles = tile_counts(shape)
    row_blocks, steps, panels = -(-row_tiles // plan.row_warps), -(-k_tiles // plan.k_warps), -(-columns // plan.panel)
    if plan.split:
        split = min(plan.split, steps)
        return WorkPartition(row_blocks * split, panels, row_blocks, -(-steps // split) * split)
    blocks = min(max(plan.waves * hardware.multiprocessors // panels, 1), row_blocks * steps)
    return WorkPartition(blocks, panels, row_blocks, steps)


def slot_bytes(largest_tile: int) -> int:
    """Return the size of a pipeline's stage. A tile begins in its first line, and a lane may read past its end."""
    return -(-(LINE + largest_tile + UNIT) // LINE) * LINE


def reused_bytes(plan: TilesPlan, largest_tile: int) -> int:
    """Return the shared memory that the main loop uses, and that the reduction then reuses."""
    warps, b_tile = plan.row_warps * plan.k_warps, 2 * TILE * plan.panel
    per_warp = FORMATS[plan.name].workspace_bytes + plan.stages * slot_bytes(largest_tile)
    sums = 4 * TILE * (plan.panel + 4)
    return max(2 * plan.k_warps * b_tile + warps * per_warp, warps * sums)


def shared_bytes(plan: TilesPlan, largest_tile: int) -> int:
    return reused_bytes(plan, largest_tile) + plan.row_warps * (
        STRIPS_BYTES + plan.k_warps * plan.stages * BARRIER_BYTES
    )


def fit_shared_memory(plan: TilesPlan, largest_tile: int, hardware: Hardware) -> TilesPlan:
    """Return the plan with fewer stages, and then fewer warps, if its block would not fit. Its kernel is the same."""
    while shared_bytes(plan, largest_tile) > hardware.shared_bytes and max(plan.stages, plan.k_warps) > 1:
        plan = replace(plan, stages=plan.stages - 1) if plan.stages > 1 else replace(plan, k_warps=plan.k_warps - 1)
    return plan


@lru_cache(maxsize=256)  # Layers of one shape ask alike at each new width.
def rank_plans(
    plan: TilesPlan, shape: tuple[int, int], b: View, tile_bytes: int, hardware: Hardware
) -> list[TilesPlan]:
    """Return the plans for this plan's format, in rising order of a rough cost."""
    costs: dict[tuple, tuple[float, TilesPlan]] = {}
    for each in _launch_variants(replace(plan, panel=panel_for(b.columns), expand=False), b, hardware):
        blocks_at_once = _blocks_at_once(each, tile_bytes, hardware)
        if _blocks_at_once(lean := replace(each, stages=1), tile_bytes, hardware) > blocks_at_once:
            each, blocks_at_once = lean, _blocks_at_once(lean, tile_bytes, hardware)
        if blocks_at_once:
            each = each if each.split else replace(each, waves=min(blocks_at_once, 2))
            partition = partition_work(each, shape, b.columns, hardware)
            key = each.row_warps, each.k_warps, each.resident, each.warpgroup, each.vector, partition
            costs.setdefault(key, (_rough_cost(each, partition, blocks_at_once, hardware), each))
    return [each for _, each in sorted(costs.values(), key=lambda entry: entry[0])]


def _launch_variants(plan: TilesPlan, b: View, hardware: Hardware) -> Iterator[TilesPlan]:
    for kernel in _kernel_variants(replace(plan, stages=2, warpgroup=False, vector=False), b, hardware):
        sizes = {kernel.resident, kernel.resident // 2, 8, 4}
        for warps in sorted(size for size in sizes if size % kernel.row_warps == 0):
            for split in (1, 2, 4, 8, 0) if warps <= MAX_WARPS[kernel.resident] else ():
                # Clusters pay where the sums are many, and larger ones leave multiprocessors idle.
                cluster = plan.bulk and not hardware.emulated and plan.panel == 64 and split == 2
                yield replace(kernel, k_warps=warps // kernel.row_warps, split=split, cluster=cluster)


def _kernel_variants(plan: TilesPlan, b: View, hardware: Hardware) -> Iterator[TilesPlan]:
    """Yield the plans that differ in their kernel's source."""
    max_undo = {8: 6, 16: 6, 32: 5, 64: 0}[plan.panel]  # Their addresses must fit in registers.
    for row_warps in (1, 2, 4):
        resident = {8: 16, 16: 16, 32: 12, 64: 8}[plan.panel]
        kernel = replace(plan, row_warps=row_warps, resident=resident, undo=min(plan.undo, max_undo))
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


def _blocks_at_once(plan: TilesPlan, tile_bytes: int, hardware: Hardware) -> int:
    by_memory = hardware.blocks_that_fit(shared_bytes(plan, tile_bytes))
    return min(plan.resident // (plan.row_warps * plan.k_warps), by_memory)


def _rough_cost(plan: TilesPlan, partition: WorkPartition, blocks_at_once: int, hardware: Hardware) -> float:
    """Estimate the busiest multiprocessor's work, in tiles. The constants fit an H100, and only order the trials."""
    warps, blocks = plan.row_warps * plan.k_warps, -(-partition.blocks * partition.panels // hardware.multiprocessors)
    share = -(-partition.row_blocks * partition.steps // partition.blocks)
    crowding = (16 / (min(blocks, blocks_at_once) * warps)) ** 0.32  # Fewer warps hide less latency.
    tile = (1 + plan.panel / plan.row_warps / 230 + 0.03 * (plan.row_warps > 1)) * (
        0.88 if plan.warpgroup or plan.vector else 1
    )
    k_blocks = partition.blocks / partition.row_blocks + (plan.split == 0)
    reduction = (k_blocks > 1) * (40 + k_blocks * plan.row_warps * plan.panel / 16)
    return blocks * warps * (share * crowding * tile + 1.2) + reduction


# ---- Launches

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


def render_source(
    plan: TilesPlan, precision: Precision, b: View, c: View, template: str = "tiles/kernel.cu.j2", **extra: object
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
        max_threads=32 * MAX_WARPS[plan.resident],
    )


def recomputing_source(plan: TilesPlan, precision: Precision) -> str:
    """Return the source of the kernel that follows cuBLAS, and recomputes what it left Inf or NaN."""
    context = _context(plan, precision)
    return render("tiles/recompute.cu.j2", **context, threads=RECOMPUTED_SQUARE, workspace_bytes=cublas.WORKSPACE_BYTES)


def _context(plan: TilesPlan, precision: Precision) -> dict[str, object]:
    return {
        "params": PARAMS,
        "plan": plan,
        "precision": precision,
        "format": FORMATS[plan.name],
        "quantised": plan.quantised,
    }


def build_program(
    plan: TilesPlan, encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> Program:
    if plan.expand:
        return _expanding_program(plan, encoding, b, c, hardware, dependent)
    config, values, scratch = configure(plan, encoding, b, c, hardware, dependent)
    return Program([Launch(render_source(plan, encoding.precision, b, c), config, PARAMS, values)], scratch)


def configure(
    plan: TilesPlan, encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> tuple[LaunchConfig, dict[str, Any], ScratchSize]:
    """Return the kernel's launch configuration, its parameters except the operands, and its scratch memory."""
    plan = fit_shared_memory(plan, encoding.largest_tile, hardware)
    blocks, panels, row_blocks, steps = partition_work(plan, encoding.shape, b.columns, hardware)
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
    plan: TilesPlan, encoding: TilesEncoding, b: View, c: View, hardware: Hardware, dependent: bool
) -> Program:
    """Return the steps that write A out dense, multiply with cuBLAS, and repair what is not finite."""
    (row_tiles, k_tiles), precision = tile_counts(encoding.shape), encoding.precision
    fixed = 8192 + EXPANDING_WARPS * (2048 + FORMATS[plan.name].workspace_bytes)
    per_stage = EXPANDING_WARPS * (slot_bytes(encoding.largest_tile) + BARRIER_BYTES)
    stages = min(EXPANDING_STAGES, (hardware.shared_bytes - fixed) // per_stage)
    blocks = -(-row_tiles * k_tiles // (EXPANDING_WARPS * EXPANDED_TILES))
    config = LaunchConfig((blocks, 1, 1), 32 * EXPANDING_WARPS, fixed + stages * per_stage, dependent)
    values = _parameters(encoding, b, c, Schedule(1, 1, 1, EXPANDED_TILES, 0, 1, stages))
    expand = Launch(render_source(plan, precision, b, c), config, PARAMS, values)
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
