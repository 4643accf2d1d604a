"""Measures cases, for the command line and the workflow alike."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, cast

from gsparse.core.errors import DeviceError, PlanError
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.machine import Machine, release_idle_memory, wait_for
from gsparse.evaluation.stages import multiplying
from gsparse.evaluation.stages.findings import Progress, candidate, outcome_of
from gsparse.evaluation.store.records import SERIAL, SPGEMM, Outcome
from gsparse.matrices.csr import Csr
from gsparse.matrices.quantisation import relative_error
from gsparse.ops.spgemm.explaining import explain as explain_spgemm
from gsparse.ops.spmm import baselines, plan_as_data, source_of_plan
from gsparse.ops.spmm.bench import Bench, Measurement
from gsparse.ops.spmm.family import Plan
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import compile_cubin
from gsparse.tuning.explaining import explain
from gsparse.tuning.search import Trial, Tuning, trial, tune

Load = Callable[[Case, Device], Csr]


class Measurer:
    """Keeps the latest matrix on the device, so the cases of one matrix and precision should come together."""

    def __init__(self, machine: Machine, load: Load, progress: Progress, remembered: bool = False) -> None:
        self._machine, self._load, self._progress, self._remembered = machine, load, progress, remembered
        self._benches: dict[tuple, Bench] = {}
        self._contests: dict[tuple, multiplying.Contest] = {}
        self._tunings: dict[tuple, Tuning] = {}
        self._quantisation_error: float | None = None  # of the latest matrix

    def measure(self, case: Case) -> Outcome:
        """A wrong result is an outcome. Bad input, a plan that cannot serve and a device's fault are raised."""
        if case.operator == SPGEMM:
            return self.contest_for(case).measure(case)
        bench = self.bench_for(case)
        if case.is_baseline:
            return self._measure_baseline(case, bench)
        if case.contender == SERIAL:
            return self._measure_serial(case, bench)
        started = time.perf_counter()
        tuning = self._tune(case, bench)
        seconds = None if self._machine.emulated else time.perf_counter() - started
        outcome = self._outcome_of_trial(case, bench, tuning.best or tuning.trials[0], prepare_s=seconds)
        if self._machine.emulated:
            return outcome
        candidates = [candidate(str(each.plan), each.measurement, data_of(each.plan)) for each in tuning.trials]
        return replace(outcome, candidates=candidates, hardware=asdict(self._machine.hardware))

    def explain(self, case: Case) -> str:
        """How the cost model ranks the plans of this case."""
        if case.operator == SPGEMM:
            return explain_spgemm(self.contest_for(case).bench)
        bench = self.bench_for(case)
        with bench.device.active():
            return explain(bench.matrix, case.problem, bench.device.hardware, **case.search.arguments())

    def winner(self, case: Case) -> tuple[Plan, Csr, Device]:
        """The plan of a case that was verified, and the matrix with its own values."""
        bench = self.bench_for(case)
        with bench.device.active():
            matrix = case.rounded(self._load(case, bench.device))
        return cast(Trial, self._tune(case, bench).best).plan, matrix, bench.device

    def bench_for(self, case: Case) -> Bench:
        key = (case.operand, case.precision, case.quantize)
        if key not in self._benches:
            device = self._emptied_for(case)
            with device.active():
                matrix = self._load(case, device)
                rounded = case.rounded(matrix)
                self._quantisation_error = quantisation_error(matrix, rounded)
                self._benches[key] = Bench(rounded, case.problem, device)
        return self._benches[key].for_problem(case.problem)

    def contest_for(self, case: Case) -> multiplying.Contest:
        key = (case.operand, case.precision)
        if key not in self._contests:
            device = self._emptied_for(case)
            bench = multiplying.bench_of(self._load(case, device), device)
            self._contests[key] = multiplying.Contest(bench, self._machine, self._progress, self._remembered)
        return self._contests[key]

    def _emptied_for(self, case: Case) -> Device:
        """So that two matrices never fill the device at once."""
        for kept in (self._benches, self._contests, self._tunings):
            kept.clear()
        self._progress(f"loading {case.matrix.name}", 0, 0)
        device = open_device(self._machine.device)
        with device.active():
            release_idle_memory(device)
        return device

    def _tune(self, case: Case, bench: Bench) -> Tuning:
        def watch(plan: Plan, index: int, count: int) -> None:
            self._progress(str(plan), index, count)

        key = (case.problem, case.search)
        if key not in self._tunings:
            self._progress("planning and compiling", 0, 0)
            options = {"effort": case.search.effort, **case.search.arguments()}
            with bench.device.active():
                self._tunings[key] = tune(bench, watch=watch, remembered=self._remembered, **options)
        return self._tunings[key]

    def _measure_serial(self, case: Case, bench: Bench) -> Outcome:
        winner = self._tune(case, bench).best
        if winner is None:
            raise PlanError("no plan verified with dependent launch")
        serial = bench.for_problem(replace(case.problem, dependent_launch=False))
        self._progress(str(winner.plan), 0, 1)
        return self._outcome_of_trial(case, serial, trial(serial, winner.plan))

    def _measure_baseline(self, case: Case, bench: Bench) -> Outcome:
        tried: list[tuple[Measurement, str, int]] = []
        self._progress(case.contender, 0, 0)
        with bench.device.active():
            for each in baselines.contenders(case.contender, bench.matrix, case.problem.columns, case.problem.layout):
                self._progress(each.name, 0, 0)
                try:
                    tried.append((bench.measure(each), each.name, each.nbytes))
                except PlanError:
                    continue  # a library offers algorithms that do not serve every case
                except DeviceError as error:
                    wait_for(bench.device)  # unless the device is still usable, this raises
                    tried.append((Measurement(False, math.inf, failure=str(error)), each.name, each.nbytes))
        if not tried:
            raise PlanError(f"{case.contender} does not support this case")
        best, name, nbytes = min(tried, key=lambda entry: (entry[0].time_us or math.inf, entry[0].error))
        outcome = self._outcome(case, bench, best, plan=name, bytes=nbytes)
        return replace(outcome, candidates=[candidate(name, measurement) for measurement, name, _ in tried])

    def _outcome_of_trial(self, case: Case, bench: Bench, tried: Trial, **found: Any) -> Outcome:
        found |= {"strategy": tried.plan.name, "plan": str(tried.plan), "bytes": tried.nbytes or None}
        if not tried.measurement.verified:
            return self._outcome(case, bench, tried.measurement, **found)
        source = source_of_plan(tried.plan, bench.matrix, case.problem, bench.device.hardware)
        if self._machine.compiler:
            cubin = compile_cubin(source, bench.device.hardware.arch)
            found["registers"], path = cubin.registers, str(cubin.source_path)
        else:
            path = str(bench.device.build(source))  # without nvcc there is only the emulator's copy
        return replace(self._outcome(case, bench, tried.measurement, **found), source_path=path)

    def _outcome(self, case: Case, bench: Bench, measurement: Measurement, **found: Any) -> Outcome:
        found["quantisation_error"] = self._quantisation_error if case.is_quantised else None
        return outcome_of(case, self._machine, bench.matrix.shape, bench.matrix.nnz, measurement, **found)


def quantisation_error(matrix: Csr, rounded: Csr) -> float | None:
    """None for a bare pattern, whose values are all alike."""
    if rounded is matrix or (matrix.values == matrix.values[:1]).all():
        return None
    return relative_error(matrix, rounded)


def data_of(plan: Plan) -> str:
    return json.dumps(plan_as_data(plan), separators=(",", ":"), default=lambda scalar: scalar.item())
