"""Measures the cases of the operator spgemm: A A, or A A^T where A is not square."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array

from gsparse.api.prepared import prepare
from gsparse.api.spgemm import multiply
from gsparse.core.errors import DeviceError, OutOfMemoryError, PlanError
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.machine import Machine, release_idle_memory, wait_for
from gsparse.evaluation.stages.findings import Progress, candidate, outcome_of
from gsparse.evaluation.store.records import REPEATED, REUSE, Outcome
from gsparse.matrices.csr import Csr, transpose_csr
from gsparse.ops.spgemm.bench import SpgemmBench
from gsparse.ops.spgemm.phases import Compressed
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.ops.spgemm.search import tune
from gsparse.ops.spmm import baselines
from gsparse.ops.spmm.bench import Measurement
from gsparse.runtime.device import Device

if TYPE_CHECKING:
    from gsparse.ops.spgemm.baselines import SparseProduct


def bench_of(matrix: Csr, device: Device) -> SpgemmBench:
    with device.active():
        a = matrix.moved_to(device.xp)
        return SpgemmBench.of(a, a if a.shape[0] == a.shape[1] else transpose_csr(a)[0], device)


def products_in(matrix: csr_array) -> int:
    """Of its A A or A A^T."""
    rows, cols = matrix.shape
    if rows == cols:
        return int(np.diff(matrix.indptr)[matrix.indices].sum(dtype=np.int64))
    return int((np.unique(matrix.indices, return_counts=True)[1] ** 2).sum())


class Contest:
    """The contenders of one matrix. To run out of memory is an outcome like any other."""

    def __init__(self, bench: SpgemmBench, machine: Machine, progress: Progress, remembered: bool) -> None:
        self.bench, self._machine, self._progress, self._remembered = bench, machine, progress, remembered
        self._entries: int | None = None  # of the latest result

    def measure(self, case: Case) -> Outcome:
        with self.bench.device.active():
            release_idle_memory(self.bench.device)
            if case.is_baseline:
                return self._measure_baseline(case)
            try:
                return self._measure_ours(case)
            except OutOfMemoryError as error:
                return self._outcome(case, Measurement(False, math.inf, failure=str(error)))

    def _measure_ours(self, case: Case) -> Outcome:
        """The search's winner is timed afresh, through the call that users make."""

        def watch(plan: SpgemmPlan, index: int, count: int) -> None:
            self._progress(str(plan), index, count)

        self._progress("planning and compiling", 0, 0)
        repeated, started = case.contender.endswith(REPEATED), time.perf_counter()
        tuning = tune(self.bench, case.search.effort, repeated, self._remembered, watch)
        seconds = None if self._machine.emulated else time.perf_counter() - started
        best = tuning.best or tuning.trials[0]
        measurement = self.bench.measure(self._public_call(best.plan, repeated)) if tuning.best else best.measurement
        outcome = self._outcome(case, measurement, strategy=best.plan.name, plan=str(best.plan), prepare_s=seconds)
        timed = [] if self._machine.emulated else tuning.trials
        return replace(outcome, candidates=[candidate(str(each.plan), each.measurement) for each in timed])

    def _public_call(self, plan: SpgemmPlan, repeated: bool) -> Callable[[], Any]:
        A, B, device = self.bench.A, self.bench.B, self._machine.device
        if not repeated:
            self._entries = multiply(A, B, device, plan).nnz
            return lambda: multiply(A, B, device, plan)
        again, a_values, b_values = prepare(A, B, device, plan), A.data, B.data
        c = again(a_values, b_values)
        c.data.fill(math.nan)
        self._entries = c.nnz
        return lambda: again(a_values, b_values, out=c)

    def _measure_baseline(self, case: Case) -> Outcome:
        tried = dict(self._algorithms_tried(case.contender))
        name, best = min(tried.items(), key=lambda entry: (not entry[1].verified, entry[1].time_us or 0))
        if not best.verified:
            causes = dict.fromkeys(each.failure for each in tried.values())
            name, best = "", replace(best, failure="; ".join(causes))
        outcome = self._outcome(case, best, plan=name)
        return replace(outcome, candidates=[candidate(*entry) for entry in tried.items()])

    def _algorithms_tried(self, contender: str) -> Iterator[tuple[str, Measurement]]:
        """One that fails gets a second try with 64-bit indices, which need more memory and which reuse refuses."""
        bench = self.bench
        a = Csr(*bench.a, bench.precision)
        b = a if bench.b is bench.a else Csr(*bench.b, bench.precision)
        for algorithm in baselines.sparse_products(a, b, bench.products, repeated=contender == REUSE):
            if contender == "cusparse_default" and algorithm.name != "default":
                continue
            measurement, lacks_memory = self._measure_algorithm(algorithm)
            yield algorithm.name, measurement
            if not (measurement.verified or lacks_memory or contender == REUSE):
                algorithm = algorithm.widened()
                yield algorithm.name, self._measure_algorithm(algorithm)[0]

    def _measure_algorithm(self, algorithm: "SparseProduct") -> tuple[Measurement, bool]:
        """And whether it ran out of memory."""
        shape = self.bench.a.shape[0], self.bench.b.shape[1]

        def ready() -> Callable[[], Compressed]:
            call = algorithm.ready()
            return lambda: Compressed(shape, *call())

        self._progress(algorithm.name, 0, 0)
        release_idle_memory(self.bench.device)
        try:
            return self.bench.measure_readied(ready), False
        except (DeviceError, PlanError) as error:
            wait_for(self.bench.device)  # unless the device is still usable, this raises
            return Measurement(False, math.inf, failure=str(error)), isinstance(error, OutOfMemoryError)

    def _outcome(self, case: Case, measurement: Measurement, **found: Any) -> Outcome:
        sizes = {"products": self.bench.products, "entries": self._entries, "error": None}
        return outcome_of(
            case, self._machine, self.bench.a.shape, len(self.bench.a.columns), measurement, **sizes, **found
        )
