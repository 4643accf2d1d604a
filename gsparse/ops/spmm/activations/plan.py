"""An activations plan: a threshold, which decides the result, and a schedule, which decides the speed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations import launch
from gsparse.ops.spmm.activations.encoding import encode, pitch_of
from gsparse.ops.spmm.activations.schedules import Schedule, panel_for, ranked
from gsparse.ops.spmm.activations.threshold import is_threshold
from gsparse.ops.spmm.family import Encoding, Plan
from gsparse.ops.spmm.program import Program
from gsparse.ops.spmm.tensor_cores import objection_to_gpu, objection_to_precision
from gsparse.runtime.device import Hardware, View

NAME = "activations"
MOST_WEIGHTS = 2**31 - 1  # zeros and padding take memory too


@dataclass(frozen=True)
class ActivationsPlan:
    schedule: Schedule | None = None  # None leaves it open, as a written plan does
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
        if objection := objection_to_precision(matrix.precision) or objection_to_gpu(hardware):
            return objection
        if pitch_of(rows) * cols > MOST_WEIGHTS:
            return (
                f"it would store {pitch_of(rows) * cols:,} weights, zeros included, and the limit is {MOST_WEIGHTS:,}"
            )
        if not is_threshold(self.threshold):
            return "a threshold is finite and not negative"
        return self.schedule.unsupported(cols, hardware) if self.schedule else None

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        return lambda values: encode(matrix.with_values(values))

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        if launch.is_wide(shape, b, c, hardware):
            return launch.wide_source(precision, b)
        return launch.source(self.serving(shape, b.columns, hardware), precision, b)

    def second_source(
        self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware
    ) -> str | None:
        """Returns the source of the kernel that follows cuBLAS, if the call uses that."""
        return launch.recomputing_source(precision) if launch.is_wide(shape, b, c, hardware) else None

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        if launch.is_wide(encoding.shape, b, c, hardware):
            return launch.wide_program(self.threshold, encoding, b, c, hardware)
        schedule = self.serving(encoding.shape, b.columns, hardware)
        dependent = dependent_launch and hardware.arch >= 90
        return launch.program(schedule, self.threshold, encoding, b, c, dependent)

    def serving(self, shape: tuple[int, int], columns: int, hardware: Hardware) -> Schedule:
        """Its own schedule, or for a width that needs another panel, the likeliest for that width."""
        if self.schedule and self.schedule.panel == panel_for(columns):
            return self.schedule
        return ranked(shape, columns, hardware)[0]

    def __str__(self) -> str:
        return f"{NAME} (threshold {self.threshold:g}): {self.schedule or 'the likeliest schedule'}"


def threshold_of(plan: object) -> float:
    return plan.threshold if isinstance(plan, ActivationsPlan) else 0.0


def with_threshold(plan: Plan | None, threshold: float) -> Any:
    """The same plan if it can apply this threshold, and else one that can."""
    if isinstance(plan, ActivationsPlan):
        return replace(plan, threshold=threshold)
    return ActivationsPlan(None, threshold) if threshold else plan
