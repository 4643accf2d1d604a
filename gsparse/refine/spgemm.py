"""A prepared product of two sparse matrices as a subject of refinement: the launches that each of its calls repeats."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
import scipy.sparse

from gsparse.core.errors import PlanError
from gsparse.core.precision import FP64, Precision
from gsparse.core.protocol import Call
from gsparse.core.xp import Array, to_host
from gsparse.matrices.csr import Csr
from gsparse.matrices.features import describe_features, length_features
from gsparse.ops.spgemm.multiplier import Multiplier
from gsparse.ops.spgemm.operation import Problem
from gsparse.ops.spgemm.phases import INT32, Analysis
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.refine import prepared
from gsparse.refine.arena import POISON, Arena, Role
from gsparse.refine.rewriting import Candidate
from gsparse.refine.subject import OUTPUT, Values
from gsparse.runtime.arrays import Compressed
from gsparse.runtime.device import Device, Hardware, address_of
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import Options
from gsparse.tuning.search import tune

MOST_PLANS = 6
RULES = """\
The product is C = A B, with all three in sorted CSR. C's offsets and columns are known already, so the kernel writes
only the values of its own rows of C. It serves only these two patterns, and every array is aligned to 256 bytes."""


def case_of(bench: Bench, effort: str) -> tuple["Spgemm", Candidate]:
    """The subject, and what `prepare_spgemm` would run."""
    with bench.device.active():
        tuning, workload = tune(bench.for_problem(Problem(repeated=True)), Options(effort=effort)), bench.workload
        if tuning.best is None:
            raise PlanError(f"no plan works for this product: {tuning.trials[0].measurement.failure}")
        ranked = sorted(tuning.trials, key=lambda each: each.measurement.time_us or math.inf)
        plans = [each.plan for each in ranked if each.measurement.verified][:MOST_PLANS]
        subject = Spgemm(workload.a, workload.b, workload.precision, bench.device.hardware, plans, effort)
        return subject, prepared.recall(workload.multiplier, workload.a, workload.b, effort) or Candidate(
            tuning.best.plan
        )


class Spgemm:
    rules = RULES

    def __init__(
        self,
        a: Compressed,
        b: Compressed,
        precision: Precision,
        hardware: Hardware,
        plans: list[SpgemmPlan],
        effort: str,
    ) -> None:
        self.precision, self.hardware, self._plans = precision, hardware, plans
        self._a, self._b = (prepared.pattern_of(each, to_host, precision) for each in (a, b))
        if not self._b.row_lengths[self._a.indices].any():
            raise PlanError("refinement does not serve a product without entries")
        self.key = prepared.key_of(self._a, self._b, hardware, effort)

    def features(self) -> str:
        lines = [
            f"{name} is {each.shape[0]} x {each.shape[1]}, with {each.nnz} nonzeros in {self.precision}. "
            f"Lengths of rows: {describe_features(length_features(each.row_lengths))}"
            for name, each in (("A", self._a), ("B", self._b))
        ]
        return "\n".join([*lines, f"There are {self._b.row_lengths[self._a.indices].sum()} products."])

    def other_plans(self) -> list[SpgemmPlan]:
        return self._plans

    def plan_from(self, words: dict[str, Any]) -> SpgemmPlan:
        raise PlanError("only a plan from the list may be picked, by its number")

    def plan_as_data(self, plan: SpgemmPlan) -> Any:
        return asdict(plan)

    def rig(self, device: Device) -> "SpgemmRig":
        return SpgemmRig(self._a, self._b, device)


class _GuardedMemory:
    """A `Memory` within an arena. Once it is frozen, its arrays are inputs, and what it allocates is scratch memory."""

    def __init__(self, arena: Arena, mark: str) -> None:
        self._arena, self._mark, self._names = arena, mark, list[str]()
        self._scratch: dict[tuple[int, np.dtype], Array] | None = None
        self.current_stream = 0

    def empty(self, count: int, dtype: np.dtype) -> Array:
        if self._scratch is None:
            self._names.append(f"analysis{self._mark}[{len(self._names)}]")
            return self._new(self._names[-1], count, dtype)
        if (count, dtype) not in self._scratch:
            self._scratch[count, dtype] = self._new(f"scratch{self._mark}[{len(self._scratch)}]", count, dtype)
        return self._scratch[count, dtype]

    def freeze(self) -> None:
        for name in self._names:
            self._arena.put(name, to_host(self._arena[name]), Role.KEPT)
        self._scratch = {}

    def converted(self, array: Array, dtype: np.dtype) -> Array:
        return array

    def dtype_of(self, array: Array) -> np.dtype:
        return array.dtype

    def address(self, array: Array) -> int:
        return address_of(array)

    def to_host(self, array: Array) -> np.ndarray:
        return to_host(array)

    def stream(self) -> int:
        return self.current_stream

    def _new(self, name: str, count: int, dtype: np.dtype) -> Array:
        return self._arena.put(name, np.full(count * dtype.itemsize, POISON, np.uint8), Role.WRITTEN).view(dtype)


class SpgemmRig:
    def __init__(self, a: Csr, b: Csr, device: Device) -> None:
        self._a, self._b, self._device, self._precision = a, b, device, a.precision
        self._analyses: dict[SpgemmPlan, tuple[Analysis, Array]] = {}
        self._terms = self._product(np.ones(a.nnz), np.ones(b.nnz))  # of each entry of C
        self._terms.sort_indices()
        self.sizes, self.arena = (a.nnz, b.nnz), Arena(device)
        self._operands = self._placed("A", a), self._placed("B", b)
        dtype = self._precision.dtype
        self._values = self.arena.put(OUTPUT, np.zeros(self._terms.nnz, dtype), Role.WRITTEN).view(dtype)

    def bind(self, plan: SpgemmPlan, values: Values, device: Device) -> Call:
        a, b = (self.arena.put(f"{name}.values", each, Role.KEPT) for name, each in zip("AB", values, strict=True))
        if plan not in self._analyses:
            self._analyses[plan] = self._analysed(plan)
        analysis, columns = self._analyses[plan]
        analysis = prepared.on_device(analysis, device)

        def call(stream: int) -> None:
            analysis.memory.current_stream = stream  # type: ignore[attr-defined]
            analysis.fill_again(a, b, columns, self._values)

        return call

    def integers(self, seed: int) -> Values:
        random = np.random.default_rng(seed)
        return Values(*(random.choice([-2, -1, 1, 2], size).astype(self._precision.dtype) for size in self.sizes))

    def reference(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        expected, magnitudes = (self._on_the_pattern(self._product(*each)) for each in (values, map(abs, values)))
        roundoff = self._precision.roundoff + FP64.roundoff  # the second is the reference's own
        return expected, (1 + 4 * np.sqrt(self._terms.data)) * roundoff * magnitudes

    def position(self, index: int) -> str:
        return f"row {np.searchsorted(self._terms.indptr, index, 'right') - 1}, column {self._terms.indices[index]}"

    def confines_nan(self, plan: SpgemmPlan) -> bool:
        return True

    def layout(self, plan: SpgemmPlan) -> str:
        analysis, _ = self._analyses[plan]
        bins = [f"{rows} rows: {each}" for each, rows in zip(plan.filling, analysis.filling, strict=True) if rows]
        return "\n".join(
            [f"CSR with 32-bit indices. C has {self._terms.nnz} entries, and its rows lie in bins:", *bins]
        )

    def least_bytes(self, plan: SpgemmPlan) -> int:
        return (sum(self.sizes) + self._terms.nnz) * (INT32.itemsize + self._precision.itemsize)

    def _placed(self, name: str, matrix: Csr) -> Compressed:
        arrays = {"offsets": matrix.indptr.astype(INT32), "columns": matrix.indices, "values": matrix.values}
        placed = (self.arena.put(f"{name}.{part}", each, Role.KEPT).view(each.dtype) for part, each in arrays.items())
        return Compressed(matrix.shape, *placed)

    def _analysed(self, plan: SpgemmPlan) -> tuple[Analysis, Array]:
        """By the project's own kernels, as in the library."""
        memory = _GuardedMemory(self.arena, "'" * len(self._analyses))
        analysis = Multiplier(self._device, memory, self._precision).analyse(*self._operands, plan)
        columns = analysis.fill().columns
        memory.freeze()
        return analysis, columns

    def _product(self, a_values: np.ndarray, b_values: np.ndarray) -> scipy.sparse.csr_array:
        a, b = (
            scipy.sparse.csr_array((values.astype(np.float64), each.indices, each.indptr), each.shape)
            for each, values in ((self._a, a_values), (self._b, b_values))
        )
        return a @ b

    def _on_the_pattern(self, product: scipy.sparse.csr_array) -> np.ndarray:
        """SciPy drops the sums that are zero. An imaginary part brings them back."""
        whole = product + 1j * self._terms
        whole.sort_indices()
        return whole.data.real
