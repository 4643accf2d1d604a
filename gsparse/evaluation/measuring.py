"""Measures cases, for the command line and the workflow alike."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from gsparse import baselines
from gsparse.errors import DeviceError, PlanError
from gsparse.evaluation.cases import Case
from gsparse.evaluation.machine import Machine, commit
from gsparse.evaluation.records import SERIAL, Candidate, Outcome, portable
from gsparse.kernels import plan_as_data, source_of_plan
from gsparse.kernels.family import Plan
from gsparse.matrices.csr import Csr
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import compile_cubin
from gsparse.tuning.bench import Bench, Measurement
from gsparse.tuning.explaining import explain
from gsparse.tuning.search import Trial, Tuning, trial, tune

Load = Callable[[Case, Device], Csr]
Progress = Callable[[str, int, int], None]  # told each step, with its index and the number of such steps (0: unknown)


class Measurer:
    """Keeps the latest matrix on the device, so the cases of one matrix and precision should come together."""

    def __init__(self, machine: Machine, load: Load, progress: Progress, remembered: bool = False) -> None:
        self._machine, self._load, self._progress, self._remembered = machine, load, progress, remembered
        self._benches: dict[tuple, Bench] = {}
        self._tunings: dict[tuple, Tuning] = {}

    def measure(self, case: Case) -> Outcome:
        """A wrong result is an outcome. Bad input, a plan that cannot serve and a device's fault are raised."""
        bench = self._bench_for(case)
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
        bench = self._bench_for(case)
        with bench.device.active():
            return explain(bench.matrix, case.problem, bench.device.hardware, **case.search.arguments())

    def _bench_for(self, case: Case) -> Bench:
        key = (case.matrix, case.precision)
        if key not in self._benches:
            self._benches.clear()  # first, so that two matrices never fill the device at once
            self._tunings.clear()
            self._progress(f"loading {case.matrix.name}", 0, 0)
            device = open_device(self._machine.device)
            with device.active():
                release_idle_memory(device)
                self._benches[key] = Bench(self._load(case, device), case.problem, device)
        return self._benches[key].for_problem(case.problem)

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
                    check_usable(bench.device)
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
        record = case.record(
            self._machine,
            rows=bench.matrix.shape[0],
            cols=bench.matrix.shape[1],
            nnz=bench.matrix.nnz,
            time_us=measurement.time_us,
            verified=bool(measurement.verified),
            error=float(measurement.error),
            failure=portable(measurement.failure),
            commit=commit(),
            **found,
        )
        return Outcome(record)


def release_idle_memory(device: Device) -> None:
    """CuPy's pool keeps what earlier matrices used, but the driver and the vendor's libraries allocate outside it."""
    if not device.emulated:
        free, total = device.xp.cuda.runtime.memGetInfo()
        if free < total // 2:
            device.xp.get_default_memory_pool().free_all_blocks()


def check_usable(device: Device) -> None:
    """Raises if a kernel has faulted, after which a GPU refuses all further work."""
    if not device.emulated:
        device.xp.cuda.runtime.deviceSynchronize()


def candidate(plan: str, measurement: Measurement, data: str = "") -> Candidate:
    return Candidate(plan, measurement.time_us, portable(measurement.failure), bool(measurement.brief), data)


def data_of(plan: Plan) -> str:
    return json.dumps(plan_as_data(plan), separators=(",", ":"), default=lambda scalar: scalar.item())
