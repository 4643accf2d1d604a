"""Measures cases, for the command line and the workflow alike."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, cast

from gsparse.api.user_calls import user_runner
from gsparse.core.errors import PlanError
from gsparse.core.protocol import Measurement, Operation
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.machine import Machine
from gsparse.evaluation.stages.findings import Progress, candidate, outcome_of
from gsparse.evaluation.store.records import SERIAL, Outcome
from gsparse.matrices.csr import Csr
from gsparse.matrices.quantisation import relative_error
from gsparse.ops import operation_named
from gsparse.ops.spmm.family import Plan
from gsparse.refine import kept
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.memory import release_idle_memory
from gsparse.runtime.nvcc import compile_cubin
from gsparse.tuning.bench import Bench, Trial
from gsparse.tuning.explain import explain
from gsparse.tuning.planner import Options, Planner
from gsparse.tuning.search import Tuning, tune

Load = Callable[[Case, Device], Csr]


def problem_of(case: Case) -> Any:
    return operation_named(case.operator).problem_from(vars(case.problem) | {"contender": case.contender})


def operation_of(case: Case, matrix: Csr) -> Operation:
    return operation_named(case.operator).from_matrix(matrix, problem_of(case))


def options_of(case: Case) -> Options:
    return Options(effort=case.search.effort, **case.search.arguments())


class Measurer:
    """Keeps the latest matrix on the device, so the cases of one matrix and precision should come together."""

    def __init__(self, machine: Machine, load: Load, progress: Progress, remembered: bool = False) -> None:
        self._machine, self._load, self._progress, self._remembered = machine, load, progress, remembered
        self._benches: dict[tuple, Bench] = {}
        self._tunings: dict[tuple, Tuning] = {}
        self._quantisation_error: float | None = None  # of the latest matrix

    def measure(self, case: Case) -> Outcome:
        """A wrong result is an outcome. Bad input, a plan that cannot serve and a device's fault are raised."""
        bench = self.bench_for(case)
        if case.is_baseline:
            return self._measure_baseline(case, bench)
        if case.contender == SERIAL:
            return self._measure_serial(case, bench)
        started = time.perf_counter()
        tuning = self._tune(case, bench)
        seconds = None if self._machine.emulated else time.perf_counter() - started
        best = tuning.best or tuning.trials[0]
        with bench.device.active():
            if tuning.best and (runner := user_runner(bench.workload, best.plan, self._machine.device)):
                best = replace(best, measurement=bench.measure(runner))
        outcome = self._outcome_of_trial(case, bench, best, prepare_s=seconds)
        if self._machine.emulated:
            return outcome
        candidates = [
            candidate(str(each.plan), each.measurement, data_of(bench.operation, each.plan)) for each in tuning.trials
        ]
        return replace(outcome, candidates=candidates, hardware=asdict(self._machine.hardware))

    def explain(self, case: Case) -> str:
        """How the cost model ranks the plans of this case."""
        bench = self.bench_for(case)
        with bench.device.active():
            return explain(Planner(bench.operation, bench.device.hardware, options_of(case)), bench.workload)

    def winner(self, case: Case) -> tuple[Plan, Csr, Device]:
        """The plan of a case that was verified, and the matrix with its own values."""
        bench = self.bench_for(case)
        with bench.device.active():
            matrix = case.rounded(self._load(case, bench.device))
        return cast(Trial, self._tune(case, bench).best).plan, matrix, bench.device

    def bench_for(self, case: Case) -> Bench:
        key = (case.operator, case.operand, case.precision, case.quantize)
        if key not in self._benches:
            device = self._emptied_for(case)
            with device.active():
                matrix = self._load(case, device)
                rounded = case.rounded(matrix)
                self._quantisation_error = quantisation_error(matrix, rounded)
                self._benches[key] = Bench(operation_of(case, rounded).workload(device))
                self._sizes = rounded.shape, rounded.nnz
        return self._benches[key].for_problem(problem_of(case))

    def _emptied_for(self, case: Case) -> Device:
        """So that two matrices never fill the device at once."""
        for held in (self._benches, self._tunings):
            held.clear()
        self._progress(f"loading {case.matrix.name}", 0, 0)
        device = open_device(self._machine.device)
        with device.active():
            release_idle_memory(device)
        return device

    def _tune(self, case: Case, bench: Bench) -> Tuning:
        def watch(plan: Plan, index: int, count: int) -> None:
            self._progress(str(plan), index, count)

        key = (bench.operation.problem, case.search)
        if key not in self._tunings:
            self._progress("planning and compiling", 0, 0)
            with bench.device.active():
                self._tunings[key] = tune(
                    bench, options_of(case), watch, self._remembered, kept if bench.operation.model_file else None
                )
        return self._tunings[key]

    def _measure_serial(self, case: Case, bench: Bench) -> Outcome:
        winner = self._tune(case, bench).best
        if winner is None:
            raise PlanError("no plan verified with dependent launch")
        serial = bench.for_problem(replace(case.problem, dependent_launch=False))
        self._progress(str(winner.plan), 0, 1)
        return self._outcome_of_trial(case, serial, serial.trial(winner.plan))

    def _measure_baseline(self, case: Case, bench: Bench) -> Outcome:
        self._progress(case.contender, 0, 0)
        if not (tried := bench.try_baseline(case.contender, lambda name: self._progress(name, 0, 0))):
            raise PlanError(f"{case.contender} does not support this case")
        best = min(tried, key=lambda each: (each.time_us, each.measurement.error))
        outcome = self._outcome(case, bench, best.measurement, plan=best.plan, bytes=best.nbytes or None)
        return replace(outcome, candidates=[candidate(each.plan, each.measurement) for each in tried])

    def _outcome_of_trial(self, case: Case, bench: Bench, tried: Trial, **found: Any) -> Outcome:
        found |= {"strategy": tried.plan.name, "plan": str(tried.plan), "bytes": tried.nbytes or None}
        if not tried.measurement.verified or bench.operation.clock == "wall":
            return self._outcome(case, bench, tried.measurement, **found)
        source = bench.operation.sources(tried.plan, bench.device.hardware)[0]
        if self._machine.compiler:
            cubin = compile_cubin(source, bench.device.hardware.arch)
            found["registers"], path = cubin.registers, str(cubin.source_path)
        else:
            path = str(bench.device.build(source))  # without nvcc there is only the emulator's copy
        return replace(self._outcome(case, bench, tried.measurement, **found), source_path=path)

    def _outcome(self, case: Case, bench: Bench, measurement: Measurement, **found: Any) -> Outcome:
        found["quantisation_error"] = self._quantisation_error if case.is_quantised else None
        return outcome_of(case, self._machine, *self._sizes, measurement, **found | bench.workload.result_columns())


def quantisation_error(matrix: Csr, rounded: Csr) -> float | None:
    """None for a bare pattern, whose values are all alike."""
    if rounded is matrix or (matrix.values == matrix.values[:1]).all():
        return None
    return relative_error(matrix, rounded)


def data_of(operation: Operation, plan: Plan) -> str:
    return json.dumps(operation.plan_to_data(plan), separators=(",", ":"), default=lambda scalar: scalar.item())
