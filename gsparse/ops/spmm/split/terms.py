"""What the cost model knows of a split plan."""

import math

from gsparse.core.precision import Precision
from gsparse.core.protocol import Terms
from gsparse.ops.spmm.family import Problem, Summary
from gsparse.ops.spmm.split import launch
from gsparse.ops.spmm.split.features import census_in
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.ops.spmm.split.strips import WIDTH, Census
from gsparse.runtime.device import Hardware

# Rough clocks of a multiprocessor.
LAUNCH, TASK, STEP, JOINING, PIECE = 4000, 1500, 200, 2200, 60
L2_BYTES, L1_BYTES = 24, 96  # in a clock
L1_CAPACITY = 65536  # what the rings leave of it


def terms(summary: Summary, plan: SplitPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    return terms_from(summary["size"], census_in(summary, plan.selection), plan, problem, hardware)


def terms_from(size: Summary, census: Census, plan: SplitPlan, problem: Problem, hardware: Hardware) -> Terms:
    multiprocessors, panel = hardware.multiprocessors, launch.panel_for(plan, problem.columns)
    panels, tile = -(-problem.columns // panel), plan.height * panel
    empty = 0 if plan.rest else -(-size["rows"] // plan.height) - census.strips
    strips, fragments = max(census.strips + empty, 1), max(census.fragments + empty, 1)

    def pieces_of(length: float) -> int:
        return min(math.ceil(length / (plan.depth * plan.warps)), math.ceil(math.sqrt(length)))

    # All strips count as of the mean length, but the longest may outlast the rest.
    mean, longest = fragments / strips, max(census.longest, 1)
    shared = mean > plan.depth
    tasks = strips * plan.warps * pieces_of(mean) if shared else math.ceil((fragments + strips) / (plan.depth + 1))
    resident = plan.warps * launch.resident_blocks(plan, panel, hardware)
    rounds = tasks * panels / (multiprocessors * resident)
    most_pieces = pieces_of(longest)
    deepest = max(longest / (most_pieces * plan.warps), min(longest, plan.depth))
    serial = max(math.ceil(rounds) * (TASK + STEP * fragments / tasks), TASK + STEP * deepest)

    a_bytes, b_bytes = 2 * WIDTH * (plan.height + 2), 2 * WIDTH * panel
    missed = 1 - min(L1_CAPACITY / max(2 * size["cols"] * problem.columns, 1), 0.9)
    c_bytes = strips * panels * tile * (4 if plan.rest else 2)
    l2 = fragments * panels * (a_bytes + missed * max(b_bytes, 512)) + c_bytes
    l2 += 8 * tile * strips * panels * pieces_of(mean) * (pieces_of(mean) > 1)
    l1 = 2 * fragments * panels * (a_bytes + b_bytes) + 3 * c_bytes + 8 * tile * tasks * panels * shared
    footprint = fragments * a_bytes + 2 * (size["rows"] + size["cols"]) * problem.columns
    left = size["nnz"] - census.dense_nnz if plan.rest else 0
    rest_bytes = left * (4 + max(2 * problem.columns, 32)) + 2 * size["rows"] * problem.columns + c_bytes

    clock, throughput = hardware.clock_mhz, hardware.clock_mhz * multiprocessors
    return Terms(
        overheads={
            "launch": LAUNCH / clock,
            "joining pieces": (most_pieces > 1) * (JOINING + PIECE * most_pieces * tile / 1024) / clock,
            "second launch": (left > 0) * LAUNCH / clock,
            "CUDA cores": (left > 0) * rest_bytes / (L2_BYTES * throughput),
        },
        limits={
            "latency": serial / clock,
            "L1": l1 / (L1_BYTES * throughput),
            "L2": l2 / (L2_BYTES * throughput),
            "memory": footprint * min(footprint / hardware.l2_bytes, 1) / hardware.memory_bandwidth,
        },
        traits={
            "log height": math.log2(plan.height),
            "log panel": math.log2(panel),
            "log warps": math.log2(plan.warps),
            "log fragments per task": math.log2(fragments / tasks),
            "log rounds": math.log2(rounds),
            "log nonzeros per gathered row": math.log2(max(census.dense_nnz / (WIDTH * fragments), 1 / WIDTH)),
            "share left": left / max(size["nnz"], 1),
            "stages": plan.stages,
            "similar": plan.similar,
        },
    )
