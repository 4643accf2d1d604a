"""The run stage: measures batches in a supervised child, and stores each outcome as soon as it is known."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from gsparse.core.precision import precision_named
from gsparse.evaluation import versions
from gsparse.evaluation.experiments.cases import Batch, Case, Weights
from gsparse.evaluation.machine import Machine, commit
from gsparse.evaluation.stages.measuring import Measurer
from gsparse.evaluation.stages.patterns import read_pattern
from gsparse.evaluation.stages.preparing import measure_preparation
from gsparse.evaluation.stages.supervisor import Announce, Supervisor, TaskError
from gsparse.evaluation.store.records import SPMM, Outcome, Record, read_outcomes, write_outcomes
from gsparse.evaluation.store.storage import digest
from gsparse.matrices.csr import Csr
from gsparse.matrices.pruning import pruned_weights

Worker = Supervisor[Case, Outcome]


def run(batches: Sequence[Batch], store: Path, timeout: float) -> list[Outcome]:
    """The outcome of every case. Those that `store` holds as verified are not measured again."""
    with Supervisor(partial(start_measuring, batches), timeout) as worker:
        return [outcome for batch in batches for outcome in run_batch(batch, worker, store)]


def run_batch(batch: Batch, worker: Worker, store: Path) -> list[Outcome]:
    outcomes: dict[Case, Outcome] = {}
    for case in batch.cases:
        leader = outcomes[case.leader].record if case.leader else None
        if leader and not leader.verified:
            cause = f"the row at {leader.columns} columns, which chooses the strategy, failed"
            outcomes[case] = failed(case, batch.machine, cause)
            continue
        settled = case.following(leader.strategy) if leader else case
        path = store / f"{key_of(settled, batch)}.json"
        outcomes[case] = stored(path) or measured(settled, batch.machine, worker, path)
    return list(outcomes.values())


def key_of(case: Case, batch: Batch) -> str:
    """Changes with all that the outcome depends on. The name of a pattern's file does so too."""
    code = versions.LIBRARIES if case.is_baseline else versions.KERNELS
    pattern = Path(batch.pattern).name or versions.version_of(*versions.PRUNING)
    return digest([case, batch.machine, pattern, versions.version_of(*versions.MEASURING, *code)])


def stored(path: Path) -> Outcome | None:
    try:
        (outcome,) = read_outcomes(path)
    except (FileNotFoundError, ValueError):
        return None
    return outcome if outcome.record.verified else None


def measured(case: Case, machine: Machine, worker: Worker, path: Path) -> Outcome:
    started = time.perf_counter()
    try:
        outcome = worker.run_alone(case) if case.is_preparation else worker.run(case)
    except TaskError as error:
        print(error)
        outcome = failed(case, machine, str(error))
    write_outcomes(path, [outcome])
    tried = f" for {len(outcome.candidates)} candidates" if outcome.candidates else ""
    print(f"{summary_of(outcome.record)} (took {time.perf_counter() - started:.2f} s{tried})", flush=True)
    return outcome


def failed(case: Case, machine: Machine, cause: str) -> Outcome:
    record = case.record(machine, failure=cause, commit=commit())
    return Outcome(record if case.search.strategy == "auto" else replace(record, strategy=case.search.strategy))


def summary_of(record: Record) -> str:
    pruning = f" {record.pattern} {record.sparsity:.0%}" if record.pattern else ""
    result = record.failure or ("verified" if record.time_us is None else f"{record.time_us:.2f} us")
    problem = f"columns={record.columns}" if record.operator == SPMM else record.operator
    return f"{record.matrix}{pruning} {record.precision} {problem} {record.contender}: {result}"


def start_measuring(batches: Sequence[Batch], announce: Announce) -> Callable[[Case], Outcome]:
    """Runs in the child, the only process that opens the device."""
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
