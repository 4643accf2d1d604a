"""Builds plans for the rows at hand: it adds and exchanges bins for as long as the model sees a gain."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from gsparse.core.precision import Precision
from gsparse.ops.spgemm import model
from gsparse.ops.spgemm.model import MIN_LIMITS, Groups
from gsparse.ops.spgemm.plan import (
    ANY,
    KERNELS,
    MAX_BINS,
    Bin,
    Sizes,
    SpgemmPlan,
    capacities,
    last_bin,
    panel_plans,
    round_limit,
)
from gsparse.runtime.device import Hardware

Choice = tuple[int, ...]  # It lists bins of a phase's pool by rising number, without the last bin.

# For each effort, these are the rounds of the climb, the neighbours of each phase in a round, and the panels.
_CLIMBS = {"default": (2, 4, 4), "full": (6, 10, 12)}
_BLIND_MICROSECONDS = 100  # A count that is estimated to be shorter begins as a blind one.
_PANEL_CUTOFF = 2.5  # A panel that is estimated to be so many times slower than the bins is not timed.
_THREAD_LIMITS = (32, 128, 512)  # A bin may limit the products for each thread to one of these.
_GAIN = 0.99  # A smaller gain is noise, and not worth a change.
_PAST_LIMITS = 2  # The last bin is this many times slower on rows that overflow it.
_PANEL_BANDWIDTH = 0.6  # Packing a panel reaches this share of the memory's bandwidth.


class Phase:
    """A pool of bins, in the order in which a plan lists them, and what each would cost for each group of rows."""

    def __init__(self, groups: Groups, fills: bool, precision: Precision, hardware: Hardware) -> None:
        self._groups = groups if fills else groups.while_counting()
        self._fills, self._precision, self._hardware = fills, precision, hardware
        self.last = last_bin(fills, precision, hardware)
        sized = [(kernel, each) for kernel in KERNELS[fills] for each in self._sized(kernel)]
        sized.sort(key=lambda pair: (pair[1].team, pair[1].entries, pair[1].span, pair[1].products, pair[1].ways))
        self._kernels = np.array([KERNELS[fills].index(kernel) for kernel, _ in sized] + [-1])
        self._pool = [each for _, each in sized] + [self.last]

        limits = {name: np.array([getattr(each, name) for each in self._pool])[:, None] for name in MIN_LIMITS}
        self._takes = np.logical_and.reduce([self._groups.maximum[name] <= limit for name, limit in limits.items()])
        teams = np.array([model.teams_at_once(each, fills, precision, hardware) for each in self._pool])[:, None]
        self._work, self._latency = np.zeros((2, *self._takes.shape), np.float32)
        for number in np.unique(self._kernels):
            own = self._kernels == number
            kernel = self._pool[own.argmax()]
            terms, weights = model.terms_of(kernel, self._groups.mean), model.weights()[model.kind_of(kernel, fills)]
            work, self._latency[own] = model.row_costs(terms, weights, kernel.team, teams[own], hardware)
            self._work[own] = work * self._groups.rows
        self._work[-1] *= np.where(self._takes[-1], 1, _PAST_LIMITS)
        self._takes[-1] = True

    def bins(self, choice: Choice) -> tuple[Bin, ...]:
        """Return a choice's bins. If the last has rows to count, it comes twice, so that a blind count launches it."""
        used = (self.last,) if not self._fills and self._holds_rows(choice, len(self._pool) - 1) else ()
        return (*(self._pool[number] for number in choice), *used, self.last)

    def best(self) -> Choice:
        choice: Choice = ()
        for exchanges in (False, True):  # Additions alone are quicker to find, so they come first.
            while found := self._changed(choice, choice if exchanges else (), rivals=1):
                if self.estimate(found[0]) >= _GAIN * self.estimate(choice):
                    break
                choice = found[0]
        return choice

    def estimate(self, choice: Choice) -> float:
        return float(self._with_each(choice, slice(-1, None))[0])

    def neighbours(self, choice: Choice) -> list[Choice]:
        """Return the choices with one bin more, less or exchanged for its best rivals, the lowest estimate first."""
        return self._changed(choice, choice, rivals=2)

    def _changed(self, choice: Choice, droppable: Choice, rivals: int) -> list[Choice]:
        found: dict[Choice, None] = {}
        for dropped in (None, *droppable):
            rest = tuple(number for number in choice if number != dropped)
            found[self._pruned(rest)] = None
            if len(rest) < MAX_BINS - 2:
                estimates = self._with_each(rest, slice(None))
                estimates[[*choice, -1]] = np.inf
                for _ in range(rivals):
                    if np.isfinite(estimates[added := int(estimates.argmin())]):
                        found[self._pruned(tuple(sorted((*rest, added))))] = None
                    estimates[self._kernels == self._kernels[added]] = np.inf
        found.pop(choice, None)
        return sorted(found, key=self.estimate)

    def _owners(self, choice: Choice) -> np.ndarray:
        numbers = np.array([*choice, len(self._pool) - 1])
        return numbers[self._takes[numbers].argmax(axis=0)]

    def _holds_rows(self, choice: Choice, number: int) -> bool:
        return bool((self._owners(choice) == number).any())

    def _pruned(self, choice: Choice) -> Choice:
        return tuple(number for number in choice if self._holds_rows(choice, number))

    def _with_each(self, choice: Choice, added: slice) -> np.ndarray:
        """Return the estimate with each of these bins of the pool added."""
        owners = self._owners(choice)
        taken = self._takes[added] & (np.arange(len(self._pool))[added, None] < owners)
        work = [(self._work[added] * taken).sum(axis=1)]
        longest = [(self._latency[added] * taken).max(axis=1, initial=0)]
        for number in np.unique(owners):
            kept = ~taken[:, owners == number]
            work.append(kept @ self._work[number, owners == number])
            longest.append((kept * self._latency[number, owners == number]).max(axis=1))
        return model.phase_microseconds(work, longest)

    def _sized(self, kernel: Bin) -> Iterator[Bin]:
        """Yield the kernel with each set of limits that makes a difference to these rows."""
        maximum = {name: int(each.max(initial=1)) for name, each in self._groups.maximum.items()}
        products = [kernel.team * each for each in _THREAD_LIMITS if kernel.team * each < maximum["products"]]
        choices = {"products": [*products, ANY]}
        for name, unit in capacities(kernel, self._fills).items():
            powers = {1 << int(each - 1).bit_length() for each in self._groups.maximum[name].clip(MIN_LIMITS[name])}
            choices[name] = sorted({round_limit(min(power, maximum[name]), unit) for power in powers})
        for limits in product(*choices.values()):
            each = kernel._replace(**dict(zip(choices, limits, strict=True)))  # type: ignore[arg-type]
            if each.fits(self._fills, self._precision, self._hardware):
                yield each


class Planner:
    """Chooses the bins of both phases for one product."""

    def __init__(self, groups: Groups, sizes: Sizes, precision: Precision, hardware: Hardware) -> None:
        self._groups, self._sizes, self._precision, self._hardware = groups, sizes, precision, hardware
        self.counting, self.filling = (Phase(groups, fills, precision, hardware) for fills in (False, True))

    def plan(self, counting: Choice, filling: Choice, blind: bool) -> SpgemmPlan:
        return SpgemmPlan(self.counting.bins(counting), self.filling.bins(filling), blind)

    def panels(self) -> list[tuple[float, SpgemmPlan]]:
        """Return the legal panel plans with their estimates, the lowest first."""
        plans = panel_plans(self._sizes, self._precision, self._hardware) if len(self._groups.rows) else []
        return sorted(((self._panel_estimate(plan), plan) for plan in plans), key=lambda pair: pair[0])

    def climb(self, effort: str, repeated: bool, time_of: Callable[[SpgemmPlan], float]) -> Iterator[list[SpgemmPlan]]:
        """Yield waves of plans to time. Start from the model's bins, and keep the fastest change of each phase."""
        rounds, width, panels = _CLIMBS[effort]
        counting, filling = self.counting.best(), self.filling.best()
        estimate = self.filling.estimate(filling) + (0 if repeated else self.counting.estimate(counting))
        blind = self.counting.estimate(counting) < _BLIND_MICROSECONDS
        yield [plan for time_us, plan in self.panels()[:panels] if time_us < _PANEL_CUTOFF * estimate]

        def fastest(plans: dict[Choice, SpgemmPlan], current: Choice) -> Choice:
            best = min(plans, key=lambda choice: time_of(plans[choice]))
            return best if time_of(plans[best]) < _GAIN * time_of(plans[current]) else current

        for _ in range(rounds):
            others = [] if repeated else self.counting.neighbours(counting)[:width]
            counts = {each: self.plan(each, filling, blind) for each in (counting, *others)}
            others = self.filling.neighbours(filling)[:width]
            fills = {each: self.plan(counting, each, blind) for each in (filling, *others)}
            yield [*counts.values(), *fills.values()]
            previous, (counting, filling) = (counting, filling), (fastest(counts, counting), fastest(fills, filling))
            if (counting, filling) == previous:
                break
        plan = self.plan(counting, filling, blind)
        yield [plan] if repeated else [plan, replace(plan, blind=not blind)]

    def explain(self) -> str:
        """Return in words what the planner sees in the product, and which bins it expects to be best."""
        groups = self._groups
        lines = [f"{groups.rows.sum():,} rows have products."]
        if not len(groups.rows):
            return lines[0]
        for name, maximum in groups.maximum.items():
            mean = np.average(groups.mean[name], weights=groups.rows)
            lines.append(f"  {name}: mean {mean:,.1f}, most {maximum.max():,}")
        for title, phase in (("Counting", self.counting), ("Filling", self.filling)):
            choice = phase.best()
            lines.append(f"{title}, estimated at {phase.estimate(choice):,.0f} us:")
            lines += [f"  {each}" for each in phase.bins(choice)]
        lines += [f"Instead of both, estimated at {time_us:,.0f} us: {plan}" for time_us, plan in self.panels()[:1]]
        return "\n".join(lines)

    def _panel_estimate(self, plan: SpgemmPlan) -> float:
        """Estimate a panel plan. Each part is like a row of dense sums, all of which go through memory twice."""
        dense, (rows, _, width, *_) = plan.counting[0]._replace(accumulator="dense"), self._sizes
        part = {name: each / plan.parts for name, each in self._groups.mean.items()}
        part |= {"span": np.full_like(part["span"], width), "entries": np.full_like(part["span"], width)}
        parts = Groups(self._groups.rows * plan.parts, part, {})
        adding = model.microseconds_alone(dense, True, parts, self._precision, self._hardware)
        panel_bytes = rows * width * plan.parts * self._precision.itemsize
        packing = 3 * panel_bytes / (_PANEL_BANDWIDTH * self._hardware.memory_bandwidth)
        return adding + packing + 2 * model.LAUNCH_MICROSECONDS
