"""The instructions, bytes and clocks that a part's workload takes, before any GPU's limits come in."""

import math
from typing import NamedTuple

from gsparse.core.precision import Precision
from gsparse.ops.spmm.boxes.parts import WARP, Part
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.boxes.workload import Workload

LATENCY, BARRIER = 300, 60  # These are rough numbers of clocks.


class Counts(NamedTuple):
    """The totals of one or more parts, for one panel of B."""

    gathers: float = 1
    slots: float = 1  # Slots hold gathers and padding.
    blocks: float = 1
    warps: float = 1
    steps: float = 0  # The steps of all warps together.
    pieces: float = 0
    nbytes: float = 1  # The bytes of A.
    instructions: float = 0
    shuffles: float = 0
    loose_lines: float = 0  # The accesses to A and C that do not coalesce.
    block_clocks: float = 1  # The total time that blocks stay resident, if they wait only for their own loads.
    block_squares: float = 0
    class_squares: float = 0
    # These are weighted by the number of gathers.
    log_load: float = 0
    log_team: float = 0
    sorted: float = 0
    multirow: float = 0
    joined: float = 0
    nested: float = 0
    even: float = 0
    # Parts combine these by their maximum.
    longest_clocks: float = 0
    fix_up_clocks: float = 0


def counts_of(plan: BoxesPlan, part: Part, work: Workload, precision: Precision, index_bytes: int) -> Counts:
    """Count the instructions, bytes and clocks of a part's workload, before any limits of the GPU apply."""
    scheme, threads = part.scheme(plan.geometry), WARP // plan.lanes
    warps, sums = work.passes * plan.block_size / WARP, plan.bundle * plan.vectors * plan.vector
    steps, gathers = warps * work.steps, work.nonzeros
    slots = steps * threads * part.load
    stored = slots if plan.interleave else gathers + work.boxes * scheme.team * (part.load - 1) / 2

    # A warp's instructions: in each step, at its two ends, and where a row ends within a box.
    widened = (plan.vectors * plan.vector + plan.bundle) * (precision.itemsize == 2)
    step = 6 + part.load * (3 + plan.vectors + sums + widened + plan.bundle * (plan.bundle > 1) + 2 * scheme.multirow)
    rounds = math.log2(min(scheme.team, threads) if scheme.join == "thread" else 2 * threads)
    barriers = scheme.team > threads or scheme.join == "block"
    writing = 10 + sums + 6 * plan.bundle
    ends = 50 + 12 * plan.arithmetic + 2 * rounds * sums + barriers * (10 + 2 * sums) + writing
    marks = min(work.rows, steps * part.load) * writing * scheme.multirow

    # The clocks of a warp that waits for each load in turn.
    waits = 1 + (not work.even) + scheme.multirow + (len(part.cuts) > 1) + (plan.similar and plan.bundle > 1)
    fixed = waits * LATENCY + barriers * BARRIER + 2 * ends + 20 * rounds
    per_step = LATENCY + 2 * (step + marks / max(steps, 1))
    adders = scheme.team if scheme.team * plan.lanes == plan.block_size else 1
    additions = work.most_pieces / 16 if plan.atomic else math.ceil(work.most_pieces / adders / (4 if sums <= 8 else 1))
    return Counts(
        gathers=gathers,
        slots=slots,
        blocks=work.blocks,
        warps=warps,
        steps=steps,
        pieces=work.pieces,
        nbytes=stored * (index_bytes + plan.bundle * precision.itemsize) + work.boxes * (2 if plan.arithmetic else 4),
        instructions=steps * step + warps * ends + marks,
        shuffles=warps * rounds * sums * precision.accumulator.itemsize / 4,
        loose_lines=(not plan.interleave) * 2 * steps * threads + scheme.multirow * work.rows,
        block_clocks=work.passes * (fixed + work.block_steps * per_step),
        block_squares=work.block_squares,
        class_squares=work.class_squares,
        log_load=gathers * math.log2(part.load),
        log_team=gathers * math.log2(scheme.team),
        sorted=gathers * part.sort,
        multirow=gathers * scheme.multirow,
        joined=gathers * (scheme.join != "thread"),
        nested=gathers * (len(part.cuts) > 1),
        even=gathers * work.even,
        longest_clocks=fixed + work.most_steps * per_step,
        fix_up_clocks=(work.pieces > 0) * (3 + additions) * LATENCY,
    )
