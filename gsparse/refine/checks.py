"""The calls that a kernel must get right. Each is there for one way of seeming right without being so."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gsparse.core.precision import FP16, Precision
from gsparse.core.protocol import Call
from gsparse.core.xp import to_host
from gsparse.refine.arena import POISON, Role
from gsparse.refine.rejection import Rejection
from gsparse.refine.subject import OUTPUT, Rig, Values
from gsparse.runtime.checks import random_array
from gsparse.runtime.device import Device


class Checks:
    def __init__(self, rig: Rig, precision: Precision, run: Callable[[Call], None]) -> None:
        """`run` makes one call and waits for it."""
        self._rig, self._precision, self._run = rig, precision, run
        self._random = np.random.default_rng()  # seeded by the system, so that no answer can know the values

    def verify(self, plan: Any, device: Device) -> None:
        rig, arena, precision = self._rig, self._rig.arena, self._precision
        check = functools.partial(self.check, plan, device)

        self.poison()
        check("with random values, and C full of NaN", self.values())
        self.poison(0)
        check("with C already filled with zeros, as is scratch memory", self.values())
        self.poison()
        check("with small integers, whose sums are exact", rig.integers(self._seed()), exact=True)

        values = self.values()
        check("with new values, and C already filled by the call before", values, band=0)
        for name in ("a", "b"):  # a kernel could sample its inputs, to see whether they are the last call's
            values = values._replace(**{name: self._nudged(getattr(values, name))})
            check(f"after one value of {name.upper()} changed, with C already filled by the call before", values)
        arena.put(OUTPUT, self._nudged(self._output()), Role.WRITTEN)
        check("with C already filled, and right but for one element", values)

        for exponent in (2, -4) if precision == FP16 else (30, -30):
            a, b = (precision.pack(precision.unpack(each) * 2.0**exponent) for each in self.values())
            a[self._random.integers(len(a), size=len(a) // 1000 + 1)] = 0  # some formats store no zeros
            self.poison()
            check(f"with values near 2^{exponent}, and a few zeros in A", Values(a, b))
        if rig.confines_nan(plan):
            values = self.values()
            values.b[[0, -1, self._seed() % len(values.b)]] = precision.pack(np.array([np.nan]))[0]
            check("with NaN in B, which must reach just the sums that use it", values)

    def check(
        self, plan: Any, device: Device, situation: str, values: Values, exact: bool = False, band: int = POISON
    ) -> None:
        """One call, which finds the output and scratch memory as they are now."""
        call = self._rig.bind(plan, values, device)
        self._rig.arena.fill_bands(band)
        self._run(call)
        self.compare(situation, values, exact)

    def values(self) -> Values:
        return Values(*(random_array((size,), self._precision, np, self._seed()) for size in self._rig.sizes))

    def poison(self, byte: int = POISON) -> None:
        for name in self._rig.arena.written():
            self._rig.arena[name][...] = byte

    def compare(self, situation: str, values: Values, exact: bool = False) -> None:
        """Raises a Rejection unless the output is the product of these values, and all else is untouched."""
        self._rig.arena.check()
        with np.errstate(invalid="ignore"):
            expected, bound = self._rig.reference(values)
            found = self._precision.unpack(self._output())
            right = np.where(np.isnan(expected), np.isnan(found), abs(found - expected) <= (0 if exact else bound))
        if not right.all():
            first = int(right.argmin())
            raise Rejection(
                f"a wrong result {situation}: {np.count_nonzero(~right)} of {len(right)} elements are wrong. The "
                f"first, at {self._rig.position(first)}, is {found[first]:.9g} in place of {expected[first]:.9g}"
            )

    def _output(self) -> np.ndarray:
        return to_host(self._rig.arena[OUTPUT]).view(self._precision.storage)

    def _nudged(self, stored: np.ndarray) -> np.ndarray:
        """A copy in which one element is far from what it was."""
        exact = self._precision.unpack(stored).copy()
        place = self._random.integers(len(exact))
        exact[place] = 64 + 2 * abs(exact[place])
        return self._precision.pack(exact)

    def _seed(self) -> int:
        return int(self._random.integers(2**62))
