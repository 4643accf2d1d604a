"""Finds the fastest correct plan among those that the planner proposes."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from gsparse.core.errors import CompileError, OutOfMemoryError, PlanError
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm import comparison, sources_of_plan, strategies
from gsparse.ops.spmm.activations.plan import threshold_of, with_threshold
from gsparse.ops.spmm.activations.space import is_open, with_zeros
from gsparse.ops.spmm.bench import Bench, Measurement
from gsparse.ops.spmm.budget import Budget, sampled
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.product_check import first_passing
from gsparse.refine import kept
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.memory import memory_limit
from gsparse.tuning import winners
from gsparse.tuning.model import Model
from gsparse.tuning.planner import EFFORTS, FULL_PLANS, Planner, Strategy

HOPELESS = 3  # a plan so many times slower than the best so far is timed briefly

# Told each plan before its trial, with its index and the number of plans expected. A wave's first plan is told
# before the wave is compiled, too.
Watch = Callable[[Plan, int, int], None]


@dataclass(frozen=True)
class Trial:
    plan: Plan
    measurement: Measurement
    nbytes: int


@dataclass(frozen=True)
class Tuning:
    best: Trial | None  # None if every plan failed
    trials: list[Trial]


def shortlist(
    matrix: Csr,
    problem: Problem,
    hardware: Hardware,
    strategy: Strategy = "auto",
    *,
    deterministic: bool = False,
    model: Model | None = None,
) -> list[Plan]:
    """The legal plans worth timing, the likeliest winner first."""
    return Planner(matrix, problem, hardware, strategy, deterministic, model).shortlist


def expected_plans(
    matrix: Csr,
    problem: Problem,
    hardware: Hardware,
    strategy: Strategy = "auto",
    *,
    effort: str = "default",
    deterministic: bool = False,
    model: Model | None = None,
) -> list[Plan]:
    """The plans that a search begins with, and for a full one the neighbours of its likeliest winners."""
    planner = Planner(matrix, problem, hardware, strategy, deterministic, model)
    wave = planner.first_wave(effort)
    starts = planner.default_plans if effort == "full" and len(wave) > 1 else []
    return list(dict.fromkeys([*wave, *(plan for start in starts for plan in planner.neighbours(start))]))


def best_plan(
    matrix: Csr,
    problem: Problem,
    device: Device,
    strategy: Strategy = "auto",
    *,
    effort: str = "default",
    deterministic: bool = False,
) -> Plan:
    """A remembered winner; or else the model's pick if nothing is to be timed, and a search's if something is.

    Its kernels for this problem have passed their check on this device.
    """
    planner = Planner(matrix, problem, device.hardware, strategy, deterministic)
    threshold = threshold_of(planner.strategy)
    if is_open(planner.strategy):  # one search serves every threshold
        planner = Planner(matrix, with_zeros(problem), device.hardware, planner.name, deterministic)
    return with_threshold(_winner(planner, device, _possible(effort, matrix, device)), threshold)


def _winner(planner: Planner, device: Device, effort: str) -> Plan:
    known = _recall(planner, effort)
    plan = first_passing(_candidates(planner, device, effort, known), planner.matrix, planner.problem, device)
    if plan is not known:
        scarce = effort != "none" and planner.matrix.assigned_workspace and Budget.of(planner, device).scarce
        winners.remember(planner, "none" if scarce else effort, plan)
    return plan


def _candidates(planner: Planner, device: Device, effort: str, known: Plan | None) -> Iterator[Plan]:
    """Yields plans from the best on. All but the first are needed only if a kernel fails its check."""
    if known:
        yield known
    if effort != "none" and (winner := _timed_winner(planner, device, effort)):
        yield winner
    yield from fallbacks(planner)


def _timed_winner(planner: Planner, device: Device, effort: str) -> Plan | None:
    """The fastest plan, or None if the memory is too small for a fair search, so that the model's pick must do."""
    if planner.matrix.assigned_workspace:
        tuning = _search_within(Budget.of(planner, device), planner, device, effort)
    else:
        tuning = _search(Bench(planner.matrix, planner.problem, device), planner, effort, None)
    if tuning is None:
        return None
    if tuning.best is None:
        failure = tuning.trials[0].measurement.failure
        raise PlanError(f"no plan of {planner.name} works for this matrix: {failure}, on {device.hardware.name}")
    return tuning.best.plan


def _search_within(budget: Budget, planner: Planner, device: Device, effort: str) -> Tuning | None:
    """Plans that outgrow the budget drop out. If the likeliest one does, the search starts over on a smaller sample."""
    for share in budget.shares:
        matrix = sampled(planner.matrix, share) if share < 1 else planner.matrix
        with suppress(OutOfMemoryError), device.active(), memory_limit(device, budget.nbytes):
            tuning = _search(
                Bench(matrix, planner.problem, device, budget.lean), planner, effort, None, first_must_fit=True
            )
            if tuning.best and tuning.best.nbytes / share > budget.available:  # Only its sample fits the device.
                fitting = (each for each in _fastest_first(tuning.trials) if each.nbytes / share <= budget.available)
                return Tuning(next(fitting, tuning.best), tuning.trials)
            return tuning
    return None


def fallbacks(planner: Planner) -> Iterator[Plan]:
    """Yields the shortlist, and then for "auto" those of all strategies, of which the first may hold but a few."""
    yield from planner.shortlist
    for name in strategies()[1:] if planner.strategy == "auto" else ():
        with suppress(PlanError):
            yield from Planner(planner.matrix, planner.problem, planner.hardware, name, planner.deterministic).shortlist


def tune(
    bench: Bench,
    strategy: Strategy = "auto",
    watch: Watch | None = None,
    remembered: bool = True,
    *,
    effort: str = "default",
    deterministic: bool = False,
    model: Model | None = None,
) -> Tuning:
    """Searches. With `remembered` and the shipped model, an earlier winner stands in, and a new one is stored."""
    planner = Planner(bench.matrix, bench.problem, bench.device.hardware, strategy, deterministic, model)
    remembered = remembered and model is None and effort in EFFORTS and not bench.device.emulated
    if remembered and (known := _recall(planner, effort)):
        race = _Race(bench, watch, 1)
        race.run([known])
        if race.fastest_first():
            return race.result()
        winners.forget(planner)
        kept.forget(planner)
    tuning = _search(bench, planner, effort, watch)
    if remembered and tuning.best:
        winners.remember(planner, effort, tuning.best.plan)
    return tuning


def trial(bench: Bench, plan: Plan, hopeless: float = math.inf) -> Trial:
    try:
        return Trial(plan, bench.measure_plan(plan, hopeless), bench.product(plan).nbytes)
    except (CompileError, OutOfMemoryError, PlanError) as error:
        failed = Measurement(False, math.inf, failure=str(error), out_of_memory=isinstance(error, OutOfMemoryError))
        return Trial(plan, failed, 0)


def _recall(planner: Planner, effort: str) -> Plan | None:
    return kept.recall(planner, effort) or winners.recall(planner, effort)


def _possible(effort: str, matrix: Csr, device: Device) -> str:
    """The emulator gives no times, and without nonzeros there is nothing to choose."""
    return "none" if device.emulated or matrix.nnz == 0 else effort


def _search(bench: Bench, planner: Planner, effort: str, watch: Watch | None, first_must_fit: bool = False) -> Tuning:
    """With `first_must_fit`, it raises OutOfMemoryError if the likeliest plan runs out of memory."""
    effort = _possible(effort, bench.matrix, bench.device)
    wave = planner.first_wave(effort)
    race = _Race(bench, watch, FULL_PLANS if effort == "full" and len(wave) > 1 else 0)
    while wave:
        race.run(wave, first_must_fit)
        wave = planner.next_wave(effort, [each.plan for each in race.fastest_first()], race.trials)
    return race.result()


def _fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(
        (each for each in trials if each.measurement.verified), key=lambda each: each.measurement.time_us or 0
    )


class _Race:
    def __init__(self, bench: Bench, watch: Watch | None, expected: int) -> None:
        self._bench, self._watch, self._expected = bench, watch, expected
        self.trials: dict[Plan, Trial] = {}
        self._best_us = math.inf

    def run(self, wave: list[Plan], first_must_fit: bool = False) -> None:
        self._expected = max(self._expected, len(self.trials) + len(wave))
        self._tell(wave[0])
        self._compile(wave)
        for plan in wave:
            self._tell(plan)
            self.trials[plan] = trial(self._bench, plan, HOPELESS * self._best_us)
            measurement = self.trials[plan].measurement
            if first_must_fit and len(self.trials) == 1 and measurement.out_of_memory:
                raise OutOfMemoryError(measurement.failure)
            self._best_us = min(self._best_us, measurement.time_us or math.inf)

    def fastest_first(self) -> list[Trial]:
        return _fastest_first(self.trials.values())

    def result(self) -> Tuning:
        for leader in self.fastest_first():
            # The winner is timed afresh, so that the luckiest sample is not the one reported.
            best = trial(self._bench, leader.plan) if len(self.trials) > 1 else leader
            if best.measurement.verified:
                return Tuning(best, list(self.trials.values()))
            self.trials[leader.plan] = best
        return Tuning(None, list(self.trials.values()))

    def _compile(self, wave: list[Plan]) -> None:
        matrix, problem, device = self._bench.matrix, self._bench.problem, self._bench.device
        sources = {source: None for plan in wave for source in sources_of_plan(plan, matrix, problem, device.hardware)}
        with ThreadPoolExecutor(os.cpu_count()) as compilers:
            for source in [comparison.SOURCE, *sources]:
                compilers.submit(device.build, source)  # a failure comes up again in that plan's trial

    def _tell(self, plan: Plan) -> None:
        if self._watch:
            self._watch(plan, len(self.trials), self._expected)
