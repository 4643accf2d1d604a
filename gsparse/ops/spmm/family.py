"""What a family of kernels provides: a plan type that encodes a matrix and turns a call's shape into launches."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, Self

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.program import Program
from gsparse.runtime.device import Hardware, Layout, View


@dataclass(frozen=True)
class Problem:
    """The call that a plan is tuned for."""

    columns: int
    layout: Layout = "row"
    cold: bool = False  # the matrix comes from memory at each call, as a model's weights do
    dependent_launch: bool = False  # a kernel may start while the one before it ends
    activation_sparsity: float = 0.0  # the share of each column of B that is zero

    def view(self, rows: int) -> View:
        """A contiguous B or C of this problem, at an aligned address."""
        return View(0, rows, self.columns, *((self.columns, 1) if self.layout == "row" else (1, rows)))


@dataclass(frozen=True, eq=False)
class Encoding:
    """A matrix in a plan's format. Each family adds what its kernels need to find their way in `data`."""

    shape: tuple[int, int]
    precision: Precision
    data: Array  # bytes

    def decode(self) -> Csr:
        raise NotImplementedError

    def overwrite(self, other: Self) -> bool:
        """Takes in another matrix of the same format, unless the launches made for this one would not suit it."""
        if self.data.nbytes != other.data.nbytes or self._layout() != other._layout():
            return False
        self.data[...] = other.data
        return True

    def _layout(self) -> list:
        """Returns all that a launch takes from this encoding, but for the address of its bytes."""
        values = (getattr(self, each.name) for each in fields(self) if each.name != "data")
        return [value._layout() if isinstance(value, Encoding) else value for value in values]


class Plan(Protocol):
    """A frozen dataclass that says everything about a kernel. `str()` describes it in one line."""

    @property
    def name(self) -> str:
        """The strategy that it belongs to."""

    @property
    def format(self) -> Hashable:
        """Plans whose formats are equal share one encoding."""

    @property
    def deterministic(self) -> bool:
        """Whether equal operands give equal bits at every call."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""

    def objection(self, matrix: Csr, hardware: Hardware) -> str | None:
        """Why it cannot serve this matrix on this GPU, if it cannot."""

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        """Does the work that depends on the pattern; the result encodes any values of that pattern."""

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        """The CUDA text of the kernel that serves such operands."""

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program: ...


Summary = Mapping[str, Any]  # the features of a pattern, by section, as plain data


class Terms(NamedTuple):
    """What the cost model knows of a plan. The times are rough, in microseconds; the model scales each."""

    overheads: dict[str, float]  # they add up
    limits: dict[str, float]  # what each resource would take alone; the slowest all but hides the others
    traits: dict[str, float]  # whatever else may bear on the time
    misfit: str | None = None  # why it should not be proposed for this GPU, though it may be legal


@dataclass(frozen=True)
class Family:
    plan_type: type[Plan]
    strategies: tuple[str, ...]
    # Plans worth timing for one of `strategies` or for "auto", the likeliest winner first.
    shortlist: Callable[[Csr, Problem, Hardware, str], list[Any]]
    # What the cost model knows of a plan. It is quick, and never sees the matrix.
    terms: Callable[[Summary, Any, Problem, Precision, Hardware], Terms]
    # Whether its best plan is all but sure to beat those of the families after it.
    dominates: Callable[[Csr, Problem, Hardware], bool] = lambda matrix, problem, hardware: False
    # Plans that a full search times whatever the model thinks of them.
    landmarks: Callable[[Csr, Problem, Hardware], list[Any]] = lambda matrix, problem, hardware: []
    # A plan's neighbours, one choice away.
    around: Callable[[Any, Csr, Problem, Hardware], list[Any]] = lambda plan, matrix, problem, hardware: []
    # The sections that it adds to a pattern's summary.
    features: Mapping[str, Callable[[Csr], Any]] = field(default_factory=dict)
    # A close lower bound on the bytes of a plan's encoding, found without encoding.
    least_bytes: Callable[[Any, Csr], int] = lambda plan, matrix: matrix.values.nbytes
    # Its shortlist is short and in a good order, so where it has no rival all of it is timed and no model asked.
    ranks_itself: bool = False
