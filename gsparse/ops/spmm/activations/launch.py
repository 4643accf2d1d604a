"""From a schedule and a call's operands to its kernel's source and launch."""

from functools import partial

import numpy as np

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.ops.spmm.activations.encoding import pitch_of
from gsparse.ops.spmm.activations.schedules import GROUP, PANELS, Schedule
from gsparse.ops.spmm.activations.threshold import largest_dropped
from gsparse.ops.spmm.family import Encoding
from gsparse.ops.spmm.program import (
    OPERANDS,
    RECOMPUTED_SQUARE,
    STRIDES,
    Branch,
    Gemm,
    Program,
    dense_program,
    recompute_config,
    render,
    stride_values,
)
from gsparse.runtime import cublas
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.memory import ScratchSize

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
    recompute = Launch(recomputing_source(precision), recompute_config(c, hardware), PARAMS, values)
    a = View(address_of(encoding.data), rows, depth, 1, pitch_of(rows))
    if not values["limit"]:  # B is used as it is, so only C may need preparing.
        gemm = Gemm(a, b, c, precision, in_scratch=None, workspace_offset=0)
        return dense_program(Branch(lambda call: call.bias or call.beta, [prepare]), gemm, recompute)
    copy = View(0, depth, b.columns, *((1, depth) if _is_column_major(b) else (b.columns, 1)))
    copy_bytes = -(-2 * depth * b.columns // 256) * 256  # The workspace after the copy must be aligned.
    return dense_program(prepare, Gemm(a, copy, c, precision, in_scratch="b", workspace_offset=copy_bytes), recompute)


def _parameters(threshold: float, encoding: Encoding, b: View, c: View) -> dict[str, int]:
    """Return the members of `struct Params` that describe the problem."""
    return {
        "a": address_of(encoding.data),
        **stride_values(b, c),
        "rows": encoding.shape[0],
        "depth": encoding.shape[1],
        "columns": b.columns,
        "pitch": pitch_of(encoding.shape[0]),
        "limit": _limit(threshold, encoding.precision),
    }


def _limit(threshold: float, precision: Precision) -> int:
    """Return the bits of the largest magnitude that the threshold drops."""
    return int(largest_dropped(threshold, precision).view(np.uint16)[0])


def _is_column_major(view: View) -> bool:
    return cublas.leading_dimension(view, "column") is not None


def _has_columns_of(count: int, b: View) -> bool:
    """Return whether B's columns fall into aligned runs of `count` neighbours."""
    return (
        b.row_stride == 1
        and b.pointer % (2 * count) == b.rows % count == b.column_stride * (b.columns > 1) % count == 0
    )


def _has_rows_of(count: int, b: View) -> bool:
    unit = min(count, GROUP)
    return b.column_stride == 1 and b.pointer % (2 * unit) == b.columns % count == b.row_stride % unit == 0
