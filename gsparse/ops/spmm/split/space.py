"""The split plans worth trying, and the cost model's terms for them."""

import math
from dataclasses import replace
from itertools import product

from gsparse.core.precision import Precision
from gsparse.core.protocol import Terms
from gsparse.matrices.csr import Csr
from gsparse.matrices.features import size_features
from gsparse.ops.spmm.base import Problem, Summary
from gsparse.ops.spmm.boxes import space as boxes
from gsparse.ops.spmm.split.encoding import MAX_VALUES
from gsparse.ops.spmm.split.plan import SplitPlan, panel_for, resident_blocks
from gsparse.ops.spmm.split.strips import (
    HEIGHTS,
    THRESHOLDS,
    WIDTH,
    Selection,
    StripStats,
    find_remainder,
    read_strip_stats,
    strip_stats,
)
from gsparse.runtime.device import Hardware

MIN_REUSE = 1.5  # Each gathered row of B must serve so many nonzeros, in strips of 16.
MIN_DENSE_SHARE = 0.5
BUSY_WARPS = 16  # So many warps keep a multiprocessor busy.
MIN_USEFUL_DEPTH, MAX_USEFUL_DEPTH = 4, 16
LARGEST_TILE = 2048  # A warp with more sums leaves room for too few others.
WHOLE_PLANS, DIVIDED_PLANS = 12, 1


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[SplitPlan]:
    """Return the plans with the lowest estimated times. For "auto" there are none unless tensor cores may pay."""
    asked = strategy != "auto"
    if SplitPlan().unsupported(matrix, hardware):
        return [SplitPlan()] * asked
    if not asked and (problem.layout != "row" or problem.columns % 8):  # B could not be copied in vectors.
        return []

    def estimate(plan: SplitPlan) -> float:
        terms = terms_from(size_features(matrix), strip_stats(matrix, plan.selection), plan, problem, hardware)
        return sum(terms.overheads.values()) + math.hypot(*terms.limits.values())

    def best(count: int, selections: list[Selection]) -> list[SplitPlan]:
        plans = (plan for each in selections for plan in _plans_for(each, matrix, problem, hardware))
        return sorted((plan for plan in plans if not plan.unsupported(matrix, hardware)), key=estimate)[:count]

    whole, divided = _selections(matrix)
    plans = best(WHOLE_PLANS, whole or [Selection(HEIGHTS[0], 1, False)] * asked)
    return plans + best(DIVIDED_PLANS, divided)


def around(plan: SplitPlan, matrix: Csr, problem: Problem, hardware: Hardware) -> list[SplitPlan]:
    """Return the plans that differ from this one in a single choice."""
    sizes = ("depth", "panel", "warps") if plan.rest else ("depth", "panel", "warps", "height")
    changes = [{name: size} for name in sizes for size in (getattr(plan, name) // 2, 2 * getattr(plan, name))]
    changes += [{"stages": plan.stages + step} for step in (-1, 1)]
    plans = [replace(plan, **change) for change in changes]
    if plan.rest:
        rests = boxes.around(plan.rest, find_remainder(matrix, plan.selection).matrix, problem, hardware)
        plans += [replace(plan, rest=rest) for rest in rests]
    else:
        plans.append(replace(plan, similar=not plan.similar))
    return [each for each in plans if each.panel == panel_for(each, problem.columns)]


def least_bytes(plan: SplitPlan, matrix: Csr) -> int:
    stats = strip_stats(matrix, plan.selection)
    return stats.fragments * WIDTH * (2 * plan.height + 4) + 4 * (matrix.nnz - stats.dense_nnz)


def _selections(matrix: Csr) -> tuple[list[Selection], list[Selection]]:
    """Return the selections that give tensor cores all nonzeros, and those that leave CUDA cores the scattered ones."""

    def fragments(height: int, threshold: int, similar: bool) -> int:
        return strip_stats(matrix, Selection(height, threshold, similar)).fragments

    lowest, threshold = HEIGHTS[0], THRESHOLDS[1]
    similar = fragments(lowest, 1, True) < 0.9 * fragments(lowest, 1, False)
    count = fragments(lowest, 1, similar)
    whole = [Selection(*each) for each in product(HEIGHTS, [1], {False, similar})]
    whole = whole if matrix.nnz >= MIN_REUSE * WIDTH * count > 0 else []

    dense = strip_stats(matrix, Selection(lowest, threshold, similar))
    divides = dense.dense_nnz >= MIN_DENSE_SHARE * matrix.nnz and 0 < 2 * dense.fragments < count
    divided = [Selection(lowest, threshold, similar)] * divides
    return [each for each in whole if fragments(*each) * each.height * WIDTH <= MAX_VALUES // 2], divided


def _plans_for(selection: Selection, matrix: Csr, problem: Problem, hardware: Hardware) -> list[SplitPlan]:
    rest = None
    if selection.threshold > 1:
        rest = boxes.shortlist(find_remainder(matrix, selection).matrix, problem, hardware, "banded")[0]
    plain = SplitPlan("split", *selection, rest=rest)
    panels = (panel_for(replace(plain, panel=panel), problem.columns) for panel in (32, 64))
    stats, plans = strip_stats(matrix, selection), []
    for panel in sorted({panel for panel in panels if panel * selection.height <= LARGEST_TILE}):
        work = stats.fragments * -(-problem.columns // panel)
        per_warp = work / (hardware.multiprocessors * BUSY_WARPS)
        depth = 2 ** round(math.log2(min(max(per_warp, MIN_USEFUL_DEPTH), MAX_USEFUL_DEPTH)))
        plans += [replace(plain, panel=panel, depth=each) for each in (depth, 2 * depth)]
        if stats.fragments > 2 * plain.warps * depth * stats.strips:  # Larger blocks leave fewer pieces to add.
            plans.append(replace(plain, panel=panel, depth=depth, warps=2 * plain.warps))
    return plans


# ---- The cost model

# Rough clocks of a multiprocessor.
LAUNCH, TASK, STEP, JOINING, PIECE = 4000, 1500, 200, 2200, 60
L2_BYTES, L1_BYTES = 24, 96  # These pass in one clock.
L1_CAPACITY = 65536  # The pipelines leave so much of L1.


def terms(summary: Summary, plan: SplitPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    return terms_from(summary["size"], read_strip_stats(summary, plan.selection), plan, problem, hardware)


def terms_from(size: Summary, stats: StripStats, plan: SplitPlan, problem: Problem, hardware: Hardware) -> Terms:
    """Return a plan's terms, given the matrix's size and the statistics of its strips."""
    multiprocessors, panel = hardware.multiprocessors, panel_for(plan, problem.columns)
    panels, tile = -(-problem.columns // panel), plan.height * panel
    empty = 0 if plan.rest else -(-size["rows"] // plan.height) - stats.strips
    strips, fragments = max(stats.strips + empty, 1), max(stats.fragments + empty, 1)

    def pieces_of(length: float) -> int:
        return min(math.ceil(length / (plan.depth * plan.warps)), math.ceil(math.sqrt(length)))

    # All strips count as of the mean length, but the longest may outlast the rest.
    mean, longest = fragments / strips, max(stats.longest, 1)
    shared = mean > plan.depth
    tasks = strips * plan.warps * pieces_of(mean) if shared else math.ceil((fragments + strips) / (plan.depth + 1))
    resident = plan.warps * resident_blocks(plan, panel, hardware)
    rounds = tasks * panels / (multiprocessors * resident)
    max_pieces = pieces_of(longest)
    deepest = max(longest / (max_pieces * plan.warps), min(longest, plan.depth))
    serial = max(math.ceil(rounds) * (TASK + STEP * fragments / tasks), TASK + STEP * deepest)

    a_bytes, b_bytes = 2 * WIDTH * (plan.height + 2), 2 * WIDTH * panel
    missed = 1 - min(L1_CAPACITY / max(2 * size["cols"] * problem.columns, 1), 0.9)
    c_bytes = strips * panels * tile * (4 if plan.rest else 2)
    l2 = fragments * panels * (a_bytes + missed * max(b_bytes, 512)) + c_bytes
    l2 += 8 * tile * strips * panels * pieces_of(mean) * (pieces_of(mean) > 1)
    l1 = 2 * fragments * panels * (a_bytes + b_bytes) + 3 * c_bytes + 8 * tile * tasks * panels * shared
    footprint = fragments * a_bytes + 2 * (size["rows"] + size["cols"]) * problem.columns
    left = size["nnz"] - stats.dense_nnz if plan.rest else 0
    rest_bytes = left * (4 + max(2 * problem.columns, 32)) + 2 * size["rows"] * problem.columns + c_bytes

    clock, throughput = hardware.clock_mhz, hardware.clock_mhz * multiprocessors
    return Terms(
        overheads={
            "launch": LAUNCH / clock,
            "joining pieces": (max_pieces > 1) * (JOINING + PIECE * max_pieces * tile / 1024) / clock,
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
            "log nonzeros per gathered row": math.log2(max(stats.dense_nnz / (WIDTH * fragments), 1 / WIDTH)),
            "share left": left / max(size["nnz"], 1),
            "stages": plan.stages,
            "similar": plan.similar,
        },
    )
