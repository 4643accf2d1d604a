"""What every family of SpMM kernels builds on: the problem, plans, encodings, and the rules of tensor cores."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.protocol import Family, Terms
from gsparse.core.xp import Array, namespace
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.program import Program
from gsparse.runtime.device import Hardware, Layout, View

Result = TypeVar("Result")


def once_per_matrix(compute: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function of a matrix and of further positional arguments, for as long as the matrix lives."""
    results: WeakKeyDictionary[Csr, dict[tuple, Result]] = WeakKeyDictionary()

    @wraps(compute)
    def cached(matrix: Csr, *args: Hashable) -> Result:
        known = results.setdefault(matrix, {})
        if args not in known:
            known[args] = compute(matrix, *args)
        return known[args]

    return cached


@dataclass(frozen=True)
class Problem:
    """The call that a plan is tuned for."""

    columns: int
    layout: Layout = "row"
    cold: bool = False  # The matrix comes from memory at each call, as a model's weights do.
    dependent_launch: bool = False  # A kernel may start while the one before it ends.
    activation_sparsity: float = 0.0  # This share of each column of B is zero.
    threshold: float = 0.0  # An entry of B counts as zero if its magnitude is no greater. Plans keep a copy.

    def view(self, rows: int) -> View:
        """Return a contiguous B or C of this problem, at an aligned address."""
        return View(0, rows, self.columns, *((self.columns, 1) if self.layout == "row" else (1, rows)))


@dataclass(frozen=True, eq=False)
class Encoding:
    """A matrix in a plan's format. Each family adds what its kernels need to find their way in `data`."""

    shape: tuple[int, int]
    precision: Precision
    data: Array  # Its elements are bytes.

    def decode(self) -> Csr:
        raise NotImplementedError

    def overwrite(self, other: Self) -> bool:
        """Copy in another matrix of the same format. Return False if this one's launches would not suit it."""
        if self.data.nbytes != other.data.nbytes or self._layout() != other._layout():
            return False
        self.data[...] = other.data
        return True

    def _layout(self) -> list:
        """Return all that a launch takes from this encoding, except the address of its bytes."""
        values = (getattr(self, each.name) for each in fields(self) if each.name != "data")
        return [value._layout() if isinstance(value, Encoding) else value for value in values]


class Plan(Protocol):
    """A frozen dataclass that decides everything about an SpMM kernel. `str` describes it in one line."""

    @property
    def name(self) -> str:
        """Return the strategy that the plan belongs to."""

    @property
    def format(self) -> Hashable:
        """Return a value that is equal for plans which can share one encoding."""

    @property
    def deterministic(self) -> bool:
        """Return whether equal operands give equal bits at every call."""

    def unsupported(self, matrix: Csr, hardware: Hardware) -> str | None:
        """Return why the plan cannot serve this matrix on this GPU, or None if it can."""

    def encoder(self, matrix: Csr) -> Callable[[Array], Encoding]:
        """Do the work that depends on the pattern, and return a function that encodes any values of it."""

    def sources(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> list[str]:
        """Return the CUDA source of each kernel that a call with such operands may launch, the main one first."""

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        """Return the steps of a call with such operands."""


Summary = Mapping[str, Any]  # It holds the features of a pattern by section, as plain data.


class CostInputs(NamedTuple):
    """All that the cost model reads of an operation. Training has these from stored results, without the matrix."""

    summary: Summary
    problem: Problem
    precision: Precision


@dataclass(eq=False)
class SpmmFamily(Family):
    """A family of SpMM kernels, made of the functions in its folder."""

    name: str
    plan_type: type
    strategies: tuple[str, ...]
    shortlist: Callable[[Csr, Problem, Hardware, str], list[Any]]
    terms: Callable[[Summary, Any, Problem, Precision, Hardware], Terms]
    least_bytes: Callable[[Any, Csr], int]  # It gives a close lower bound on an encoding's bytes, without encoding.
    has_chance: Callable[[Csr, Problem, Hardware], bool] = lambda matrix, problem, hardware: True
    references: Callable[[Csr, Problem, Hardware], list[Any]] = lambda matrix, problem, hardware: []
    around: Callable[[Any, Csr, Problem, Hardware], list[Any]] = lambda plan, matrix, problem, hardware: []
    features: Mapping[str, Callable[[Csr], Any]] = field(default_factory=dict)  # It adds these to the summary.
    ranks_itself: bool = False
    compact: bool = False
    stores_zeros: bool = False  # It takes memory for a matrix's whole area, which a few entries can make huge.
    holds_quantised: bool = False

    def plans(self, operation: Any, hardware: Hardware, strategy: str) -> list[Plan]:
        if strategy == "auto" and not self._holds(operation.matrix):
            return []
        return self.shortlist(operation.matrix, operation.problem, hardware, strategy)

    def competes(self, operation: Any, hardware: Hardware) -> bool:
        return self._holds(operation.matrix) and self.has_chance(operation.matrix, operation.problem, hardware)

    def cost(self, plan: Any, operation: CostInputs, hardware: Hardware) -> Terms:
        return self.terms(operation.summary, plan, operation.problem, operation.precision, hardware)

    def neighbours(self, plan: Any, operation: Any, hardware: Hardware) -> list[Plan]:
        return self.around(plan, operation.matrix, operation.problem, hardware)

    def reference_plans(self, operation: Any, hardware: Hardware) -> list[Plan]:
        return self.references(operation.matrix, operation.problem, hardware) if self._holds(operation.matrix) else []

    def _holds(self, matrix: Csr) -> bool:
        return self.holds_quantised or not matrix.scales


def gathering_pays(matrix: Csr, problem: Problem, hardware: Hardware) -> bool:
    """Return whether a kernel that gathers rows of B by index has a chance against one that multiplies whole tiles.

    On large 16-bit weights it has one only with few nonzeros and few columns. Finding that out by the cost model
    would take costly features of the pattern.
    """
    rows, cols = matrix.shape
    padded_area = (rows + -rows % 64) * (cols + -cols % 64)
    is_large = rows * cols >= 2**22 and min(rows, cols) >= 256 and padded_area <= 2**32
    is_dense = matrix.nnz / max(padded_area, 1) >= (0.08 if problem.columns >= 8 else 0.2)
    return not (is_large and is_dense and matrix.precision.itemsize == 2 and hardware.arch >= 80)


# ---- Tensor cores

STORED_ZERO = 0x8000  # An entry whose value is zero is stored as -0, which tells it from padding.


def unsupported_precision(precision: Precision) -> str | None:
    return None if precision.itemsize == 2 else f"tensor cores take fp16 or bf16, not {precision}"


def unsupported_gpu(hardware: Hardware) -> str | None:
    if hardware.arch < 80:
        return f"its tensor-core instructions need sm_80 or later, and this GPU is sm_{hardware.arch}"
    return None


def with_stored_zeros(bits: Array) -> Array:
    """Replace each +0 among these 16-bit values by -0."""
    return namespace(bits).where(bits == 0, np.uint16(STORED_ZERO), bits)


def without_stored_zeros(bits: Array) -> Array:
    """Replace each -0 among these 16-bit values by +0."""
    return namespace(bits).where(bits == STORED_ZERO, np.uint16(0), bits)
