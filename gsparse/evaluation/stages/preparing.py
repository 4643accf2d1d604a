"""Measures `gsparse.compile` and `gsparse.spgemm` as their caller meets them: from an empty cache, then once more."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import gsparse
from gsparse.api.operator import Operator
from gsparse.api.user_calls import first_call
from gsparse.core.files import scratch_folder
from gsparse.core.xp import to_host
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.machine import Machine, commit, wait_for
from gsparse.evaluation.stages.findings import outcome_of
from gsparse.evaluation.store.records import COLD_COMPILE, FIRST_COMPILE, SPGEMM, Outcome
from gsparse.matrices.csr import Csr
from gsparse.ops.spgemm.operation import Problem, Spgemm
from gsparse.ops.spmm.comparison import Comparison
from gsparse.ops.spmm.verification import random_check
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device

EMPTY_CACHES = {COLD_COMPILE: ["GSPARSE_CACHE"], FIRST_COMPILE: ["GSPARSE_CACHE", "CUPY_CACHE_DIR"]}
SAMPLING_SECONDS = 0.005


def measure_preparation(case: Case, matrix: Csr, machine: Machine) -> Outcome:
    """Needs a process to itself: one that has loaded no kernel, and that ends afterwards."""
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        os.environ.update({name: f"{folder}/{name}" for name in EMPTY_CACHES[case.contender]})
        measure = measure_spgemm if case.operator == SPGEMM else measure_compile
        return measure(case, matrix, machine, open_device(machine.device))


def measure_spgemm(case: Case, matrix: Csr, machine: Machine, device: Device) -> Outcome:
    run, report = first_call(Spgemm.from_matrix(matrix, Problem()), machine.device)

    def timed_product() -> tuple[Any, float]:
        wait_for(device)
        started = time.perf_counter()
        c = run()
        wait_for(device)
        return c, time.perf_counter() - started

    with device.active():
        prepare_s = timed_product()[1]
        c, again_s = timed_product()
    measurement, found = report(c)
    return outcome_of(
        case, machine, matrix.shape, matrix.nnz, measurement, prepare_s=prepare_s, again_s=again_s, **found
    )


def measure_compile(case: Case, matrix: Csr, machine: Machine, device: Device) -> Outcome:
    given, columns = matrix.to_scipy(), case.problem.columns

    def timed_compile() -> tuple[Operator, float]:
        started = time.perf_counter()
        operator = gsparse.compile(given, columns=columns, precision=case.precision, device=machine.device)
        return operator, time.perf_counter() - started

    with peak_memory(device) as peaks:
        _, prepare_s = timed_compile()
    operator, again_s = timed_compile()
    error = error_of(operator, matrix, columns, device)
    record = case.record(
        machine,
        rows=matrix.shape[0],
        cols=matrix.shape[1],
        nnz=matrix.nnz,
        strategy=operator.plan.name,
        plan=str(operator.plan),
        verified=error <= 1,
        error=error,
        failure="" if error <= 1 else f"the error is {error:.3g} times its bound",
        bytes=int(operator.nbytes),
        prepare_s=prepare_s,
        again_s=again_s,
        peak_device_bytes=int(peaks[0]),
        peak_host_bytes=int(peaks[1]),
        commit=commit(),
    )
    return Outcome(record)


@contextmanager
def peak_memory(device: Device) -> Iterator[np.ndarray]:
    """Afterwards, the most bytes by which CuPy's pool and this process's resident memory have grown."""
    process, done, peaks = psutil.Process(), threading.Event(), np.zeros(2, np.int64)

    def held() -> np.ndarray:
        with device.active():
            pooled = 0 if device.emulated else device.xp.get_default_memory_pool().total_bytes()
        return np.array([pooled, process.memory_info().rss])

    def watch(before: np.ndarray) -> None:
        last = False
        while not last:
            last = done.wait(SAMPLING_SECONDS)
            np.maximum(peaks, held() - before, out=peaks)

    watcher = threading.Thread(target=watch, args=(held(),))
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def error_of(operator: Operator, matrix: Csr, columns: int, device: Device) -> float:
    with device.active():
        comparison = Comparison(random_check(matrix.moved_to(device.xp), columns, seed=4), "row", device)
        product = operator @ to_host(comparison.check.b).view(matrix.precision.dtype)
        comparison.c[...] = device.xp.asarray(product.view(matrix.precision.storage))
        return comparison.error()
