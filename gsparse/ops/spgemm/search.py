"""Finds the fastest correct plan for a product of two sparse matrices."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from gsparse.core.errors import CompileError, OutOfMemoryError, PlanError
from gsparse.core.precision import PRECISIONS, Precision
from gsparse.ops.spgemm import space, winners
from gsparse.ops.spgemm.bench import ExactCheck, SpgemmBench
from gsparse.ops.spgemm.launch import Kernels, build, source_of, step_source
from gsparse.ops.spgemm.phases import INT32, Compressed, Multiplier, sizes_of
from gsparse.ops.spgemm.plan import Sizes, SpgemmPlan
from gsparse.ops.spgemm.planner import Choice, Planner
from gsparse.ops.spmm.bench import Measurement
from gsparse.runtime.device import Device, Hardware
from gsparse.tuning.planner import check_effort

# For each effort: the rounds of the climb, the neighbours of each phase in a round, and the panels.
BUDGETS = {"default": (2, 4, 4), "full": (6, 10, 12)}
BLIND_MICROSECONDS = 100  # a count that is estimated to be shorter begins as a blind one
HOPELESS = 2.5  # a panel estimated to be so many times slower than the bins is not timed
GAIN = 0.99  # a smaller one is noise

Watch = Callable[[SpgemmPlan, int, int], None]  # told each plan before its trial, its index, and the number expected


@dataclass(frozen=True)
class Trial:
    plan: SpgemmPlan
    measurement: Measurement


@dataclass(frozen=True)
class Tuning:
    best: Trial | None  # None if every plan failed
    trials: list[Trial]


def best_plan(multiplier: Multiplier, a: Compressed, b: Compressed, effort: str, repeated: bool) -> SpgemmPlan:
    """A remembered winner; or else the pick of the sizes if nothing is to be timed, and a search's if something is."""
    device, memory, precision, _ = multiplier
    sizes = sizes_of(a, b)
    if plan := _known(device, precision.name, sizes, repeated, effort, winners.changes()):
        return plan
    multiplier.analyse(a, b, space.likeliest(sizes, precision, device.hardware))  # refuses what a bench must not get

    def pattern(matrix: Compressed) -> Compressed:
        offsets, columns = (device.xp.asarray(memory.to_host(each), INT32) for each in (matrix.offsets, matrix.columns))
        return Compressed(matrix.shape, offsets, columns, None)

    left = pattern(a)
    tuning = tune(SpgemmBench(left, left if b is a else pattern(b), precision, device), effort, repeated)
    if tuning.best is None:
        raise PlanError(f"no plan works for this product: {tuning.trials[0].measurement.failure}")
    return tuning.best.plan


def tune(
    bench: SpgemmBench,
    effort: str = "default",
    repeated: bool = False,
    remembered: bool = True,
    watch: Watch | None = None,
) -> Tuning:
    """Searches. With `remembered`, an earlier winner stands in, and a new one is stored."""
    check_effort(effort)
    case = winners.Case(bench.sizes, bench.precision, bench.device.hardware, repeated)
    race, first = _Race(bench, repeated, watch), space.likeliest(*case[:3])
    known = winners.recall(case, effort) if remembered else None
    if known and (tuning := race.result([known])).best:
        return tuning
    if not _is_timed(effort, bench.device, case):
        return race.result([first])
    with bench.device.active():
        race.run([first])
        _climb(race, bench.planner, *BUDGETS[effort])
    tuning = race.result(sorted(race.trials, key=race.time_of))
    if remembered and tuning.best:
        winners.remember(case, effort, tuning.best.plan)
    return tuning


def likely_sources(hardware: Hardware, precision: Precision, effort: str) -> list[str]:
    """Every kernel that a search may try on operands with 32-bit indices."""
    plans = space.general_plan(hardware, precision), space.small_plan(1024, precision, hardware)
    bins = [(each, False) for each in (*plans[0].counting, *plans[1].counting, *space.PANELS)]
    bins += [(each, True) for each in (*plans[0].filling, *plans[1].filling, space.PACKING)]
    if effort != "none":
        bins += [(each, fills) for fills, kernels in space.KERNELS.items() for each in kernels]
    sources = [source_of(each, fills, precision, "int", hardware) for each, fills in bins]
    return list(dict.fromkeys([step_source("survey", "int"), step_source("regroup", "int"), *sources]))


def _is_timed(effort: str, device: Device, case: winners.Case) -> bool:
    """The emulator gives no times, and without entries there is nothing to choose."""
    return effort != "none" and not device.emulated and 0 not in case.sizes


@lru_cache(1024)
def _known(
    device: Device, precision: str, sizes: Sizes, repeated: bool, effort: str, _changes: int
) -> SpgemmPlan | None:
    case = winners.Case(sizes, PRECISIONS[precision], device.hardware, repeated)
    winner = None if device.emulated else winners.recall(case, effort)
    return winner or (None if _is_timed(effort, device, case) else space.likeliest(*case[:3]))


def _climb(race: "_Race", planner: Planner, rounds: int, width: int, panels: int) -> None:
    """From the model's bins, it times each phase's likeliest changes, and keeps the best of both."""
    counting, filling = planner.counting.best(), planner.filling.best()
    estimate = planner.filling.estimate(filling) + (0 if race.repeated else planner.counting.estimate(counting))
    blind = planner.counting.estimate(counting) < BLIND_MICROSECONDS
    race.run([plan for time_us, plan in planner.panels()[:panels] if time_us < HOPELESS * estimate])

    def fastest(plans: dict[Choice, SpgemmPlan], held: Choice) -> Choice:
        best = min(plans, key=lambda choice: race.time_of(plans[choice]))
        return best if race.time_of(plans[best]) < GAIN * race.time_of(plans[held]) else held

    for _ in range(rounds):
        others = [] if race.repeated else planner.counting.neighbours(counting)[:width]
        counts = {each: planner.plan(each, filling, blind) for each in (counting, *others)}
        others = planner.filling.neighbours(filling)[:width]
        fills = {each: planner.plan(counting, each, blind) for each in (filling, *others)}
        race.run([*counts.values(), *fills.values()])
        held, (counting, filling) = (counting, filling), (fastest(counts, counting), fastest(fills, filling))
        if (counting, filling) == held:
            break
    plan = planner.plan(counting, filling, blind)
    race.run([plan] if race.repeated else [plan, replace(plan, blind=not blind)])


class _Race:
    def __init__(self, bench: SpgemmBench, repeated: bool, watch: Watch | None) -> None:
        self._bench, self.repeated, self._watch = bench, repeated, watch
        self.trials: dict[SpgemmPlan, Trial] = {}
        self._starved: set[SpgemmPlan] = set()
        self._check: ExactCheck | None = None

    def time_of(self, plan: SpgemmPlan) -> float:
        return self.trials[plan].measurement.time_us or math.inf

    def run(self, plans: Iterable[SpgemmPlan]) -> None:
        wave = [plan for plan in dict.fromkeys(plans) if plan not in self.trials]
        expected = len(self.trials) + len(wave)
        self._compile(wave)
        self._check = self._check or ExactCheck(self._bench)
        for plan in wave:
            if self._watch:
                self._watch(plan, len(self.trials), expected)
            try:
                measurement = self._check.measure(plan, self.repeated)
            except OutOfMemoryError as error:  # without the check's own result, there may be room
                measurement = Measurement(False, math.inf, failure=str(error))
                self._starved.add(plan)
            except (CompileError, PlanError) as error:
                measurement = Measurement(False, math.inf, failure=str(error))
            self.trials[plan] = Trial(plan, measurement)

    def result(self, leaders: list[SpgemmPlan]) -> Tuning:
        """The first that passes with random values. It is timed afresh, so that no lucky sample is reported."""
        self._check, best = None, None
        for plan in leaders:
            if plan in self.trials and not self.trials[plan].measurement.verified and plan not in self._starved:
                continue
            self._compile([plan])
            trial = Trial(plan, self._bench.measure(self._bench.call_of(plan, self.repeated)))
            if trial.measurement.verified:
                best = trial
                self.trials.setdefault(plan, trial)
                break
            self.trials[plan] = trial
        return Tuning(best, list(self.trials.values()))

    def _compile(self, plans: list[SpgemmPlan]) -> None:
        """Side by side. The emulator, which has no clock to keep clear, builds only what rows turn out to need."""
        bench = self._bench
        sets = [Kernels(bench.device, plan, bench.precision, INT32) for plan in plans if not bench.device.emulated]
        with suppress(CompileError):  # it comes up again in that plan's trial
            build(kernel for each in sets for kernel in (each.survey, each.regroup, *each.counting, *each.filling))
