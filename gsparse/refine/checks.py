"""The calls that a kernel must get right, and the guarded memory in which they run.

Each call is there for one way of seeming right without being so.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gsparse.core.precision import FP16, Precision
from gsparse.core.protocol import Call
from gsparse.core.refinement import JUDGED_ALIGNMENT, OUTPUT, Harness, Rejection, Values
from gsparse.core.xp import Array, to_host
from gsparse.runtime.checks import random_array
from gsparse.runtime.device import Device, address_of

BAND = 2**18  # So many bytes guard each side of a buffer.
POISON = 0xFF  # Such bytes are NaN in every precision.


class _Buffer(NamedTuple):
    whole: Array  # It lies on the device, and includes the bands.
    image: np.ndarray  # This is the host's copy of what was last put there.
    writable: bool


class GuardedArena:
    """An `Arena`: device memory between guard bands. The host knows what must still be there after a call."""

    def __init__(self, device: Device) -> None:
        self._xp = device.xp
        self._buffers: dict[str, _Buffer] = {}

    def __getitem__(self, name: str) -> Array:
        return self._buffers[name].whole[BAND:-BAND]

    def address(self, name: str) -> int:
        return address_of(self._buffers[name].whole) + BAND

    def put(self, name: str, content: np.ndarray, writable: bool = False) -> Array:
        band = np.full(BAND, POISON, np.uint8)
        image = np.concatenate([band, np.ascontiguousarray(content).ravel().view(np.uint8), band])
        old = self._buffers.get(name)
        whole = old.whole if old and len(old.whole) == len(image) else self._allocate_aligned(len(image))
        self._buffers[name] = _Buffer(whole, image, writable)
        whole[...] = self._xp.asarray(image)
        return self[name]

    def allocate(self, name: str, nbytes: int) -> Array:
        if name in self._buffers and len(self[name]) == nbytes:
            return self[name]
        return self.put(name, np.full(nbytes, POISON, np.uint8), writable=True)

    def writable(self) -> list[str]:
        """Return the names of the buffers that a call may write."""
        return [name for name, buffer in self._buffers.items() if buffer.writable]

    def fill_bands(self, byte: int) -> None:
        """Fill the bands with a byte. It varies between calls, since no one byte can show every stray write."""
        for buffer in self._buffers.values():
            for array in (buffer.whole, buffer.image):
                array[:BAND] = array[-BAND:] = byte

    def check(self) -> None:
        """Raise a Rejection if a band has changed, or a buffer that is not writable."""
        for name, buffer in self._buffers.items():
            changed = to_host(buffer.whole) != buffer.image
            before, inside, after = changed[:BAND], changed[BAND:-BAND], changed[-BAND:]
            if before.any():
                raise Rejection(f"a write out of bounds, {BAND - before.argmax()} bytes before the start of {name}")
            if after.any():
                raise Rejection(f"a write out of bounds, {after.argmax()} bytes past the end of {name}")
            if not buffer.writable and inside.any():
                raise Rejection(f"byte {inside.argmax()} of {name} has changed, but a call must leave it as it was")

    def describe_address(self, pointer: int) -> str:
        """Return the buffer that a pointer points into, and its offset there."""
        for name in self._buffers:
            if 0 <= (offset := pointer - self.address(name)) <= len(self[name]):
                return f"{name} + {offset}"
        return "elsewhere"

    def _allocate_aligned(self, nbytes: int) -> Array:
        room = self._xp.empty(nbytes + JUDGED_ALIGNMENT, np.uint8)
        return room[-address_of(room) % JUDGED_ALIGNMENT :][:nbytes]


class Checks:
    """Verifies one candidate. `bind` writes the operands and returns its call, and `run` makes a call and waits."""

    def __init__(
        self,
        harness: Harness,
        arena: GuardedArena,
        precision: Precision,
        bind: Callable[[Values], Call],
        run: Callable[[Call], None],
    ) -> None:
        self._harness, self._arena, self._precision, self._bind, self._run = harness, arena, precision, bind, run
        self._random = np.random.default_rng()  # The system seeds it, so that no answer can know the values.

    def verify(self, confines_nan: bool) -> None:
        """Raise a Rejection unless the candidate gets every call right."""
        check, precision = self.check, self._precision
        self.poison()
        check("with random values, and C full of NaN", self.draw_values())
        self.poison(0)
        check("with C already filled with zeros, as is scratch memory", self.draw_values())
        self.poison()
        check("with small integers, whose sums are exact", self._harness.integers(self._draw_seed()), exact=True)

        values = self.draw_values()
        check("with new values, and C already filled by the call before", values, band=0)
        # A kernel could sample its inputs, and skip a call that looks like the last.
        for name in ("a", "b"):
            values = values._replace(**{name: self._perturb(getattr(values, name))})
            check(f"after one value of {name.upper()} changed, with C already filled by the call before", values)
        self._arena.put(OUTPUT, self._perturb(self._read_output()), writable=True)
        check("with C already filled, and right but for one element", values)

        for exponent in (2, -4) if precision == FP16 else (30, -30):
            a, b = (precision.pack(precision.unpack(each) * 2.0**exponent) for each in self.draw_values())
            a[self._random.integers(len(a), size=len(a) // 1000 + 1)] = 0  # Some formats store no zeros.
            self.poison()
            check(f"with values near 2^{exponent}, and a few zeros in A", Values(a, b))
        if confines_nan:
            values = self.draw_values()
            values.b[[0, -1, self._draw_seed() % len(values.b)]] = precision.pack(np.array([np.nan]))[0]
            check("with NaN in B, which must reach just the sums that use it", values)

    def check(self, situation: str, values: Values, exact: bool = False, band: int = POISON) -> None:
        """Verify one call, which finds the output and scratch memory as they are now."""
        call = self._bind(values)
        self._arena.fill_bands(band)
        self._run(call)
        self.compare(situation, values, exact)

    def draw_values(self) -> Values:
        return Values(*(random_array((size,), self._precision, np, self._draw_seed()) for size in self._harness.sizes))

    def poison(self, byte: int = POISON) -> None:
        """Fill the output and scratch memory."""
        for name in self._arena.writable():
            self._arena[name][...] = byte

    def compare(self, situation: str, values: Values, exact: bool = False) -> None:
        """Raise a Rejection unless the output is the product of these values, and all else is untouched."""
        self._arena.check()
        with np.errstate(invalid="ignore"):
            expected, bound = self._harness.reference(values)
            found = self._precision.unpack(self._read_output())
            right = np.where(np.isnan(expected), np.isnan(found), abs(found - expected) <= (0 if exact else bound))
        if not right.all():
            first = int(right.argmin())
            position = self._harness.describe_position(first)
            raise Rejection(
                f"a wrong result {situation}: {np.count_nonzero(~right)} of {len(right)} elements are wrong. The "
                f"first, at {position}, is {found[first]:.9g} in place of {expected[first]:.9g}"
            )

    def _read_output(self) -> np.ndarray:
        return to_host(self._arena[OUTPUT]).view(self._precision.storage)

    def _perturb(self, stored: np.ndarray) -> np.ndarray:
        """Return a copy in which one element is far from what it was."""
        exact = self._precision.unpack(stored).copy()
        place = self._random.integers(len(exact))
        exact[place] = 64 + 2 * abs(exact[place])
        return self._precision.pack(exact)

    def _draw_seed(self) -> int:
        return int(self._random.integers(2**62))
