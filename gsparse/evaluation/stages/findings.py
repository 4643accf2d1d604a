"""From what a bench has found to the rows that record it."""

from collections.abc import Callable
from typing import Any

from gsparse.core.protocol import Measurement
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.machine import Machine, commit
from gsparse.evaluation.store.records import Candidate, Outcome

Progress = Callable[[str, int, int], None]  # told each step, with its index and the number of such steps (0: unknown)


def outcome_of(
    case: Case, machine: Machine, shape: tuple[int, int], nnz: int, measurement: Measurement, **found: Any
) -> Outcome:
    measured = {
        "time_us": measurement.time_us,
        "verified": bool(measurement.verified),
        "error": float(measurement.error),
        "failure": measurement.failure,
    }
    return Outcome(case.record(machine, rows=shape[0], cols=shape[1], nnz=nnz, commit=commit(), **measured | found))


def candidate(plan: str, measurement: Measurement, data: str = "") -> Candidate:
    return Candidate(plan, measurement.time_us, measurement.failure, bool(measurement.brief), data)
