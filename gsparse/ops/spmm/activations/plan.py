"""The plans for sparse activations, those worth timing, and their rough times."""

import reprlib
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.core.protocol import Terms
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations import launch
from gsparse.ops.spmm.activations.launch import FIXED_MICROSECONDS, USUAL_SPARSITY, Schedule, pitch_of
from gsparse.ops.spmm.base import Encoding, Plan, Problem, Summary, unsupported_gpu, unsupported_precision
from gsparse.ops.spmm.program import Program
from gsparse.runtime.device import Hardware, View

NAME = "activations"
MAX_WEIGHTS = 2**31 - 1  # Zeros and padding take memory too.


@dataclass(frozen=True)
class ActivationsPlan:
    """A threshold, which decides the result, and a schedule, which decides the speed."""

    schedule: Schedule | None = None  # None leaves the schedule to a search, as a written plan does.
    threshold: float = 0.0

    @property
    def name(self) -> str:
        return NAME

    @property
    def format(self) -> Hashable:
        return NAME

    @property
    def deterministic(self) -> bool:
        return True

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        rows, cols = matrix.shape
        if reason := unsupported_precision(matrix.precision) or unsupported_gpu(hardware):
            return reason
        if pitch_of(rows) * cols > MAX_WEIGHTS:
            return f"it would store {pitch_of(rows) * cols:,} weights, zeros included, and the limit is {MAX_WEIGHTS:,}"
        if not is_threshold(self.threshold):
            return "a threshold is finite and not negative"
        return self.schedule.unsupported(cols, hardware) if self.schedule else None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return lambda values: launch.encode(matrix.with_values(values))

    def sources(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> list[str]:
        if launch.is_wide(shape, b, c, hardware):
            return [launch.wide_source(precision, b), launch.recomputing_source(precision)]
        return [launch.source(self.serving(shape, b.columns, hardware), precision, b)]

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        if launch.is_wide(encoding.shape, b, c, hardware):
            return launch.wide_program(self.threshold, encoding, b, c, hardware)
        schedule = self.serving(encoding.shape, b.columns, hardware)
        dependent = dependent_launch and hardware.arch >= 90
        return launch.program(schedule, self.threshold, encoding, b, c, dependent)

    def serving(self, shape: tuple[int, int], columns: int, hardware: Hardware) -> Schedule:
        """Return the plan's schedule or, for a width that needs another panel, the best-ranked one for that width."""
        if self.schedule and self.schedule.panel == launch.panel_for(columns):
            return self.schedule
        return launch.ranked(shape, columns, hardware)[0]

    def __str__(self) -> str:
        return f"{NAME} (threshold {self.threshold:g}): {self.schedule or 'the best-ranked schedule'}"


def is_threshold(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    # NumPy would compare in the value's own type, where the limit is infinite.
    return is_number and 0 <= (value.item() if isinstance(value, np.generic) else value) <= sys.float_info.max


def checked_threshold(value: Any, where: str = "the threshold") -> float:
    if not is_threshold(value):
        raise InputError(f"{where} must be a finite number that is not negative, not {reprlib.repr(value)}")
    return float(value)


def threshold_of(plan: object) -> float:
    """Return the threshold that a plan of any family applies to B."""
    return plan.threshold if isinstance(plan, ActivationsPlan) else 0.0


def with_threshold(plan: Plan | None, threshold: float) -> Any:
    """Return the same plan with this threshold if it can apply one, and else a plan that can."""
    if isinstance(plan, ActivationsPlan):
        return replace(plan, threshold=threshold)
    return ActivationsPlan(None, threshold) if threshold else plan


# ---- The search space

TIMED = 12


def is_open(strategy: object) -> bool:
    """Return whether a strategy asks for this family, and leaves the schedule to a search."""
    return strategy == NAME or (isinstance(strategy, ActivationsPlan) and strategy.schedule is None)


def with_zeros(problem: Problem) -> Problem:
    """Return the problem with the usual share of zeros in B, unless it states its own."""
    return replace(problem, activation_sparsity=problem.activation_sparsity or USUAL_SPARSITY)


def has_threshold(matrix: Csr, problem: Problem, hardware: Hardware) -> bool:
    """Return whether the problem needs this family. Otherwise its worth depends on B, which "auto" never sees."""
    return problem.threshold > 0


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[ActivationsPlan]:
    if strategy == "auto" and not problem.threshold:
        return []
    b, c = map(problem.view, matrix.shape[::-1])
    count = 1 if launch.is_wide(matrix.shape, b, c, hardware) else TIMED
    schedules = launch.ranked(matrix.shape, problem.columns, hardware)[:count]
    return [ActivationsPlan(schedule, problem.threshold) for schedule in schedules]


def least_bytes(plan: ActivationsPlan, matrix: Csr) -> int:
    return pitch_of(matrix.shape[0]) * matrix.shape[1] * matrix.precision.itemsize


def terms(summary: Summary, plan: ActivationsPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    """Return a plan's rough times. They serve only explanations, since the family ranks itself and has no rival."""
    rows, cols = shape = summary["size"]["rows"], summary["size"]["cols"]
    share_read = 1 - problem.activation_sparsity**problem.columns
    memory = share_read * rows * cols * precision.itemsize / hardware.memory_bandwidth
    wasted = launch.waste(plan.schedule, shape, hardware) * (FIXED_MICROSECONDS + memory) if plan.schedule else 0
    return Terms({"launch": FIXED_MICROSECONDS, "schedule": wasted}, {"memory": memory}, {"share read": share_read})
