"""Finds the fastest correct plan of an operation."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import NamedTuple, Protocol

from gsparse.core.errors import OutOfMemoryError, PlanError
from gsparse.core.protocol import Budget, Operation, Plan
from gsparse.runtime.checks import WrongKernelError, log_fallback
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.memory import leaving_no_arrays, memory_limit
from gsparse.tuning import winners
from gsparse.tuning.bench import Bench, Trial
from gsparse.tuning.planner import EFFORTS, FULL_PLANS, Options, Planner

HOPELESS = 3  # A plan that is this many times slower than the best so far is timed briefly.
TRIES_PER_STRATEGY = 3  # Plans of one strategy share most of their code, and each check takes a compiler's run.

# It is told each plan before its trial, with its index and the number of plans expected. A wave's first plan is also
# told before the wave is compiled.
Watch = Callable[[Plan, int, int], None]


@dataclass(frozen=True)
class Tuning:
    """The record of a search."""

    best: Trial | None  # It is None if every plan failed.
    trials: list[Trial]


class Choice(NamedTuple):
    """A chosen plan. A compact search also gives its time, and that of the dense baseline."""

    plan: Plan
    time_us: float | None = None
    dense_us: float | None = None


class Refined(Protocol):
    """A table of plans with rewritten kernels, which go before the tuner's own winners."""

    def recall(self, planner: Planner) -> Plan | None: ...

    def forget(self, planner: Planner) -> None: ...


_compact_choices: dict[tuple, Choice] = {}


def choose(operation: Operation, device: Device, options: Options, refined: Refined | None = None) -> Choice:
    """Return a remembered winner, or else a search's, or the cost model's pick if nothing is to be timed.

    The plan's kernels have passed the operation's check on this device.
    """
    planner = Planner(operation, device.hardware, options)
    if options.compact:
        return _choose_compact(planner, device)
    known = _recall(planner, refined)
    budget = cache(lambda: operation.budget(device, planner.shortlist, planner.default_plans))

    def candidates() -> Iterator[Plan]:
        """Yield plans from the best on. All but the first are needed only if a kernel fails its check."""
        if known:
            yield known
        if planner.effort != "none" and (tuning := _search_within(budget(), planner, device)):
            yield _winner_of(tuning, planner).plan
        yield from planner.fallbacks()

    plan = first_passing(candidates(), operation, device)
    if plan is not known:
        scarce = planner.effort != "none" and (limits := budget()) and limits.scarce
        winners.remember(planner, "none" if scarce else planner.effort, plan)
    return Choice(plan)


def tune(
    bench: Bench,
    options: Options,
    watch: Watch | None = None,
    remembered: bool = True,
    refined: Refined | None = None,
) -> Tuning:
    """Search on a bench, and return every trial.

    With `remembered` and the operation's own cost model, an earlier winner stands in, and a new one is stored.
    """
    planner = Planner(bench.operation, bench.device.hardware, options)
    remembered = remembered and options.model is None and options.effort in EFFORTS and not bench.device.emulated
    if remembered and (known := _recall(planner, refined)):
        search = _Search(bench, watch)
        search.run([known])
        if (tuning := search.finish()).best:
            return tuning
        winners.forget(planner)
        if refined:
            refined.forget(planner)
    tuning = _search(bench, planner, watch)
    if remembered and tuning.best:
        winners.remember(planner, planner.effort, tuning.best.plan)
    return tuning


def first_passing(plans: Iterable[Plan], operation: Operation, device: Device) -> Plan:
    """Return the first plan whose kernels pass the operation's check, or raise the first plan's error."""
    failures, errors = Counter[str](), []
    for plan in plans:
        if failures[plan.name] == TRIES_PER_STRATEGY:
            continue
        try:
            operation.check_kernels(plan, device)
        except WrongKernelError as error:
            failures[plan.name] += 1
            errors.append(error)
        else:
            if errors:
                log_fallback(errors[0])
            return plan
    raise errors[0]


def expected_sources(operation: Operation, hardware: Hardware, options: Options) -> list[str]:
    """Return the kernels that a search is likely to need, so that they can be compiled ahead, without a device."""
    planner = Planner(operation, hardware, options)
    if (sources := operation.likely_sources(hardware, planner.effort)) is not None:
        return sources
    wave = planner.first_wave()
    starts = planner.default_plans if planner.effort == "full" and len(wave) > 1 else []
    return planner.sources(chain(wave, *map(planner.neighbours, starts)))


def _recall(planner: Planner, refined: Refined | None) -> Plan | None:
    return (refined and refined.recall(planner)) or winners.recall(planner)


def _winner_of(tuning: Tuning, planner: Planner) -> Trial:
    if tuning.best is None:
        failure = tuning.trials[0].measurement.failure
        raise PlanError(f"no plan of {planner.name} works for this matrix: {failure}, on {planner.hardware.name}")
    return tuning.best


def _search_within(budget: Budget | None, planner: Planner, device: Device) -> Tuning | None:
    """Search within a memory budget. Return None if that is too small for a fair search.

    Plans that outgrow the budget drop out. If the most promising one does, the search starts over on a smaller sample.
    """
    if budget is None:
        return _search(Bench(planner.operation.workload(device)), planner)
    for share in budget.shares:
        with (
            leaving_no_arrays(device),
            suppress(OutOfMemoryError),
            device.active(),
            memory_limit(device, budget.nbytes),
        ):
            tuning = _search(Bench(budget.workload(planner.operation, device, share)), planner, first_must_fit=True)
            if tuning.best and tuning.best.nbytes / share > budget.available:  # Only its sample fits the device.
                fitting = (each for each in _fastest_first(tuning.trials) if each.nbytes / share <= budget.available)
                return Tuning(next(fitting, tuning.best), tuning.trials)
            return tuning
    return None


def _search(bench: Bench, planner: Planner, watch: Watch | None = None, first_must_fit: bool = False) -> Tuning:
    """Time wave after wave. With `first_must_fit`, raise OutOfMemoryError if the first plan runs out of memory."""
    is_timed = planner.effort != "none"
    search = _Search(bench, watch, quick=is_timed and bench.workload.exact_check_suffices)
    own_waves = bench.workload.waves(planner.effort, lambda plan: search.trials[plan].time_us) if is_timed else None
    for wave in own_waves or planner.waves(search.leaders, search.trials):
        if planner.effort == "full" and not own_waves and len(wave) > 1:
            search.expected = max(search.expected, FULL_PLANS)
        search.run(wave, first_must_fit)
    return search.finish()


def _choose_compact(planner: Planner, device: Device) -> Choice:
    """Choose by time and memory. One search in this process serves all operations with the same coarse key."""
    operation, options = planner.operation, planner.options
    if options.effort == "none":
        return Choice(first_passing(planner.fallbacks(), operation, device))
    key = device, type(operation), operation.key(coarse=True), planner.strategy, options.effort, options.deterministic
    if key not in _compact_choices or planner.unsupported(_compact_choices[key].plan):
        _compact_choices[key] = _find_shipped(planner) or _search_compact(planner, device)
    shared = _compact_choices[key]._replace(plan=planner.adapt(_compact_choices[key].plan))
    plan = first_passing(chain([shared.plan], planner.fallbacks()), operation, device)
    return shared if plan is shared.plan else Choice(plan)


def _find_shipped(planner: Planner) -> Choice | None:
    """Return the shipped plan, if it stands for the search that was asked for."""
    is_usual = (planner.strategy, planner.options.effort) == ("auto", "default")
    plan = planner.operation.shipped_plan(planner.hardware) if is_usual else None
    return Choice(plan) if plan and planner.unsupported(plan) is None else None


def _search_compact(planner: Planner, device: Device) -> Choice:
    """Weigh the fastest plan against the fastest of each compact strategy.

    Time and memory count alike, but a plan that beats the dense baseline in both comes first.
    """
    operation, options = planner.operation, planner.options
    if planner.effort == "none":
        return Choice(first_passing(planner.fallbacks(), operation, device))
    bench = Bench(operation.workload(device))
    finalists, dense_us, dense_bytes = [_winner_of(tune(bench, options), planner)], math.inf, math.inf
    if dense := operation.dense_baseline():
        name, dense_bytes = dense
        dense_us = min((each.time_us for each in bench.try_baseline(name)), default=math.inf)
    if not operation.family_of(finalists[0].plan).compact:
        for name in dict.fromkeys(plan.name for plan in planner.compact_plans):
            finalists += filter(None, [tune(bench, replace(options, strategy=name)).best])
    best = min(
        finalists, key=lambda each: (each.time_us >= dense_us or each.nbytes >= dense_bytes, each.time_us * each.nbytes)
    )
    return Choice(best.plan, best.measurement.time_us, dense_us if dense_us < math.inf else None)


def _fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    return sorted((each for each in trials if each.measurement.verified), key=lambda each: each.time_us)


class _Search:
    """The trials of one search so far."""

    def __init__(self, bench: Bench, watch: Watch | None, quick: bool = False) -> None:
        self._bench, self._watch, self._quick = bench, watch, quick
        self.trials: dict[Plan, Trial] = {}
        self.expected = 0

    def leaders(self) -> list[Plan]:
        """Return the verified plans, the fastest first."""
        return [each.plan for each in _fastest_first(self.trials.values())]

    def run(self, plans: Sequence[Plan], first_must_fit: bool = False) -> None:
        """Compile the plans that are new, side by side, and then time each."""
        if not (wave := [plan for plan in dict.fromkeys(plans) if plan not in self.trials]):
            return
        self.expected = max(self.expected, len(self.trials) + len(wave))
        self._announce(wave[0])
        self._compile(wave)
        for plan in wave:
            self._announce(plan)
            best_us = min((each.time_us for each in self.trials.values()), default=math.inf)
            trial = self.trials[plan] = self._bench.trial(plan, HOPELESS * best_us, self._quick)
            if first_must_fit and len(self.trials) == 1 and trial.measurement.out_of_memory:
                raise OutOfMemoryError(trial.measurement.failure)

    def finish(self) -> Tuning:
        """Measure the leader afresh, so that its luckiest sample is not reported. If it fails, take the next."""
        finalists, is_final = self.leaders(), len(self.trials) == 1 and not self._quick
        if self._quick:  # The final trial skips the exact check, so a plan that ran out of memory may fit.
            finalists += [plan for plan, trial in self.trials.items() if trial.measurement.out_of_memory]
        for plan in finalists:
            best = self.trials[plan] if is_final else self._bench.trial(plan)
            if best.measurement.verified:
                return Tuning(best, list(self.trials.values()))
            self.trials[plan] = best
        return Tuning(None, list(self.trials.values()))

    def _compile(self, wave: list[Plan]) -> None:
        operation, device = self._bench.operation, self._bench.device
        if device.emulated:  # It has no clock to keep clear, so it builds only the kernels that a call launches.
            return
        sources = chain(
            self._bench.workload.helper_sources, *(operation.sources(plan, device.hardware) for plan in wave)
        )
        with ThreadPoolExecutor(os.cpu_count()) as compilers:
            for source in dict.fromkeys(sources):
                compilers.submit(device.build, source)  # A failure comes up again in that plan's trial.
            self._bench.workload.prepare_ahead(wave)

    def _announce(self, plan: Plan) -> None:
        if self._watch:
            self._watch(plan, len(self.trials), self.expected)
