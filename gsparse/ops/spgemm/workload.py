"""The seeded operands on which SpGEMM's plans and baselines are verified and timed."""

import copy
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from gsparse.core.errors import DeviceError, PlanError
from gsparse.core.launch import Step
from gsparse.core.protocol import Call, Inputs, Runner, Workload, WrongResultError
from gsparse.matrices.csr import Csr
from gsparse.ops.spgemm.model import Groups, group_rows, row_features
from gsparse.ops.spgemm.multiplier import Multiplier
from gsparse.ops.spgemm.phases import Analysis, Memory, products_of
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.ops.spgemm.planner import Planner
from gsparse.ops.spgemm.space import default_plan, general_plan
from gsparse.ops.spgemm.verification import find_fault
from gsparse.runtime.arrays import Compressed, library_on
from gsparse.runtime.checks import random_array
from gsparse.runtime.device import Device
from gsparse.runtime.memory import release_idle_memory

REUSE = "cusparse_reuse"


class SpgemmRunner(Runner):
    """Runs whole products by one plan, or if `repeated`, the numeric phase alone into one result."""

    nbytes = 0

    def __init__(self, plan: SpgemmPlan, multiplier: Multiplier, repeated: bool) -> None:
        self._plan, self._multiplier, self._repeated = plan, multiplier, repeated
        self._bound: tuple[Compressed, Compressed, Analysis, Compressed] | None = None
        self._panel: Any = None

    @property
    def name(self) -> str:
        return self._plan.name

    def bind(self, a: Compressed, b: Compressed) -> Call:
        """Return the call, which uses the current stream. A repeated product analyses its operands only once."""
        multiplier, plan = self._multiplier, self._plan
        if not self._repeated:
            return lambda stream: multiplier.analyse(a, b, plan).fill()
        analysis, c = self._analyse_once(a, b)

        def again(stream: int) -> Compressed:
            analysis.fill_again(a.values, b.values, c.columns, c.values)
            return c

        return again

    def launches(self, a: Compressed, b: Compressed) -> list[Step] | None:
        """Return the launches of a repeated product. Those of a single one depend on counts that the host reads."""
        if not self._repeated:
            return None
        analysis, c = self._analyse_once(a, b)
        if self._panel is None and (count := analysis.schedule.panel_values):
            self._panel = analysis.memory.empty(count, self._multiplier.precision.dtype)
        return list(analysis.launches(a.values, b.values, c.columns, c.values, self._panel))

    def _analyse_once(self, a: Compressed, b: Compressed) -> tuple[Analysis, Compressed]:
        """Return the analysis of these operands, and the result that every call writes into."""
        if not (self._bound and self._bound[0] is a and self._bound[1] is b):
            analysis = self._multiplier.analyse(a, b, self._plan)
            c = analysis.fill()
            c.values.fill(math.nan)
            self._bound, self._panel = (a, b, analysis, c), None
        return self._bound[2:]


class SpgemmInputs(Inputs):
    """A and B with their values. A result is checked where it lies, without a second product."""

    def __init__(self, a: Compressed, b: Compressed, device: Device) -> None:
        self.args, self._library = (a, b), library_on(device)
        self.entries: int | None = None  # The latest result had so many.

    def error(self, result: Any) -> float:
        """Judge a result that is `Compressed`, or a CSR matrix of the device's library."""
        c: Any = result if isinstance(result, Compressed) else self._library.unpack_csr(result)
        if fault := find_fault(c, *self.args):
            raise WrongResultError(fault)
        self.entries = len(c.columns)
        return 0.0


class SpgemmWorkload(Workload):
    """Two patterns with seeded random values.

    With values of 1 and -1 all sums are exact, so every trial of a search is compared with one verified result.
    """

    exact_check_suffices = True

    def __init__(self, operation: Any, device: Device) -> None:
        super().__init__(operation, device)
        precision = self.precision = operation.precision
        self.multiplier = Multiplier(device, library_on(device), precision)
        with device.active():
            a, b = operation.load_patterns(device)
            self.a = a._replace(values=random_array((len(a.columns),), precision, device.xp, seed=1))
            self.b = self.a if b is a else b._replace(values=random_array((len(b.columns),), precision, device.xp, 2))
            self.products = products_of(self.a, self.b)
        self._inputs = SpgemmInputs(self.a, self.b, device)
        self._exact: tuple[Compressed, Compressed, Compressed] | None = None  # It holds A, B and C.

    @cached_property
    def groups(self) -> Groups:
        with self.device.active():
            plan = general_plan(self.device.hardware, self.precision)
            return group_rows(row_features(self.multiplier.analyse(self.a, self.b, plan)))[0]

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.groups, self.operation.sizes, self.precision, self.device.hardware)

    def for_problem(self, problem: Any) -> "SpgemmWorkload":
        other = copy.copy(self)
        other.operation = self.operation.with_problem(problem)
        return other

    def inputs(self, runner: Any) -> SpgemmInputs:
        return self._inputs

    def is_exact(self, plan: SpgemmPlan) -> bool:
        """Compare a result formed in poisoned memory. The pool would offer memory with an earlier plan's result."""
        a, b, expected = self._exact = self._exact or self._exact_product()
        poisoning = self.multiplier._replace(memory=_PoisoningMemory(self.multiplier.memory))
        c = SpgemmRunner(plan, poisoning, self.operation.problem.repeated).bind(a, b)(0)
        return all(map(self.device.xp.array_equal, c[1:], expected[1:]))

    def release_exact_check(self) -> None:
        self._exact = None

    def waves(self, effort: str, time_of: Callable[[SpgemmPlan], float]) -> Iterator[Sequence[SpgemmPlan]]:
        yield [default_plan(self.operation.sizes, self.precision, self.device.hardware)]
        yield from self.planner.climb(effort, self.operation.problem.repeated, time_of)

    def explanation(self) -> str:
        return self.planner.explain()

    def baseline(self, name: str) -> Iterator["_VendorRunner"]:
        try:
            cusparse = importlib.import_module("gsparse.ops.spgemm.baselines")
        except ImportError as error:
            raise DeviceError(f"{name} needs {error.name}; install gsparse[cuda13] or gsparse[cuda12]") from error
        a, b = (Csr(each.shape, each.offsets, each.columns, each.values, self.precision) for each in (self.a, self.b))
        list_algorithms = cusparse.repeated_products if name == REUSE else cusparse.single_products
        for algorithm in list_algorithms(a, a if self.b is self.a else b, self.products):
            if name != "cusparse_default" or algorithm.name == "default":
                release_idle_memory(self.device)
                yield _VendorRunner(algorithm, can_widen=name != REUSE)

    def retry(self, runner: "_VendorRunner") -> "_VendorRunner | None":
        """Return the algorithm with 64-bit indices, which need more memory and which the reuse interface refuses."""
        release_idle_memory(self.device)
        return _VendorRunner(runner.algorithm.widened(), can_widen=False) if runner.can_widen else None

    def result_columns(self) -> dict[str, Any]:
        """Return the sizes of the product. Its check gives no error as a number."""
        return {"products": self.products, "entries": self._inputs.entries, "error": None}

    def _exact_product(self) -> tuple[Compressed, Compressed, Compressed]:
        a = self.a._replace(values=self.device.xp.sign(self.a.values))
        b = a if self.b is self.a else self.b._replace(values=self.device.xp.sign(self.b.values))
        plan = default_plan(self.operation.sizes, self.precision, self.device.hardware)
        c = self.multiplier.analyse(a, b, plan).fill()
        if fault := find_fault(c, a, b):
            raise PlanError(f"the plan that others are checked against is wrong: {fault}")
        return a, b, c


class _VendorRunner(Runner):
    """One algorithm of cuSPARSE. If it refuses a product, for want of resources, that counts as its failure."""

    nbytes = 0

    def __init__(self, algorithm: Any, can_widen: bool) -> None:
        self.algorithm, self.can_widen = algorithm, can_widen

    @property
    def name(self) -> str:
        return self.algorithm.name

    def bind(self, a: Compressed, b: Compressed) -> Call:
        with _refusal_as_failure():
            multiply, shape = self.algorithm.ready(), (a.shape[0], b.shape[1])

        def call(stream: int) -> Compressed:
            try:
                return Compressed(shape, *multiply())
            except PlanError:  # Entering the context sooner would cost the timed call microseconds.
                with _refusal_as_failure():
                    raise

        return call


@contextmanager
def _refusal_as_failure() -> Iterator[None]:
    try:
        yield
    except PlanError as error:
        raise DeviceError(str(error)) from None


class _PoisoningMemory:
    """A library whose new arrays hold NaN, or -1 if they are integers."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)

    def empty(self, count: int, dtype: np.dtype) -> Any:
        array = self._memory.empty(count, dtype)
        array.view(np.uint8).fill(255)
        return array
