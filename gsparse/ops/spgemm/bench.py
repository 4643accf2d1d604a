"""Verifies and times contenders on one product of two sparse matrices, by the same rules for all."""

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gsparse.core.errors import PlanError
from gsparse.core.precision import Precision
from gsparse.matrices.csr import Csr
from gsparse.ops.spgemm.features import Groups, grouped, rows_of
from gsparse.ops.spgemm.phases import INT32, Compressed, Memory, Multiplier, products_of, sizes_of
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.ops.spgemm.planner import Planner
from gsparse.ops.spgemm.space import general_plan, likeliest
from gsparse.ops.spgemm.verification import fault_in
from gsparse.ops.spmm.bench import Measurement
from gsparse.ops.spmm.verification import random_array
from gsparse.runtime.arrays import library_on
from gsparse.runtime.device import Device
from gsparse.runtime.timing import time_wall_us

Call = Callable[[], Any]  # returns the product: as `Compressed`, or as a CSR matrix of the device's library


class _Poisoning:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)

    def empty(self, count: int, dtype: np.dtype) -> Any:
        array = self._memory.empty(count, dtype)
        array.view(np.uint8).fill(255)  # NaN, or -1
        return array


class SpgemmBench:
    """Holds two patterns with seeded random values. The operands' own values play no part in tuning."""

    def __init__(self, a: Compressed, b: Compressed, precision: Precision, device: Device) -> None:
        """Their offsets and columns are sound, and in arrays of `device.xp`."""
        self.device, self.precision, self.sizes = device, precision, sizes_of(a, b)
        self._library = library_on(device)
        self.multiplier = Multiplier(device, self._library, precision)
        with device.active():
            self.a = a._replace(values=random_array((len(a.columns),), precision, device.xp, seed=1))
            self.b = self.a if b is a else b._replace(values=random_array((len(b.columns),), precision, device.xp, 2))
            self.A = self._library.packed(self.a, legacy=True)
            self.B = self.A if b is a else self._library.packed(self.b, legacy=True)

    @classmethod
    def of(cls, a: Csr, b: Csr, device: Device) -> "SpgemmBench":
        def pattern(matrix: Csr) -> Compressed:
            moved = matrix.moved_to(device.xp)
            return Compressed(matrix.shape, moved.indptr.astype(INT32), moved.indices, None)

        with device.active():
            left = pattern(a)
            return cls(left, left if b is a else pattern(b), a.precision, device)

    @cached_property
    def products(self) -> int:
        with self.device.active():
            return products_of(self.a, self.b)

    @cached_property
    def groups(self) -> Groups:
        with self.device.active():
            plan = general_plan(self.device.hardware, self.precision)
            return grouped(rows_of(self.multiplier.analyse(self.a, self.b, plan)))[0]

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.groups, self.sizes, self.precision, self.device.hardware)

    def call_of(self, plan: SpgemmPlan, repeated: bool = False) -> Call:
        """A whole product by this plan, or the numeric phase alone into one result."""
        if not repeated:
            return lambda: self.multiplier.analyse(self.a, self.b, plan).fill()
        with self.device.active():
            analysis = self.multiplier.analyse(self.a, self.b, plan)
            c = analysis.fill()
            c.values.fill(math.nan)

        def again() -> Compressed:
            analysis.fill_again(self.a.values, self.b.values, c.columns, c.values)
            return c

        return again

    def poisoned_result(self, plan: SpgemmPlan, repeated: bool) -> Compressed:
        """Formed in memory that held nothing of use: the pool would offer some with an earlier plan's result in it."""
        poisoned = copy.copy(self)
        poisoned.multiplier = self.multiplier._replace(memory=_Poisoning(self._library))
        return poisoned.call_of(plan, repeated)()

    def fault(self, c: Any) -> str | None:
        """What is wrong with this result, if anything."""
        with self.device.active():
            return fault_in(c if isinstance(c, Compressed) else self._library.unpack_csr(c), self.a, self.b)  # type: ignore[arg-type]

    def measure(self, call: Call) -> Measurement:
        return self.measure_readied(lambda: call)

    def measure_readied(self, ready: Callable[[], Call]) -> Measurement:
        """Verifies, then times, then verifies one more call. `ready` comes before each call, outside the clock."""
        with self.device.active():
            fault, time_us = self.fault(ready()()), None
            if not fault and not self.device.emulated:
                time_us = time_wall_us(self.device, ready)
                fault = self.fault(ready()())
        return Measurement(False, math.inf, failure=fault) if fault else Measurement(True, 0.0, time_us)


class ExactCheck:
    """Tries many plans quickly. With values of 1 and -1 all sums are exact, so all must give one verified result."""

    def __init__(self, bench: SpgemmBench) -> None:
        self._bench = signs = copy.copy(bench)
        signs.a = bench.a._replace(values=bench.device.xp.sign(bench.a.values))
        signs.b = signs.a if bench.b is bench.a else bench.b._replace(values=bench.device.xp.sign(bench.b.values))
        self._expected = signs.call_of(likeliest(bench.sizes, bench.precision, bench.device.hardware))()
        if fault := signs.fault(self._expected):
            raise PlanError(f"the plan that others are checked against is wrong: {fault}")

    def measure(self, plan: SpgemmPlan, repeated: bool) -> Measurement:
        bench, device = self._bench, self._bench.device
        if not all(map(device.xp.array_equal, bench.poisoned_result(plan, repeated)[1:], self._expected[1:])):
            return Measurement(False, math.inf, failure="a product of small integers is not exact")
        call = bench.call_of(plan, repeated)
        return Measurement(True, 0.0, None if device.emulated else time_wall_us(device, lambda: call))
