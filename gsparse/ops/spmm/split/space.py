"""The split plans worth trying."""

import math
from dataclasses import replace
from itertools import product

from gsparse.matrices.csr import Csr
from gsparse.matrices.features import size_features
from gsparse.ops.spmm.boxes import space as boxes
from gsparse.ops.spmm.family import Problem
from gsparse.ops.spmm.split.encoding import MOST_VALUES
from gsparse.ops.spmm.split.launch import panel_for
from gsparse.ops.spmm.split.plan import HEIGHTS, SplitPlan
from gsparse.ops.spmm.split.strips import THRESHOLDS, WIDTH, Selection, census, remainder
from gsparse.ops.spmm.split.terms import terms_from
from gsparse.runtime.device import Hardware

LEAST_REUSE = 1.5  # nonzeros for each gathered row of B, in strips of 16
LEAST_DENSE_SHARE = 0.5
BUSY_WARPS = 16  # for each multiprocessor
SHALLOWEST, DEEPEST = 4, 16
LARGEST_TILE = 2048  # a warp with more sums leaves room for too few others
WHOLE_PLANS, DIVIDED_PLANS = 12, 1


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[SplitPlan]:
    asked = strategy != "auto"
    if SplitPlan().unsupported(matrix, hardware):
        return [SplitPlan()] * asked
    if not asked and (problem.layout != "row" or problem.columns % 8):  # B could not be copied in vectors
        return []

    def estimate(plan: SplitPlan) -> float:
        terms = terms_from(size_features(matrix), census(matrix, plan.selection), plan, problem, hardware)
        return sum(terms.overheads.values()) + math.hypot(*terms.limits.values())

    def best(count: int, selections: list[Selection]) -> list[SplitPlan]:
        plans = (plan for each in selections for plan in _launches(each, matrix, problem, hardware))
        return sorted((plan for plan in plans if not plan.unsupported(matrix, hardware)), key=estimate)[:count]

    whole, divided = _selections(matrix)
    plans = best(WHOLE_PLANS, whole or [Selection(HEIGHTS[0], 1, False)] * asked)
    return plans + best(DIVIDED_PLANS, divided)


def around(plan: SplitPlan, matrix: Csr, problem: Problem, hardware: Hardware) -> list[SplitPlan]:
    sizes = ("depth", "panel", "warps") if plan.rest else ("depth", "panel", "warps", "height")
    changes = [{name: size} for name in sizes for size in (getattr(plan, name) // 2, 2 * getattr(plan, name))]
    changes += [{"stages": plan.stages + step} for step in (-1, 1)]
    plans = [replace(plan, **change) for change in changes]
    if plan.rest:
        rests = boxes.around(plan.rest, remainder(matrix, plan.selection), problem, hardware)
        plans += [replace(plan, rest=rest) for rest in rests]
    else:
        plans.append(replace(plan, similar=not plan.similar))
    return [each for each in plans if each.panel == panel_for(each, problem.columns)]


def _selections(matrix: Csr) -> tuple[list[Selection], list[Selection]]:
    """Those that give tensor cores all nonzeros, and those that leave CUDA cores the scattered ones."""

    def fragments(height: int, threshold: int, similar: bool) -> int:
        return census(matrix, Selection(height, threshold, similar)).fragments

    lowest, threshold = HEIGHTS[0], THRESHOLDS[1]
    similar = fragments(lowest, 1, True) < 0.9 * fragments(lowest, 1, False)
    count = fragments(lowest, 1, similar)
    whole = [Selection(*each) for each in product(HEIGHTS, [1], {False, similar})]
    whole = whole if matrix.nnz >= LEAST_REUSE * WIDTH * count > 0 else []

    dense = census(matrix, Selection(lowest, threshold, similar))
    divides = dense.dense_nnz >= LEAST_DENSE_SHARE * matrix.nnz and 0 < 2 * dense.fragments < count
    divided = [Selection(lowest, threshold, similar)] * divides
    return [each for each in whole if fragments(*each) * each.height * WIDTH <= MOST_VALUES // 2], divided


def _launches(selection: Selection, matrix: Csr, problem: Problem, hardware: Hardware) -> list[SplitPlan]:
    rest = None
    if selection.threshold > 1:
        rest = boxes.shortlist(remainder(matrix, selection), problem, hardware, "banded")[0]
    plain = SplitPlan("split", *selection, rest=rest)
    panels = (panel_for(replace(plain, panel=panel), problem.columns) for panel in (32, 64))
    counted, plans = census(matrix, selection), []
    for panel in sorted({panel for panel in panels if panel * selection.height <= LARGEST_TILE}):
        work = counted.fragments * -(-problem.columns // panel)
        depth = 2 ** round(math.log2(min(max(work / (hardware.multiprocessors * BUSY_WARPS), SHALLOWEST), DEEPEST)))
        plans += [replace(plain, panel=panel, depth=each) for each in (depth, 2 * depth)]
        if counted.fragments > 2 * plain.warps * depth * counted.strips:  # larger blocks leave fewer pieces to add
            plans.append(replace(plain, panel=panel, depth=depth, warps=2 * plain.warps))
    return plans
