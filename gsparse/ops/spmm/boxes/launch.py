"""From a plan and a call's operands to its kernel's source and launch."""

import functools
import math
import struct
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from gsparse.core.precision import Precision
from gsparse.ops.rendering import render
from gsparse.ops.spmm.boxes.encoding import UNIT, BoxesEncoding, index_type
from gsparse.ops.spmm.boxes.parts import WARP, Level, Part
from gsparse.ops.spmm.boxes.sequences import KINKS
from gsparse.ops.spmm.family import Program, kernel_step
from gsparse.runtime.device import Device, Shape, View
from gsparse.runtime.memory import Need

if TYPE_CHECKING:
    from gsparse.ops.spmm.boxes.plan import BoxesPlan

MOST_GRID_Y = 65535
REGISTER_FILE, MOST_REGISTERS = 65536, 255
BASE_REGISTERS = 16  # pointers, counters and the target
TABLE_SIZES = (10, 16)  # of parts. Bands need at most 10, unless a block has over 256 threads


class Addend(NamedTuple):
    """Sums that an earlier kernel left at the start of scratch memory, row-major and as wide as B."""

    rows_pointer: int  # to a 32-bit number for each row of A: its row among those sums, or ~0
    nbytes: int


class Routine(NamedTuple):
    """A piece of code that a kernel needs. Sizes are parameters, so that parts and matrices share it."""

    multirow: bool
    load: int
    join: Level


def source(
    plan: "BoxesPlan", shape: tuple[int, int], precision: Precision, b: View, c: View, addend: bool = False
) -> str:
    plan = _serving(plan, precision, b, c)
    most_threads = _most_threads(plan)
    flags = "interleave", "relative", "arithmetic", "stream_a", "atomic"
    return _rendered(
        precision=precision,
        sizes=(
            ("LANES", plan.lanes),
            ("VECTOR", plan.vector),
            ("VECTORS", plan.vectors),
            ("BUNDLE", plan.bundle),
            ("MOST_THREADS", most_threads),
            ("PARTS", _table_size(plan)),
        ),
        flags=(
            *((flag, getattr(plan, flag)) for flag in flags),
            ("nested", any(len(part.cuts) > 1 for part in plan.parts)),
            ("addend", addend),
            ("whole", all(_is_one_panel(view, plan.panel) for view in (b, c))),
        ),
        routines=_routines(plan),
        resident_blocks=max(REGISTER_FILE // (registers(plan, precision) * most_threads), 1),
        index_bits=8 * index_type(plan, shape[1]).itemsize,
        narrow_pitch=0 <= b.row_stride * precision.itemsize < 2**32,
    )


@functools.lru_cache(maxsize=1024)
def _rendered(**context: object) -> str:
    return render("boxes/kernel.cu.j2", **context, kinks=KINKS)


def program(
    plan: "BoxesPlan", encoding: BoxesEncoding, b: View, c: View, device: Device, addend: Addend | None = None
) -> Program:
    precision = encoding.precision
    plan = _serving(plan, precision, b, c)
    panels = -(-b.columns // plan.panel)
    layers = -(-panels // MOST_GRID_Y)
    blocks = sum(section.blocks for section in encoding.sections)
    grid = blocks, -(-panels // layers), layers

    # A split row has a counter for each lane of the grid, and partial sums: one for each piece, or a total.
    lanes, sums = grid[1] * grid[2] * plan.lanes, sums_bytes(plan, precision)
    addend = addend or Addend(0, 0)
    if plan.atomic:
        partials_at, totals = 0, encoding.split_rows * lanes * sums // 4
        need = Need(addend.nbytes, totals + encoding.split_rows * lanes)
    else:
        partials_at, totals = -(-addend.nbytes // UNIT) * UNIT, 0
        need = Need(partials_at + encoding.pieces * lanes * sums, encoding.split_rows * lanes)

    strides = b.row_stride * precision.itemsize, b.column_stride, c.row_stride, c.column_stride
    arrays = encoding.address(encoding.piece_table), encoding.address(encoding.members), addend.rows_pointer
    skipped = totals if plan.atomic else partials_at
    rest = struct.pack("4Q4q3I4x", *arrays, skipped, *strides, c.rows, b.columns, plan.stream_c)
    rest += _parts(plan, encoding)
    text = source(plan, encoding.shape, precision, b, c, bool(addend.rows_pointer))
    shape = Shape(grid, plan.block_size, shared_bytes(plan, precision))
    return Program([kernel_step(device, text, shape, precision, rest)], need)


def sums_bytes(plan: "BoxesPlan", precision: Precision) -> int:
    """Of one lane."""
    return plan.bundle * plan.vectors * plan.vector * precision.accumulator.itemsize


def shared_bytes(plan: "BoxesPlan", precision: Precision) -> int:
    """Sums and a flag for each warp, if a block adds them."""
    schemes = [part.scheme(plan.geometry) for part in plan.parts]
    adds = any(scheme.join == "block" or scheme.team > plan.geometry.threads_in("warp") for scheme in schemes)
    return adds * plan.block_size // WARP * (plan.lanes * sums_bytes(plan, precision) + 4)


def registers(plan: "BoxesPlan", precision: Precision) -> int:
    """A thread's budget. Left to itself, ptxas saves a few by gathering one row of B at a time."""
    sums, row = sums_bytes(plan, precision) // 4, plan.vectors * -(-plan.vector * precision.itemsize // 4)
    nonzero = row + -(-plan.bundle * precision.itemsize // 4) + 1.5  # its row of B, values, column and address

    def walking(routine: Routine) -> float:
        held_back = 2 * sums + 12 if routine.multirow else 0  # the head, a row on its way out, and their targets
        return routine.load * nonzero + 4 * (routine.load == 8) + held_back

    needed = BASE_REGISTERS + sums + max(sums / 2, *map(walking, _routines(plan)))
    return max(math.ceil(needed / 8) * 8, 32)


def most_registers(plan: "BoxesPlan") -> int:
    return min(REGISTER_FILE // _most_threads(plan), MOST_REGISTERS)


def _most_threads(plan: "BoxesPlan") -> int:
    """Smaller blocks share one kernel."""
    return max(plan.block_size, 256)


def _serving(plan: "BoxesPlan", precision: Precision, b: View, c: View) -> "BoxesPlan":
    """The plan with the widest vectors, up to its own, that these operands allow. The encoding is the same."""
    vector, contiguous = plan.vector, b.column_stride == c.column_stride == 1
    while vector > 1 and not (
        contiguous
        and b.columns % vector == b.row_stride % vector == c.row_stride % vector == 0
        and b.pointer % (vector * precision.itemsize) == c.pointer % (vector * precision.itemsize) == 0
    ):
        vector //= 2
    vectors = plan.vectors if vector > 1 and b.columns % (plan.lanes * vector * plan.vectors) == 0 else 1
    return plan if (vector, vectors) == (plan.vector, plan.vectors) else replace(plan, vector=vector, vectors=vectors)


def _is_one_panel(view: View, panel: int) -> bool:
    return view.columns == view.row_stride == panel and (view.column_stride == 1 or panel == 1)


def _parts(plan: "BoxesPlan", encoding: BoxesEncoding) -> bytes:
    """`first_block` and `parts` of `struct Params`."""
    routines, unused = _routines(plan), _table_size(plan) - len(plan.parts)
    _, *first_blocks = list(accumulate((section.blocks for section in encoding.sections[::-1]), initial=0))[::-1]
    packed = []
    for part, section in zip(plan.parts, encoding.sections, strict=True):
        arrays = map(encoding.address, (section.columns, section.values, section.marks, section.first_passes))
        team_bits, routine = part.scheme(plan.geometry).team.bit_length() - 1, routines.index(_routine(plan, part))
        packed.append(struct.pack("4QI2H", *arrays, section.seats, team_bits, routine))
        for (formula, table), kinks in (section.offsets, KINKS), (section.boxes, 0), (section.extra, 0):
            packed.append(formula.packed(encoding.address(table), plan.arithmetic, kinks))
    parts = b"".join(packed)
    parts += bytes(len(parts) // len(plan.parts) * unused)
    return struct.pack(f"{len(first_blocks)}I{4 * unused}x", *first_blocks) + parts


def _routine(plan: "BoxesPlan", part: Part) -> Routine:
    scheme = part.scheme(plan.geometry)
    return Routine(scheme.multirow, part.load, scheme.join)


def _routines(plan: "BoxesPlan") -> tuple[Routine, ...]:
    return tuple(sorted({_routine(plan, part) for part in plan.parts}))


def _table_size(plan: "BoxesPlan") -> int:
    return next(size for size in TABLE_SIZES if size >= len(plan.parts))
