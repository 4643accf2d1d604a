"""The plans worth timing, and their rough times."""

from dataclasses import replace

from gsparse.core.precision import Precision
from gsparse.core.protocol import Terms
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations.encoding import pitch_of
from gsparse.ops.spmm.activations.launch import is_wide
from gsparse.ops.spmm.activations.plan import NAME, ActivationsPlan
from gsparse.ops.spmm.activations.schedules import FIXED_MICROSECONDS, USUAL_SPARSITY, ranked, waste
from gsparse.ops.spmm.family import Problem, Summary
from gsparse.runtime.device import Hardware

TIMED = 12


def is_open(strategy: object) -> bool:
    """Whether it asks for this family, and leaves the schedule to a search."""
    return strategy == NAME or (isinstance(strategy, ActivationsPlan) and strategy.schedule is None)


def with_zeros(problem: Problem) -> Problem:
    return replace(problem, activation_sparsity=problem.activation_sparsity or USUAL_SPARSITY)


def has_threshold(matrix: Csr, problem: Problem, hardware: Hardware) -> bool:
    """Return whether the problem needs this family. Otherwise its worth depends on B, which "auto" never sees."""
    return problem.threshold > 0


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[ActivationsPlan]:
    if strategy == "auto" and not problem.threshold:
        return []
    b, c = map(problem.view, matrix.shape[::-1])
    count = 1 if is_wide(matrix.shape, b, c, hardware) else TIMED
    schedules = ranked(matrix.shape, problem.columns, hardware)[:count]
    return [ActivationsPlan(schedule, problem.threshold) for schedule in schedules]


def least_bytes(plan: ActivationsPlan, matrix: Csr) -> int:
    return pitch_of(matrix.shape[0]) * matrix.shape[1] * matrix.precision.itemsize


def terms(summary: Summary, plan: ActivationsPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    """Only for explanations: the family ranks itself, and has no rival."""
    rows, cols = shape = summary["size"]["rows"], summary["size"]["cols"]
    share_read = 1 - problem.activation_sparsity**problem.columns
    memory = share_read * rows * cols * precision.itemsize / hardware.memory_bandwidth
    wasted = waste(plan.schedule, shape, hardware) * (FIXED_MICROSECONDS + memory) if plan.schedule else 0
    return Terms({"launch": FIXED_MICROSECONDS, "schedule": wasted}, {"memory": memory}, {"share read": share_read})
