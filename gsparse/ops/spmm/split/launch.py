"""From a plan and a call's operands to its kernel's source and launches."""

from typing import TYPE_CHECKING, Any, cast

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.ops.spmm.boxes import launch as boxes
from gsparse.ops.spmm.boxes.launch import MOST_GRID_Y, REGISTER_FILE
from gsparse.ops.spmm.program import OPERANDS, Program, render
from gsparse.ops.spmm.split.encoding import UNIT, SplitEncoding
from gsparse.ops.spmm.split.strips import WIDTH
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.memory import ScratchSize

if TYPE_CHECKING:
    from gsparse.ops.spmm.split.plan import SplitPlan

PARAMS = Struct(
    "Params",
    Field(OPERANDS, "call"),
    Field("const Task*", "tasks"),
    Field("const u32*", "ends", "where each strip's fragments end"),
    Field("const u32*", "rows", "[strip][HEIGHT]: the rows of A, or NONE"),
    Field("const u32*", "heads", "[task][STAGES][16]: the columns of its first fragments again, to load them early"),
    Field("const u8*", "columns", "[fragment][16] of u32: the rows of B, or NONE"),
    Field("const u8*", "values", "[fragment][HEIGHT / 16][lane]: 16 bytes, the lane's operand of mma"),
    Field("const u8*", "present", "a bit for each of those values that is an entry of A, highest bit first"),
    Field("Pitch", "b_pitch, c_pitch", "the bytes from one row to the next", stored_as="i64", align=8),
    Field("i64", "b_column_stride, c_column_stride"),
    Field("u64", "pieces", "where the pieces of split strips begin in scratch memory"),
    Field("u32", "width", "the columns of B and C"),
    Field("u32", "blocks", "the blocks for each panel"),
    Field("u32", "to_scratch", "whether the sums go to scratch memory, as [strip][HEIGHT][width], and not to C"),
)


def panel_for(plan: "SplitPlan", columns: int) -> int:
    """Return the plan's panel, or a narrower one that covers B."""
    return min(plan.panel, max(1 << (columns - 1).bit_length(), 8))


def shared_bytes(plan: "SplitPlan", panel: int) -> int:
    """Return a block's shared memory: a pipeline for each warp, which holds the warp's sums at the end."""
    return plan.warps * max(plan.stages * (2 * WIDTH * (panel + plan.height) + UNIT), 4 * plan.height * panel)


def registers(plan: "SplitPlan", panel: int) -> int:
    """Return each thread's budget of registers, for its sums and their operands."""
    sums = plan.height * panel // 32
    return 64 if sums <= 16 else 80 if sums <= 32 else 128 if sums <= 64 else 255


def resident_blocks(plan: "SplitPlan", panel: int, hardware: Hardware) -> int:
    by_memory = hardware.blocks_that_fit(shared_bytes(plan, panel))
    return max(min(hardware.registers // (32 * plan.warps * registers(plan, panel)), by_memory), 1)


def source(plan: "SplitPlan", precision: Precision, b: View, c: View) -> str:
    panel = panel_for(plan, b.columns)
    return render(
        "split/kernel.cu.j2",
        params=PARAMS,
        plan=plan,
        precision=precision,
        panel=panel,
        warp_bytes=shared_bytes(plan, panel) // plan.warps,
        resident_blocks=max(REGISTER_FILE // (32 * plan.warps * registers(plan, panel)), 1),
        narrow_pitch=all(0 <= 2 * view.row_stride < 2**32 for view in (b, c)),
        b_vectors=_has_vectors(b),
        c_vectors=_has_vectors(c),
    )


def program(plan: "SplitPlan", encoding: SplitEncoding, b: View, c: View) -> Program:
    """Return the launch on tensor cores, and then the one on CUDA cores if any nonzeros are left for them."""
    start, sections, rest = address_of(encoding.data), encoding.sections, encoding.rest
    panel = panel_for(plan, b.columns)
    panels = -(-b.columns // panel)
    sums_bytes = -(-4 * encoding.strips * plan.height * b.columns // UNIT) * UNIT if rest else 0
    pieces = encoding.piece_blocks * panels
    scratch = ScratchSize(sums_bytes + 4 * pieces * plan.height * panel, pieces)

    steps = []
    if encoding.blocks:
        arrays = {name: start + offset for name, offset in sections._asdict().items() if name in PARAMS.names}
        values = arrays | {
            "b_pitch": 2 * b.row_stride,
            "c_pitch": 2 * c.row_stride,
            "b_column_stride": b.column_stride,
            "c_column_stride": c.column_stride,
            "pieces": sums_bytes,
            "width": b.columns,
            "blocks": encoding.blocks,
            "to_scratch": bool(rest),
        }
        layers = -(-encoding.blocks // MOST_GRID_Y)
        grid = panels, -(-encoding.blocks // layers), layers
        config = LaunchConfig(grid, 32 * plan.warps, shared_bytes(plan, panel))
        steps.append(Launch(source(plan, encoding.precision, b, c), config, PARAMS, values))
    if plan.rest is None or rest is None:
        return Program(steps, scratch)
    addend = boxes.Addend(start + sections.places, sums_bytes)
    second = boxes.program(plan.rest, cast(Any, rest), b, c, addend=addend)
    return Program([*steps, *second.steps], ScratchSize(*map(max, scratch, second.scratch)))


def _has_vectors(view: View) -> bool:
    """Return whether each row consists of whole, aligned vectors of 16 bytes."""
    return view.column_stride == 1 and view.columns % 8 == view.row_stride % 8 == view.pointer % 16 == 0
