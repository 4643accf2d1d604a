"""The families of kernels. Adding one takes a folder and a line in FAMILIES."""

import re
from dataclasses import asdict
from typing import Any

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations import ACTIVATIONS
from gsparse.ops.spmm.boxes import BOXES
from gsparse.ops.spmm.family import Family, Plan, Problem
from gsparse.ops.spmm.split import SPLIT
from gsparse.ops.spmm.tiles import TILES
from gsparse.runtime.device import Hardware, View

FAMILIES = {
    "tiles": TILES,
    "boxes": BOXES,
    "split": SPLIT,
    "activations": ACTIVATIONS,
}


def strategies() -> list[str]:
    """The names that `strategy=` accepts."""
    return ["auto", *(name for family in FAMILIES.values() for name in family.strategies)]


def family_of(strategy: str) -> Family:
    for family in FAMILIES.values():
        if strategy in family.strategies:
            return family
    if re.match(r"[\w -]+ \(", strategy):
        raise InputError(
            "a printed plan only describes it; in Python, pass op.plan itself, or keep it with op.save and gsparse.load"
        )
    raise InputError(f"unknown strategy {strategy!r}; choose from {', '.join(strategies())}")


def family_name(plan: Plan) -> str:
    return next(name for name, family in FAMILIES.items() if isinstance(plan, family.plan_type))


def source_of_plan(plan: Plan, matrix: Csr, problem: Problem, hardware: Hardware) -> str:
    rows, cols = matrix.shape
    return plan.source(matrix.shape, matrix.precision, problem.view(cols), problem.view(rows), hardware)


def sources_of_plan(plan: Plan, matrix: Csr, problem: Problem, hardware: Hardware) -> list[str]:
    """Those of all kernels that a call may launch."""
    b, c = map(problem.view, matrix.shape[::-1])
    return sources_of_call(plan, matrix.shape, matrix.precision, b, c, hardware)


def sources_of_call(
    plan: Plan, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware
) -> list[str]:
    """Returns the source of each kernel that a call with such operands may launch."""
    second = plan.second_source(shape, precision, b, c, hardware) if hasattr(plan, "second_source") else None
    return [plan.source(shape, precision, b, c, hardware), *filter(None, [second])]


def plan_as_data(plan: Any) -> dict[str, Any]:
    plan = getattr(plan, "base", plan)  # without a language model's kernels, which are stored apart
    return {"family": family_name(plan), "strategy": plan.name, "fields": asdict(plan)}


def plan_from_data(data: Any) -> Plan | None:
    """The plan that `plan_as_data` described, unless it is damaged or from a release with other plans."""
    try:
        return FAMILIES[data["family"]].plan_type.from_fields(data["fields"])
    except (KeyError, TypeError, ValueError):
        return None
