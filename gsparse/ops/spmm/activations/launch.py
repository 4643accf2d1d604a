"""From a schedule and a call's operands to its kernel's source and launch."""

import struct
from functools import partial

import numpy as np

from gsparse.core.precision import Precision
from gsparse.ops.rendering import render
from gsparse.ops.spmm.activations.encoding import pitch_of
from gsparse.ops.spmm.activations.schedules import GROUP, PANELS, Schedule
from gsparse.ops.spmm.activations.threshold import largest_dropped
from gsparse.ops.spmm.dense_product import SQUARE, with_recomputation
from gsparse.ops.spmm.family import Encoding, Operands, Program, kernel_step
from gsparse.runtime import cublas
from gsparse.runtime.device import Device, Hardware, Shape, View, address_of
from gsparse.runtime.memory import Need

WIDEST = PANELS[-1]  # more columns leave few rows of B empty, so cuBLAS takes them
WIDE_THREADS, WIDE_BLOCKS = 256, 8  # the blocks for each multiprocessor

_render_wide = partial(render, "activations/wide.cu.j2", workspace_bytes=cublas.WORKSPACE_BYTES)


def source(schedule: Schedule, precision: Precision, b: View) -> str:
    access = "by_column" if _has_columns_of(GROUP, b) else "by_row" if _has_rows_of(schedule.panel, b) else "by_element"
    return render("activations/kernel.cu.j2", schedule=schedule, precision=precision, b_access=access)


def program(
    schedule: Schedule, threshold: float, encoding: Encoding, b: View, c: View, device: Device, dependent: bool
) -> Program:
    (rows, depth), precision = encoding.shape, encoding.precision
    panels, parts = -(-b.columns // schedule.panel), schedule.parts(depth)
    blocks = -(-rows // schedule.rows) * panels * parts
    shape = Shape((blocks, 1, 1), 32 * schedule.warps, schedule.shared_bytes(depth), dependent)
    rest = _parameters(threshold, encoding, b, c, (panels, parts, schedule.slice(depth)))
    step = kernel_step(device, source(schedule, precision, b), shape, precision, rest)
    if parts == 1:  # no sum goes through memory
        return Program([step])
    tickets, mailboxes = -(-blocks // 4) * 4, blocks * schedule.rows * schedule.panel  # both start as zeros
    return Program([step], Need(counters=tickets + mailboxes))


def is_wide(shape: tuple[int, int], b: View, c: View, hardware: Hardware) -> bool:
    return b.columns > WIDEST and min(shape) > 0 and not hardware.emulated and cublas.accepts(b) and cublas.accepts(c)


def wide_source(precision: Precision, b: View) -> str:
    whole_groups = _has_columns_of(GROUP, b) if _by_column(b) else _has_rows_of(GROUP, b)
    layout = {"b_by_column": _by_column(b), "b_width": GROUP if whole_groups else 1}
    return _render_wide(precision=precision, after=False, threads=WIDE_THREADS, **layout)


def recomputing_source(precision: Precision) -> str:
    """Returns the source of the kernel that follows cuBLAS."""
    return _render_wide(precision=precision, after=True, threads=SQUARE)


def wide_program(threshold: float, encoding: Encoding, b: View, c: View, device: Device) -> Program:
    (rows, depth), precision = encoding.shape, encoding.precision
    blocks = WIDE_BLOCKS * device.hardware.multiprocessors
    lines = min(b.columns if _by_column(b) else depth, blocks)
    shape = Shape((lines, blocks // lines, 1), WIDE_THREADS)
    rest = _parameters(threshold, encoding, b, c)
    prepare = kernel_step(device, wide_source(precision, b), shape, precision, rest)
    a, copies_b = View(address_of(encoding.data), rows, depth, 1, pitch_of(rows)), _limit(threshold, precision) > 0
    copy = View(0, depth, b.columns, *((1, depth) if _by_column(b) else (b.columns, 1)))
    copy_bytes = -(-2 * depth * b.columns // 256) * 256 * copies_b  # the workspace after it must be aligned

    def multiply(call: Operands, stream: int) -> None:
        if copies_b or call.bias or call.beta:
            prepare(call, stream)
        right = copy._replace(pointer=call.scratch) if copies_b else b._replace(pointer=call.b)
        workspace, factors = call.scratch + copy_bytes, (call.alpha, 1.0 if call.bias else call.beta)
        with device.active():
            out = c._replace(pointer=call.c)
            cublas.gemm(a, right, out, precision.name, stream, workspace, cublas.WORKSPACE_BYTES, *factors)

    return with_recomputation([multiply], recomputing_source(precision), rest, copy_bytes, c, precision, device)


def _parameters(threshold: float, encoding: Encoding, b: View, c: View, shares: tuple[int, ...] = (1, 1, 0)) -> bytes:
    """`struct Params` after its operands."""
    sizes = *encoding.shape, b.columns, pitch_of(encoding.shape[0]), _limit(threshold, encoding.precision)
    return struct.pack("Q4q8I", address_of(encoding.data), *b[3:], *c[3:], *sizes, *shares)


def _limit(threshold: float, precision: Precision) -> int:
    return int(largest_dropped(threshold, precision).view(np.uint16)[0])


def _by_column(view: View) -> bool:
    return cublas.leading_dimension(view, "column") is not None


def _has_columns_of(count: int, b: View) -> bool:
    """Whether B's columns fall into aligned runs of so many neighbours."""
    return (
        b.row_stride == 1
        and b.pointer % (2 * count) == b.rows % count == b.column_stride * (b.columns > 1) % count == 0
    )


def _has_rows_of(count: int, b: View) -> bool:
    unit = min(count, GROUP)
    return b.column_stride == 1 and b.pointer % (2 * unit) == b.columns % count == b.row_stride % unit == 0
