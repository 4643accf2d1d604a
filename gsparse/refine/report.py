"""What the judge's child process is asked, and what it finds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from gsparse.core.launch import LaunchConfig
from gsparse.refine.rewriting import Candidate
from gsparse.refine.subject import Subject


class Job(NamedTuple):
    subject: Subject
    gpu: int | None  # None for the emulator
    candidate: Candidate
    incumbent: Candidate | None  # None if the candidate is the incumbent
    call_seconds: float  # after which one call counts as endless
    seconds: float


@dataclass(frozen=True)
class Launch:
    name: str  # of the plan's own launch
    source: str
    shape: LaunchConfig
    parameters: str  # in words
    parameter_bytes: int
    registers: int | None = None
    spill_bytes: int | None = None
    time_us: float | None = None


@dataclass(frozen=True)
class Times:
    """Microseconds for a call, in samples that alternate with the rival's."""

    usual: list[float]
    wiped: list[float]  # with C and scratch memory wiped before each call, which takes time too


@dataclass(frozen=True)
class Report:
    """On a candidate that is correct."""

    layout: str
    least_bytes: int
    call_seconds: float  # the longest that the host waited for a call
    launches: list[Launch] = field(default_factory=list)
    times: Times | None = None  # None on the emulator
    incumbent_times: Times | None = None

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        launches = [Launch(**each | {"shape": _shape(*each["shape"])}) for each in data["launches"]]
        times = {name: data[name] and Times(**data[name]) for name in ("times", "incumbent_times")}
        return cls(data["layout"], data["least_bytes"], data["call_seconds"], launches, **times)

    @property
    def slowest(self) -> Launch:
        """The launch that a model is asked to rewrite. Without times, the one with the most threads."""
        return max(self.launches, key=lambda each: each.time_us or _threads(each.shape))


def _shape(grid: list[int], *rest: Any) -> LaunchConfig:
    x, y, z = grid
    return LaunchConfig((x, y, z), *rest)


def _threads(shape: LaunchConfig) -> int:
    x, y, z = shape.grid
    return x * y * z * shape.threads
