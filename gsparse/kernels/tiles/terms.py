"""What the cost model knows of a tiles plan. It is asked only where other families have a chance too."""

import math

from gsparse.kernels.family import Problem, Summary, Terms
from gsparse.kernels.tiles.encoding import tile_counts
from gsparse.kernels.tiles.formats.format import TILE
from gsparse.kernels.tiles.plan import TilesPlan
from gsparse.kernels.tiles.schedules import deal
from gsparse.precision import Precision
from gsparse.runtime.device import Hardware

# Rough clocks of a multiprocessor.
LAUNCH, STEP, ADDING_UP, TILE_WORK, TILE_WORK_PER_COLUMN = 4500, 900, 2500, 70, 2
PRODUCTS_PER_CLOCK = 1500


def terms(summary: Summary, plan: TilesPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    size, multiprocessors = summary["size"], hardware.multiprocessors
    shape = size["rows"], size["cols"]
    tiles = math.prod(tile_counts(shape))
    nbytes = 2.75 * size["nnz"] + 320 * tiles if plan.name == "tile_delta" else 2 * size["nnz"] + 512 * tiles
    nbytes += sum(shape) * problem.columns * precision.itemsize

    dealt, warps = deal(plan, shape, problem.columns, hardware), plan.row_warps * plan.k_warps
    steps = -(-dealt.row_blocks * dealt.steps // dealt.blocks)
    blocks = -(-dealt.blocks * dealt.panels // multiprocessors)  # of the busiest multiprocessor
    waves = -(-blocks // max(plan.resident // warps, 1))
    serial, work = waves * steps * STEP, blocks * warps * steps * (TILE_WORK + TILE_WORK_PER_COLUMN * plan.panel)
    sharers = dealt.blocks / dealt.row_blocks
    if plan.expand:
        serial, sharers, nbytes = LAUNCH, 1, nbytes + 4 * tiles * TILE**2
        work = tiles * (TILE_WORK + TILE**2 * problem.columns / PRODUCTS_PER_CLOCK) / multiprocessors

    clock = hardware.clock_mhz
    return Terms(
        overheads={"launch": LAUNCH / clock, "adding up": (sharers > 1) * ADDING_UP / clock},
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
        },
    )
