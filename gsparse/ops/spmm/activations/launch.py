"""The kernel for sparse activations: its encoding of A, its schedules and its launches."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product

import numpy as np

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.xp import expand_offsets, namespace
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import Encoding, with_stored_zeros, without_stored_zeros
from gsparse.ops.spmm.program import (
    OPERANDS,
    RECOMPUTED_SQUARE,
    STRIDES,
    Gemm,
    Program,
    dense_program,
    render,
    stride_values,
)
from gsparse.runtime import cublas
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.memory import ScratchSize

# ---- The encoding

LINE = 64  # So many weights fill a cache line of 128 bytes.
ENTRY_BYTES = 48  # The temporary arrays take this much for each entry of a slab.


def pitch_of(rows: int) -> int:
    """Return the number of weights from the start of one column to that of the next."""
    return -(-rows // LINE) * LINE


@dataclass(frozen=True, eq=False)
class ColumnsEncoding(Encoding):
    def decode(self) -> Csr:
        (rows, cols), xp = self.shape, namespace(self.data)
        bits = xp.ascontiguousarray(self.data.view(np.uint16).reshape(cols, pitch_of(rows))[:, :rows].T)
        return Csr.from_dense(without_stored_zeros(bits).view(self.precision.storage), bits != 0, self.precision)


def encode(matrix: Csr) -> ColumnsEncoding:
    (rows, cols), xp = matrix.shape, matrix.workspace.xp
    columns = xp.zeros((cols, pitch_of(rows)), np.uint16)
    for some, _, slab in matrix.slabs(ENTRY_BYTES):
        slab = slab.moved_to(xp)
        bits = with_stored_zeros(slab.values.view(np.uint16))
        if slab.nnz == slab.shape[0] * cols:
            columns[:, some] = bits.reshape(slab.shape).T
        elif slab.nnz:
            columns[slab.indices, expand_offsets(slab.indptr) + some.start] = bits
    return ColumnsEncoding(matrix.shape, matrix.precision, columns.ravel().view(np.uint8))


def largest_dropped(threshold: float, precision: Precision) -> np.ndarray:
    """Round the threshold down to this precision, which drops the same entries. Return it in the storage type."""
    nearest = precision.pack(np.array([abs(threshold)], np.float64))
    too_large = float(precision.unpack(nearest)[0]) > threshold
    return (nearest.view(f"u{precision.itemsize}") - too_large).view(precision.storage)


# ---- Schedules

PANELS, ROWS, WARPS, STAGES = (1, 2, 4, 8, 16), (64, 128, 256), (4, 8), (2, 3)
SPLITS = (1, 2, 3, 4, 6, 8)
STEP, GROUP = 16, 8  # A warp multiplies STEP columns of A at once, and a thread loads GROUP rows of B at once.
USUAL_SPARSITY = 0.75  # This share of B is taken to be zero if none is stated.
FIXED_MICROSECONDS = 3  # It takes so long to start, select, wait for the first weights and reduce.
RESIDENT_WARPS = 16  # The registers leave room for so many.
ENOUGH_BYTES = 32 * 1024  # So many bytes in flight to a multiprocessor hide the memory's latency.


@dataclass(frozen=True)
class Schedule:
    """The division of a product among blocks and warps."""

    panel: int = 1  # A block takes so many columns of B,
    rows: int = 64  # and so many rows of A.
    warps: int = 8
    stages: int = 2  # A warp has so many steps in flight.
    split: int = 1  # So many blocks split K, or more if their slices would be too long.

    @property
    def groups(self) -> int:
        """The groups of B that a thread tests. A word has a bit for each of their rows, and 64 registers hold them."""
        return min(4, 16 // self.panel)

    def parts(self, depth: int) -> int:
        """Return the number of blocks that split K."""
        return max(self.split, -(-depth // (32 * self.warps * self.groups * GROUP)))

    def slice(self, depth: int) -> int:
        """Return the length of each block's slice of K."""
        return -(-depth // (self.parts(depth) * GROUP)) * GROUP

    def shared_bytes(self, depth: int) -> int:
        pipeline = self.stages * STEP * (2 * self.rows + 16)
        return self.warps * (pipeline + 4) + 2 * self.slice(depth) + 2 * self.panel * (self.slice(depth) + GROUP)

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
    """Return the legal schedules, in rising order of their estimated waste."""
    schedules = (Schedule(panel_for(columns), *options) for options in product(ROWS, WARPS, STAGES, SPLITS))
    distinct = {replace(each, split=each.parts(shape[1])): each for each in schedules}.values()
    legal = [each for each in distinct if not each.unsupported(shape[1], hardware)]
    return sorted(legal, key=lambda each: waste(each, shape, hardware))


def waste(schedule: Schedule, shape: tuple[int, int], hardware: Hardware) -> float:
    """Estimate the share of time that a schedule wastes. The constants fit the weights suite on an H100."""
    (rows, depth), parts = shape, schedule.parts(shape[1])
    share = 1 - USUAL_SPARSITY
    blocks = rows / schedule.rows * parts / hardware.multiprocessors
    resident = min(hardware.blocks_that_fit(schedule.shared_bytes(depth)), RESIDENT_WARPS // schedule.warps)
    columns_in_flight = min(schedule.warps * schedule.stages * STEP, share * depth / parts)
    bytes_in_flight = min(blocks, resident) * columns_in_flight * 2 * schedule.rows
    microseconds = FIXED_MICROSECONDS + share * 2 * rows * depth / hardware.memory_bandwidth
    return (
        0.3 / microseconds * (parts > 1)  # The blocks' partial sums go through memory.
        + 0.01 * math.log2(parts)
        + 0.04 * (blocks > resident)
        + 0.05 * math.log2(max(ENOUGH_BYTES / (bytes_in_flight + 1), 1))
        + 0.01 * schedule.stages
        + 0.001 * schedule.rows / ROWS[0]
    )


# ---- Launches

WIDEST = PANELS[-1]  # More columns leave few rows of B empty, so cuBLAS takes them.
WIDE_THREADS, WIDE_BLOCKS = 256, 8  # The second is the number of blocks for each multiprocessor.

PARAMS = Struct(
    "Params",
    Field(OPERANDS, "call"),
    Field("const u8*", "a", "the weights, column by column"),
    STRIDES,
    Field("u32", "rows, depth, columns", "M, K and N"),
    Field("u32", "pitch", "the weights from one column of A to the next"),
    Field("u32", "limit", "the bits of the largest magnitude that does not pass the threshold"),
    Field("u32", "panels, split", "the blocks that share rows: for other columns of B, and for other slices of K"),
    Field("u32", "slice", "the part of K that one block takes, a multiple of 8"),
)

_render_wide = partial(render, "activations/wide.cu.j2", params=PARAMS, workspace_bytes=cublas.WORKSPACE_BYTES)


def source(schedule: Schedule, precision: Precision, b: View) -> str:
    access = "by_column" if _has_columns_of(GROUP, b) else "by_row" if _has_rows_of(schedule.panel, b) else "by_element"
    return render("activations/kernel.cu.j2", params=PARAMS, schedule=schedule, precision=precision, b_access=access)


def program(schedule: Schedule, threshold: float, encoding: Encoding, b: View, c: View, dependent: bool) -> Program:
    (rows, depth), precision = encoding.shape, encoding.precision
    panels, parts = -(-b.columns // schedule.panel), schedule.parts(depth)
    blocks = -(-rows // schedule.rows) * panels * parts
    config = LaunchConfig((blocks, 1, 1), 32 * schedule.warps, schedule.shared_bytes(depth), dependent)
    values = _parameters(threshold, encoding, b, c) | {"panels": panels, "split": parts, "slice": schedule.slice(depth)}
    step = Launch(source(schedule, precision, b), config, PARAMS, values)
    if parts == 1:  # No block shares its rows.
        return Program([step])
    semaphores, partials = -(-blocks // 4) * 4, blocks * schedule.rows * schedule.panel  # Both start as zeros.
    return Program([step], ScratchSize(counters=semaphores + partials))


def is_wide(shape: tuple[int, int], b: View, c: View, hardware: Hardware) -> bool:
    """Return whether B is so wide that cuBLAS multiplies."""
    return b.columns > WIDEST and min(shape) > 0 and not hardware.emulated and cublas.accepts(b) and cublas.accepts(c)


def wide_source(precision: Precision, b: View) -> str:
    """Return the source of the kernel that applies the threshold to B, and prepares C, for cuBLAS."""
    whole_groups = _has_columns_of(GROUP, b) if _is_column_major(b) else _has_rows_of(GROUP, b)
    layout = {"b_by_column": _is_column_major(b), "b_width": GROUP if whole_groups else 1}
    return _render_wide(precision=precision, after=False, threads=WIDE_THREADS, **layout)


def recomputing_source(precision: Precision) -> str:
    """Return the source of the kernel that follows cuBLAS, and recomputes what it left Inf or NaN."""
    return _render_wide(precision=precision, after=True, threads=RECOMPUTED_SQUARE)


def wide_program(threshold: float, encoding: Encoding, b: View, c: View, hardware: Hardware) -> Program:
    (rows, depth), precision = encoding.shape, encoding.precision
    blocks = WIDE_BLOCKS * hardware.multiprocessors
    lines = min(b.columns if _is_column_major(b) else depth, blocks)
    config = LaunchConfig((lines, blocks // lines, 1), WIDE_THREADS)
    values = _parameters(threshold, encoding, b, c) | {"panels": 1, "split": 1, "slice": 0}
    prepare = Launch(wide_source(precision, b), config, PARAMS, values)
    a = View(address_of(encoding.data), rows, depth, 1, pitch_of(rows))
    if values["limit"]:
        copy = View(0, depth, b.columns, *((1, depth) if _is_column_major(b) else (b.columns, 1)))
        copy_bytes = -(-2 * depth * b.columns // 256) * 256  # The workspace after the copy must be aligned.
        gemm = Gemm(a, copy, c, precision, in_scratch="b", workspace_offset=copy_bytes)
    else:  # The threshold drops only zeros, so B is used as it is.
        gemm = Gemm(a, b, c, precision, in_scratch=None, workspace_offset=0)
    return dense_program(prepare, gemm, recomputing_source(precision), hardware)


def _parameters(threshold: float, encoding: Encoding, b: View, c: View) -> dict[str, int]:
    """Return the members of `struct Params` that describe the problem."""
    return {
        "a": address_of(encoding.data),
        **stride_values(b, c),
        "rows": encoding.shape[0],
        "depth": encoding.shape[1],
        "columns": b.columns,
        "pitch": pitch_of(encoding.shape[0]),
        "limit": int(largest_dropped(threshold, encoding.precision).view(np.uint16)[0]),
    }


def _is_column_major(view: View) -> bool:
    return cublas.leading_dimension(view, "column") is not None


def _has_columns_of(count: int, b: View) -> bool:
    """Return whether B's columns fall into aligned runs of `count` neighbours."""
    pitch = b.column_stride * (b.columns > 1)
    return b.row_stride == 1 and b.pointer % (2 * count) == b.rows % count == pitch % count == 0


def _has_rows_of(count: int, b: View) -> bool:
    unit = min(count, GROUP)
    return b.column_stride == 1 and b.pointer % (2 * unit) == b.columns % count == b.row_stride % unit == 0
