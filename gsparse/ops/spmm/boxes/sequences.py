"""An array of 32-bit numbers as a formula, with a table for what that leaves. line.cuh and formula.cuh evaluate it."""

import struct
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, namespace, to_host

KINKS = 3
LONGEST_PERIOD = 1024
SCANNED_AT_ONCE = 2**20
ONE = 2**32  # slopes have 32 bits after the point, and values wrap round here


class Formula(NamedTuple):
    """value(i) = base + floor(slope i) + a change of slope from each kink on + table[i mod period]"""

    base: int = 0
    slope: int = 0
    kinks: tuple[tuple[int, int], ...] = ()
    period: int = 0  # none
    width: int = 0  # the bytes of the table's items; none without a table

    def values(self, count: int, table: Array) -> Array:
        """The first `count` of them. `table` is bytes from the table's start on."""
        i = namespace(table).arange(count)
        values = self.base + _line(self.slope, i) + sum(turn * (i - at) * (i > at) for at, turn in self.kinks)
        if self.width:
            values += table.view(f"u{self.width}")[i % self.period if self.period else i]
        return values % ONE

    def packed(self, table: int, models: bool, kinks: int = 0) -> bytes:
        """`struct Sequence`, given its table's address."""
        plain = struct.pack("Q2I", table, self.base % ONE, self.slope // ONE % ONE)
        if not models:
            return plain
        turns = [number % ONE for kink in (*self.kinks, *[(0, 0)] * kinks)[:kinks] for number in kink]
        fields = self.slope % ONE, self.period, _reciprocal(self.period), self.width
        return plain + struct.pack(f"{4 + 2 * kinks}I", *fields, *turns)


def fitted(values: Array, models: bool, kinks: int = 0) -> tuple[Formula, Array | None]:
    """A line if the values lie on one, or else a table. With `models`, the formula that leaves the smallest table."""
    xp, count = namespace(values), len(values)
    first, second, last = to_host(xp.concatenate([values[:1], values[:2][-1:], values[-1:]])).tolist()
    if (found := _kinks(values, kinks * models)) is not None:
        return Formula(first, (second - first) * ONE, found), None
    if not models:
        return Formula(width=4), values.astype(np.uint32)

    i = xp.arange(count)
    if period := _period(values):
        slope = -((first - int(values[period])) * ONE // period)
        rest = values - _line(slope, i)
        if count * period < ONE and not len(xp.flatnonzero(rest[period:] - rest[:-period])):
            return _narrowed(Formula(slope=slope, period=period), rest[:period])
    slope = (last - first) * ONE // (count - 1)
    options = _narrowed(Formula(), values), _narrowed(Formula(slope=slope), values - _line(slope, i))
    return min(options, key=lambda option: option[0].width)


def _kinks(values: Array, most: int) -> tuple[tuple[int, int], ...] | None:
    """Where the slope changes and by how much, unless that happens more than `most` times."""
    found: list[tuple[int, int]] = []
    for start in range(0, len(values) - 2, SCANNED_AT_ONCE):
        some = values[start : start + SCANNED_AT_ONCE + 2]
        steps = some[1:] - some[:-1]
        turns = steps[1:] - steps[:-1]
        bends = namespace(values).flatnonzero(turns)  # CuPy takes seconds to compile `count_nonzero` or `all`
        if len(found) + len(bends) > most:
            return None
        if len(bends):
            found += zip((bends + (start + 1)).tolist(), turns[bends].tolist(), strict=True)
    return tuple(found)


def _line(slope: int, i: Array) -> Array:
    return slope // ONE * i + (slope % ONE * i >> 32)


def _reciprocal(period: int) -> int:
    """Its product with i, over 2^32, is i // period while i period < 2^32."""
    return -(-ONE // period) if period else 0


def _period(values: Array) -> int:
    """After how many steps the first ones come again, or 0. It is a guess, which the caller checks."""
    head = np.diff(to_host(values[: 2 * LONGEST_PERIOD + 1])).astype(np.int64).tobytes()
    again = head.find(head[: len(head) // 16 * 8], 16)
    return again // 8 if again > 0 and again % 8 == 0 else 0


def _narrowed(formula: Formula, rest: Array) -> tuple[Formula, Array | None]:
    least = int(rest.min())
    spread = int(rest.max()) - least
    width = next((width for width in (0, 1, 2) if spread < 256**width), 4)
    return formula._replace(base=least, width=width), (rest - least).astype(f"u{width}") if width else None
