"""Verifies and times contenders on one matrix and problem, by the same rules for all."""

import copy
import functools
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gsparse.core.errors import InputError, OutOfMemoryError
from gsparse.core.xp import Array, to_host
from gsparse.matrices.csr import Csr
from gsparse.matrices.quantisation import quantise, with_unit_scales
from gsparse.ops.spmm.activations.plan import NAME as ACTIVATIONS
from gsparse.ops.spmm.activations.plan import with_threshold
from gsparse.ops.spmm.comparison import Comparison, SharedOperands
from gsparse.ops.spmm.family import Encoding, Plan, Problem
from gsparse.ops.spmm.product import Product
from gsparse.ops.spmm.verification import IntegerValues, random_check, random_values
from gsparse.runtime.device import Contender, Device, Layout
from gsparse.runtime.memory import ScratchPool, ScratchSize, Slot
from gsparse.runtime.timing import time_graph_us

if TYPE_CHECKING:
    from gsparse.runtime.device import Capture

COLD_BYTES = 200_000_000  # four times the L2 cache of an H100
MOST_COPIES = 4000
KEPT_FORMATS, KEPT_BYTES = 6, 2**31  # few, so that new encodings reuse the memory of old ones
# A lean bench repeats so many columns along B. The exact check finds columns that are mixed up, since no width of a
# vector or a panel is a multiple of its period.
EXACT_PERIOD, RANDOM_PERIOD = 3, 1


@dataclass(frozen=True)
class Measurement:
    verified: bool
    error: float  # the largest error as a share of its bound
    time_us: float | None = None  # never set on the emulator, nor for a wrong result
    failure: str = ""
    brief: bool = False  # so far behind that it may have been timed with fewer calls
    out_of_memory: bool = False


class Bench:
    """Holds a matrix's pattern with seeded random values. Its own values play no part in tuning.

    A `lean` bench saves memory: it keeps one format at a time, and both checks share a B whose columns repeat.
    """

    def __init__(self, matrix: Csr, problem: Problem, device: Device, lean: bool = False) -> None:
        self.problem, self.device, self._lean = problem, device, lean
        with device.active():
            placed = matrix if matrix.assigned_workspace else matrix.moved_to(device.xp)
            self.matrix = placed.with_values(random_values(placed, seed=1))
            if matrix.scales:
                self.matrix = quantise(self.matrix, matrix.scales.quantisation)
            self._integers = IntegerValues(self.matrix, seed=2)
        # A search has planned on the given matrix, so the encoders find its order of rows at hand.
        self._pattern = matrix if matrix.assigned_workspace and not matrix.scales else self.matrix
        self._encodings: dict[tuple[Hashable, bool], Encoding] = {}  # by format, and whether they hold the integers
        self._comparisons: dict[Problem, _Comparisons] = {}  # of the latest problem only

    def for_problem(self, problem: Problem) -> "Bench":
        """The same values and encodings, for another problem."""
        other = copy.copy(self)
        other.problem = problem
        return other

    def product(self, plan: Plan) -> Product:
        return self._product(plan, self._encoded(plan, False, self._encoder_of(plan)))

    def measure_plan(self, plan: Plan, hopeless: float = math.inf) -> Measurement:
        """As `measure`, after the exact check, which needs the matrix with other values."""
        with self.device.active():
            exact, encoder = self._compared().exact, self._encoder_of(plan)
            if exact.error_of(exact.bind(self._product(plan, self._encoded(plan, True, encoder)))):
                return Measurement(False, math.inf, failure="a product of small integers is not exact")
            product = self._product(plan, self._encoded(plan, False, encoder))
            del encoder
        return self.measure(product, hopeless)

    def measure(self, contender: Contender, hopeless: float = math.inf) -> Measurement:
        """Verifies, then times, then checks what the timed calls wrote. Past `hopeless` microseconds, it is brief."""
        with self.device.active():
            comparison = self._compared().random(contender.layout)
            call = comparison.bind(contender)
            error, time_us = comparison.error_of(call), None
            if error <= 1 and not self.device.emulated and comparison.c.size:
                calls = [call, *map(comparison.bind, self._copies(contender))]
                time_us = time_graph_us(self.device, calls, lambda: self._reset(comparison), hopeless)
                error = max(error, comparison.error())
        if error > 1:
            return Measurement(False, error, failure=f"the error is {error:.3g} times its bound")
        return Measurement(True, error, time_us, brief=(time_us or 0) > hopeless)

    def _product(self, plan: Plan, encoding: Encoding) -> Product:
        """With scratch memory of its own: the operators' would stay as large as the greediest plan made it."""
        exact = with_threshold(plan, 0.0)  # the same kernel; the zeros of B stand for what a threshold drops
        return Product(exact, encoding, self.problem, self.device, _SerialScratch(self.device), on_trial=True)

    def _reset(self, comparison: Comparison) -> None:
        comparison.poison()
        if self.problem.cold:  # loads that ask to be evicted first would not displace what copying left in L2
            self.device.xp.ones(COLD_BYTES // 8)

    def _copies(self, contender: Contender) -> list[Contender]:
        """Those that the timer goes through beside the contender itself."""
        share_read = self._compared().share_of_rows_in_use if contender.name == ACTIVATIONS else 1
        copies = math.ceil(COLD_BYTES / max(contender.nbytes * share_read, 1)) if self.problem.cold else 1
        if copies > MOST_COPIES:
            raise InputError(f"a matrix of {contender.nbytes} bytes is too small to be timed cold")
        return [contender.copy() for _ in range(copies - 1)]

    def _compared(self) -> "_Comparisons":
        key = replace(self.problem, cold=False, dependent_launch=False)
        if key not in self._comparisons:
            self._comparisons.clear()  # first, so that two sets of operands never fill the device at once
            self._comparisons[key] = _Comparisons(self.matrix, self._integers, key, self.device, self._lean)
        return self._comparisons[key]

    def _encoder_of(self, plan: Plan) -> "_Encoder":
        """It does the work on the pattern when it is first called, and only once."""
        return functools.cache(lambda: plan.encoder(self._pattern))

    def _encoded(self, plan: Plan, integers: bool, encoder: "_Encoder") -> Encoding:
        def encode() -> Encoding:
            with self.device.active():
                if integers and self.matrix.scales:
                    return plan.encoder(with_unit_scales(self.matrix))(self._integers.values)
                return encoder()(self._integers.values if integers else self.matrix.values)

        kept, own = self._encodings, (plan.format, integers)
        others = [key for key in kept if key[0] != plan.format]
        most = 0 if self._lean else 2 * KEPT_FORMATS
        while len(others) > most or sum(kept[key].data.nbytes for key in others) > KEPT_BYTES:
            del kept[others.pop(0)]  # the one unused for longest
        encoding = kept.pop(own, None)
        if encoding is None and kept:
            with suppress(OutOfMemoryError):
                encoding = encode()
            if encoding is None:
                kept.clear()
        kept[own] = encoding or encode()
        return kept[own]


_Encoder = Callable[[], Callable[[Array], Encoding]]


class _SerialScratch(ScratchPool):
    """A bench waits for each stream before it uses another, so all streams and graphs can share one slot."""

    def take(self, need: ScratchSize, stream: int, capture: "Capture | None") -> Slot:
        if self._device.emulated:
            return super().take(need, stream, capture)
        self._spare = self._at_least(self._spare, need)
        return self._spare


class _Comparisons:
    """The operands and references of one width and layout."""

    def __init__(self, matrix: Csr, integers: IntegerValues, problem: Problem, device: Device, lean: bool) -> None:
        self._integers, self._problem, self._device = integers, problem, device
        # The zeros of sparse activations must differ between all columns, as they decide how much of A is read.
        repeats = lean and problem.columns > 1 and not problem.activation_sparsity
        self._shared = SharedOperands.empty(matrix, problem, device) if repeats else None
        self._exact_columns = min(EXACT_PERIOD, problem.columns) if repeats else problem.columns
        columns = RANDOM_PERIOD if repeats else problem.columns
        check = random_check(matrix, columns, seed=4, activation_sparsity=problem.activation_sparsity)
        self._random = Comparison(check, problem.layout, device, self._shared)

    @functools.cached_property
    def share_of_rows_in_use(self) -> float:
        """Of B. A kernel for sparse activations reads that share of A, so it needs more copies to stay cold."""
        return float(to_host(self._random.check.b).any(axis=1).mean())

    @functools.cached_property
    def exact(self) -> Comparison:
        return Comparison(self._integers.check(self._exact_columns), self._problem.layout, self._device, self._shared)

    def random(self, layout: Layout) -> Comparison:
        """Only a vendor's library asks for the other layout, so those operands are not kept."""
        if layout == self._problem.layout:
            return self._random
        return Comparison(self._random.check, layout, self._device)
