"""A split plan and its launches: dense fragments for tensor cores, and a boxes plan for the nonzeros that are left."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import Encoding, unsupported_gpu, unsupported_precision
from gsparse.ops.spmm.boxes import launch as boxes
from gsparse.ops.spmm.boxes.launch import MAX_GRID_Y, REGISTER_FILE
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.program import OPERANDS, Program, render
from gsparse.ops.spmm.split.encoding import UNIT, SplitEncoding, make_encoder
from gsparse.ops.spmm.split.strips import HEIGHTS, WIDTH, Selection
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.memory import ScratchSize

PANELS, WARPS = (8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
MAX_SUMS = 4096  # One warp's sums may take half of the registers that it can have.
MAX_DEPTH, MAX_STAGES = 2**20, 8


@dataclass(frozen=True)
class SplitPlan:
    """A plan that multiplies a matrix's dense fragments on tensor cores, and the rest on CUDA cores."""

    name: str = "split"
    height: int = 16  # A strip has so many rows.
    threshold: int = 1  # A strip's column goes to tensor cores if so many of its rows use it.
    similar: bool = False  # Strips hold rows that share columns, not consecutive ones.
    panel: int = 32  # A warp takes so many columns of B,
    depth: int = 8  # and about so many fragments.
    warps: int = 4  # A block has so many warps.
    stages: int = 3  # Each warp's pipeline holds so many fragments.
    rest: BoxesPlan | None = None  # This multiplies the other nonzeros. A threshold of 1 leaves none.

    @property
    def selection(self) -> Selection:
        return Selection(self.height, self.threshold, self.similar)

    @property
    def deterministic(self) -> bool:
        return self.rest is None or self.rest.deterministic

    @property
    def format(self) -> Hashable:
        return self.selection, self.depth, self.warps, self.stages, self.rest and self.rest.format

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        if reason := self.why_illegal(matrix.precision) or unsupported_gpu(hardware):
            return reason
        if (needed := shared_bytes(self, self.panel)) > hardware.shared_bytes:
            return f"a block needs {needed:,} bytes of shared memory, and this GPU has {hardware.shared_bytes:,}"
        return self.rest.unsupported(matrix, hardware) if self.rest else None

    def why_illegal(self, precision: Precision) -> str | None:
        """Return why the plan is illegal in this precision on any matrix and GPU, or None if it is legal."""
        if reason := unsupported_precision(precision):
            return reason
        if self.height not in HEIGHTS:
            return "a strip has 16, 32 or 64 rows"
        if not 1 <= self.threshold <= self.height:
            return f"the threshold lies between 1 and a strip's {self.height} rows"
        if (self.threshold == 1) != (self.rest is None):
            return "a threshold above 1 needs a partition for CUDA cores, and a threshold of 1 leaves them nothing"
        if self.panel not in PANELS or self.panel * self.height > MAX_SUMS:
            return f"a panel has 8, 16, 32, 64 or 128 columns, and its product with the height is at most {MAX_SUMS}"
        if not (1 <= self.depth <= MAX_DEPTH and 1 <= self.stages <= MAX_STAGES):
            return f"a warp takes 1 to {MAX_DEPTH} fragments, in a ring of 1 to {MAX_STAGES} stages"
        if self.warps not in WARPS:
            return "a block has 1, 2, 4, 8 or 16 warps"
        if 32 * self.warps * registers(self, self.panel) > REGISTER_FILE:
            return f"the sums of {self.warps} warps do not fit a multiprocessor's registers"
        return None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return make_encoder(matrix, self.selection, self.rest, self.depth, self.warps, self.stages)

    def sources(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> list[str]:
        main = render_source(self, precision, b, c)
        return [main, boxes.source(self.rest, shape, precision, b, c, addend=True)] if self.rest else [main]

    def program(self, encoding: SplitEncoding, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        """Return the launch on tensor cores, and then the one on CUDA cores if any nonzeros are left for them."""
        start, sections, rest = address_of(encoding.data), encoding.sections, encoding.rest
        panel = panel_for(self, b.columns)
        panels = -(-b.columns // panel)
        sums_bytes = -(-4 * encoding.strips * self.height * b.columns // UNIT) * UNIT if rest else 0
        pieces = encoding.piece_blocks * panels
        scratch = ScratchSize(sums_bytes + 4 * pieces * self.height * panel, pieces)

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
            layers = -(-encoding.blocks // MAX_GRID_Y)
            grid = panels, -(-encoding.blocks // layers), layers
            config = LaunchConfig(grid, 32 * self.warps, shared_bytes(self, panel))
            steps.append(Launch(render_source(self, encoding.precision, b, c), config, PARAMS, values))
        if self.rest is None or rest is None:
            return Program(steps, scratch)
        addend = boxes.Addend(start + sections.places, sums_bytes)
        second = boxes.program(self.rest, cast(Any, rest), b, c, addend=addend)
        return Program([*steps, *second.steps], ScratchSize(*map(max, scratch, second.scratch)))

    def __str__(self) -> str:
        options = [f"panels of {self.panel}", f"depth {self.depth}", f"{self.warps} warps", f"{self.stages} stages"]
        strips = f"{self.name} ({', '.join(options)}): strips of {self.height}{' similar' * self.similar} rows"
        if self.rest is None:
            return f"{strips} on tensor cores"
        return f"{strips}, columns of {self.threshold} or more on tensor cores; the rest by {self.rest}"


# ---- Launches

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


def panel_for(plan: SplitPlan, columns: int) -> int:
    """Return the plan's panel, or a narrower one that covers B."""
    return min(plan.panel, max(1 << (columns - 1).bit_length(), 8))


def shared_bytes(plan: SplitPlan, panel: int) -> int:
    """Return a block's shared memory: a pipeline for each warp, which holds the warp's sums at the end."""
    return plan.warps * max(plan.stages * (2 * WIDTH * (panel + plan.height) + UNIT), 4 * plan.height * panel)


def registers(plan: SplitPlan, panel: int) -> int:
    """Return each thread's budget of registers, for its sums and their operands."""
    sums = plan.height * panel // 32
    return 64 if sums <= 16 else 80 if sums <= 32 else 128 if sums <= 64 else 255


def resident_blocks(plan: SplitPlan, panel: int, hardware: Hardware) -> int:
    by_memory = hardware.blocks_that_fit(shared_bytes(plan, panel))
    return max(min(hardware.registers // (32 * plan.warps * registers(plan, panel)), by_memory), 1)


def render_source(plan: SplitPlan, precision: Precision, b: View, c: View) -> str:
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


def _has_vectors(view: View) -> bool:
    """Return whether each row consists of whole, aligned vectors of 16 bytes."""
    return view.column_stride == 1 and view.columns % 8 == view.row_stride % 8 == view.pointer % 16 == 0
