"""The run stage, which measures batches in a supervised child and stores each outcome as soon as it is known."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

import numpy as np

from gsparse.core.errors import DeviceError, Error
from gsparse.core.precision import precision_named
from gsparse.evaluation import provenance
from gsparse.evaluation.experiments.cases import Batch, Case, Weights
from gsparse.evaluation.provenance import Machine, commit
from gsparse.evaluation.stages.building import read_pattern
from gsparse.evaluation.stages.measuring import Measurer, measure_preparation
from gsparse.evaluation.store.records import DEFAULT_OPERATOR, Outcome, Record, digest, read_outcomes, write_json
from gsparse.matrices.csr import Csr
from gsparse.matrices.pruning import pruned_weights

Task = TypeVar("Task")
Result = TypeVar("Result")

Announce = Callable[[str], None]  # It names the step that begins, and restarts the timeout.


class TaskError(Error):
    """A task raised an exception, or its process died or hung. The message names the last step that it announced."""

    def __init__(self, cause: str, step: str) -> None:
        super().__init__(f"{cause} [at: {step}]" if step else cause)


@dataclass(frozen=True)
class _Step:
    """The child's message that a step begins."""

    name: str


@dataclass(frozen=True)
class _Raised:
    """The child's message that a task raised an exception."""

    cause: str
    fatal: bool  # After a fault, a GPU refuses all further work from that process.


class Supervisor(Generic[Task, Result]):
    """Runs tasks in a child process, so that a crash, a hang or a broken GPU context costs only one task.

    The child starts when it is first needed. It calls `start` once, and the function that this returns for each task.
    """

    def __init__(self, start: Callable[[Announce], Callable[[Task], Result]], timeout: float) -> None:
        self._start = start
        self._timeout = timeout
        self._child: tuple[Any, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(self, task: Task) -> Result:
        process, pipe = self._child = self._child or self._fork()
        step = ""
        try:
            pipe.send(task)
            while pipe.poll(self._timeout):
                reply = pipe.recv()
                if isinstance(reply, _Raised):
                    if reply.fatal:
                        self.stop()
                    raise TaskError(reply.cause, step)
                if not isinstance(reply, _Step):
                    return reply
                step = reply.name
            cause = f"hung: no progress for {self._timeout:g} s"
        except (EOFError, ConnectionError):
            process.join(self._timeout)
            cause = f"crashed: {_describe_exit(process.exitcode)}"
        self.stop()
        raise TaskError(cause, step)

    def run_alone(self, task: Task) -> Result:
        """Run a task in a new child, which ends afterwards."""
        self.stop()
        with self:
            return self.run(task)

    def stop(self) -> None:
        """End the child, whatever it is doing. The next task gets a new one."""
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join()
            pipe.close()

    def _fork(self) -> tuple[Any, Connection]:
        # Forking saves the child its imports. It is safe because the parent never touches a GPU.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._serve, args=(theirs,))
        process.start()
        theirs.close()
        return process, ours

    def _serve(self, pipe: Connection) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        work = self._start(lambda name: pipe.send(_Step(name)))
        while True:
            task = pipe.recv()
            try:
                pipe.send(work(task))
            except Error as error:
                pipe.send(_Raised(str(error), fatal=isinstance(error, DeviceError)))
            except Exception as error:
                traceback.print_exc()
                pipe.send(_Raised(f"{type(error).__name__}: {error}", fatal=False))


def _exit_with_parent() -> None:
    """Exit when the parent does, since an orphan that is stuck in a kernel would hold the GPU and its lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _describe_exit(code: int | None) -> str:
    return str(signal.strsignal(-code)) if code and code < 0 else f"exit status {code}"


def run(batches: Sequence[Batch], store: Path, timeout: float) -> list[Outcome]:
    """Return the outcome of every case. Those that the folder `store` holds as verified are not measured again."""
    with Supervisor(partial(_start_measuring, batches), timeout) as worker:
        return [outcome for batch in batches for outcome in _run_batch(batch, worker, store)]


def _run_batch(batch: Batch, worker: Supervisor[Case, Outcome], store: Path) -> list[Outcome]:
    outcomes: dict[Case, Outcome] = {}
    for case in batch.cases:
        leader = outcomes[case.leader].record if case.leader else None
        if leader and not leader.verified:
            cause = f"the row at {leader.columns} columns, which chooses the strategy, failed"
            outcomes[case] = _record_failure(case, batch.machine, cause)
            continue
        settled = case.following(leader.strategy) if leader else case
        path = store / f"{_hash_case(settled, batch)}.json"
        outcomes[case] = _read_verified(path) or _measure_and_store(settled, batch.machine, worker, path)
    return list(outcomes.values())


def _hash_case(case: Case, batch: Batch) -> str:
    """Return a hash of all that a case's outcome depends on. The name of a pattern's file is such a hash too."""
    code = provenance.LIBRARIES if case.is_baseline else provenance.KERNELS
    pattern = Path(batch.pattern).name or provenance.version_of(*provenance.PRUNING)
    return digest([case, batch.machine, pattern, provenance.version_of(*provenance.MEASURING, *code)])


def _read_verified(path: Path) -> Outcome | None:
    try:
        (outcome,) = read_outcomes(path)
    except (FileNotFoundError, ValueError):
        return None
    return outcome if outcome.record.verified else None


def _measure_and_store(case: Case, machine: Machine, worker: Supervisor[Case, Outcome], path: Path) -> Outcome:
    started = time.perf_counter()
    try:
        outcome = worker.run_alone(case) if case.is_preparation else worker.run(case)
    except TaskError as error:
        print(error)
        outcome = _record_failure(case, machine, str(error))
    write_json(path, [outcome])
    tried = f" for {len(outcome.candidates)} candidates" if outcome.candidates else ""
    print(f"{_describe_record(outcome.record)} (took {time.perf_counter() - started:.2f} s{tried})", flush=True)
    return outcome


def _record_failure(case: Case, machine: Machine, cause: str) -> Outcome:
    record = case.record(machine, failure=cause, commit=commit())
    return Outcome(record if case.search.strategy == "auto" else replace(record, strategy=case.search.strategy))


def _describe_record(record: Record) -> str:
    pruning = f" {record.pattern} {record.sparsity:.0%}" if record.pattern else ""
    result = record.failure or ("verified" if record.time_us is None else f"{record.time_us:.2f} us")
    problem = f"columns={record.columns}" if record.operator == DEFAULT_OPERATOR else record.operator
    return f"{record.matrix}{pruning} {record.precision} {problem} {record.contender}: {result}"


def _start_measuring(batches: Sequence[Batch], announce: Announce) -> Callable[[Case], Outcome]:
    """Return the function that measures a case. This runs in the child, the only process that opens the device."""
    patterns = {batch.cases[0].matrix: Path(batch.pattern) for batch in batches}

    def load(case: Case, xp: ModuleType) -> Csr:
        matrix, precision = case.operand, precision_named(case.precision)
        if isinstance(matrix, Weights):
            return pruned_weights(matrix.rows, matrix.cols, matrix.pattern, matrix.sparsity, precision, xp=xp)
        return read_pattern(patterns[matrix], precision)

    def measure(case: Case) -> Outcome:
        return measure_preparation(case, load(case, np), machine) if case.is_preparation else measurer.measure(case)

    machine = batches[0].machine
    measurer = Measurer(machine, lambda case, device: load(case, device.xp), lambda step, *_: announce(step))
    return measure
