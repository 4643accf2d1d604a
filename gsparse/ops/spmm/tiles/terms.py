"""What the cost model knows of a tiles plan. It is asked only where other families have a chance too."""

import math

from gsparse.core.precision import Precision
from gsparse.core.protocol import Terms
from gsparse.ops.spmm.family import Problem, Summary
from gsparse.ops.spmm.tiles.encoding import tile_counts
from gsparse.ops.spmm.tiles.formats.format import TILE
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.ops.spmm.tiles.schedules import deal
from gsparse.runtime.device import Hardware

# Rough clocks of a multiprocessor.
LAUNCH, STEP, TILE_WORK, ADDING_UP = 5000, 900, 100, 1000
TILE_WORK_PER_COLUMN, SUMS_PER_COLUMN = 11, 80
PRODUCTS_PER_CLOCK = 1500
FORMAT_BYTES = {"tile_delta": (2.75, 320), "tile_block": (2.2, 32)}  # for each nonzero and each tile


def terms(summary: Summary, plan: TilesPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    size, multiprocessors = summary["size"], hardware.multiprocessors
    shape = size["rows"], size["cols"]
    tiles = math.prod(tile_counts(shape))
    per_nonzero, per_tile = FORMAT_BYTES.get(plan.name, (2, 512))
    if quantised := plan.quantised:
        per_nonzero, per_tile = 0, quantised.tile_bytes(size["nnz"] // tiles)
    nbytes = per_nonzero * size["nnz"] + per_tile * tiles + sum(shape) * problem.columns * precision.itemsize

    dealt, warps = deal(plan, shape, problem.columns, hardware), plan.row_warps * plan.k_warps
    steps = -(-dealt.row_blocks * dealt.steps // dealt.blocks)
    blocks = -(-dealt.blocks * dealt.panels // multiprocessors)  # of the busiest multiprocessor
    waves = -(-blocks // max(plan.resident // warps, 1))
    serial = waves * steps * STEP
    work: float = blocks * warps * steps * (TILE_WORK + TILE_WORK_PER_COLUMN * plan.panel)
    sharers = dealt.blocks / dealt.row_blocks
    if plan.expand:
        serial, waves, sharers, nbytes = LAUNCH, 0, 1, nbytes + 4 * tiles * TILE**2
        work = tiles * (TILE_WORK + TILE**2 * problem.columns / PRODUCTS_PER_CLOCK) / multiprocessors

    clock = hardware.clock_mhz
    return Terms(
        overheads={
            "launch": LAUNCH / clock,
            "writing sums": waves * SUMS_PER_COLUMN * plan.panel / clock,
            "adding up": (sharers > 1) * (ADDING_UP + SUMS_PER_COLUMN * plan.panel * plan.row_warps) / clock,
        },
        limits={"latency": serial / clock, "work": work / clock, "memory": nbytes / hardware.memory_bandwidth},
        traits={
            "density": size["nnz"] / (tiles * TILE**2),
            "log panel": math.log2(plan.panel),
            "log warps": math.log2(warps),
            "log row warps": math.log2(plan.row_warps),
            "log blocks on a row": math.log2(max(sharers, 1)),
            "log blocks per multiprocessor": math.log2(dealt.blocks * dealt.panels / multiprocessors),
            "stages": plan.stages,
            "cluster": plan.cluster,
            "stream-K": plan.split == 0,
        },
    )
