"""Arrays of 32-bit numbers, stored as a formula and a table of its residuals. compact_array.cuh evaluates them."""

from typing import Any, NamedTuple

import numpy as np

from gsparse.core.launch import Field, Struct
from gsparse.core.xp import Array, namespace, to_host

BREAKPOINTS = 3
LONGEST_PERIOD = 1024
SCANNED_AT_ONCE = 2**20
ONE = 2**32  # Slopes have 32 bits after the point, and values wrap round here.


class Formula(NamedTuple):
    """value(i) = base + floor(slope i) + a change of slope from each breakpoint on + table[i mod period]."""

    base: int = 0
    slope: int = 0
    breakpoints: tuple[tuple[int, int], ...] = ()
    period: int = 0  # It is 0 if the table does not repeat.
    width: int = 0  # The bytes of each item of the table, or 0 without a table.

    def values(self, count: int, table: Array) -> Array:
        """Return the first `count` values. `table` holds bytes from the table's start on."""
        i = namespace(table).arange(count)
        values = self.base + _line(self.slope, i) + sum(change * (i - at) * (i > at) for at, change in self.breakpoints)
        if self.width:
            values += table.view(f"u{self.width}")[i % self.period if self.period else i]
        return values % ONE

    def struct_values(self, table: int, arithmetic: bool) -> dict[str, Any]:
        """Return the value of its `struct CompactArray`, given its table's address."""
        line = {"table": table, "base": self.base % ONE, "slope": self.slope // ONE % ONE}
        if not arithmetic:
            return line
        line |= {"fraction": self.slope % ONE, "period": self.period, "reciprocal": _reciprocal(self.period)}
        return {
            "line": line | {"width": self.width},
            "breakpoints": [(at % ONE, change % ONE) for at, change in self.breakpoints],
        }


def compact_array_struct(arithmetic: bool, breakpoints: int) -> Struct:
    """Return `struct CompactArray`: a whole formula with `arithmetic`, and else only a line and a table."""
    name, table = f"CompactArray<{'BREAKPOINTS' if breakpoints else 0}>", Field("const u32*", "table")
    if not arithmetic:
        return Struct(name, table, Field("u32", "base, slope"))
    line = Struct(
        "Line",
        table,
        Field("u32", "base, slope, fraction", "the slope has 32 bits after the point"),
        Field("u32", "period, reciprocal", "both are 0 if the table does not repeat"),
        Field("u32", "width", "the bytes of each item of the table"),
    )
    return Struct(
        name,
        Field(line, "line"),
        Field(Struct("Breakpoint", Field("u32", "at, change")), "breakpoints", length=breakpoints),
    )


def fit_formula(values: Array, arithmetic: bool, breakpoints: int = 0) -> tuple[Formula, Array | None]:
    """Return a formula and its table: a line if the values lie on one, and else a plain table.

    With `arithmetic`, return the formula that leaves the smallest table.
    """
    xp, count = namespace(values), len(values)
    first, second, last = to_host(xp.concatenate([values[:1], values[:2][-1:], values[-1:]])).tolist()
    if (found := _find_breakpoints(values, breakpoints * arithmetic)) is not None:
        return Formula(first, (second - first) * ONE, found), None
    if not arithmetic:
        return Formula(width=4), values.astype(np.uint32)

    i = xp.arange(count)
    if period := _guess_period(values):
        slope = -((first - int(values[period])) * ONE // period)
        residuals = values - _line(slope, i)
        if count * period < ONE and not len(xp.flatnonzero(residuals[period:] - residuals[:-period])):
            return _with_residuals(Formula(slope=slope, period=period), residuals[:period])
    slope = (last - first) * ONE // (count - 1)
    options = _with_residuals(Formula(), values), _with_residuals(Formula(slope=slope), values - _line(slope, i))
    return min(options, key=lambda option: option[0].width)


def _find_breakpoints(values: Array, limit: int) -> tuple[tuple[int, int], ...] | None:
    """Return where the slope changes and by how much, or None if it changes more than `limit` times."""
    found: list[tuple[int, int]] = []
    for start in range(0, len(values) - 2, SCANNED_AT_ONCE):
        some = values[start : start + SCANNED_AT_ONCE + 2]
        steps = some[1:] - some[:-1]
        changes = steps[1:] - steps[:-1]
        bends = namespace(values).flatnonzero(changes)  # CuPy takes seconds to compile `count_nonzero` or `all`.
        if len(found) + len(bends) > limit:
            return None
        if len(bends):
            found += zip((bends + (start + 1)).tolist(), changes[bends].tolist(), strict=True)
    return tuple(found)


def _line(slope: int, i: Array) -> Array:
    return slope // ONE * i + (slope % ONE * i >> 32)


def _reciprocal(period: int) -> int:
    """Return the number whose product with i, over 2^32, is i // period, as long as i period < 2^32."""
    return -(-ONE // period) if period else 0


def _guess_period(values: Array) -> int:
    """Guess after how many steps the first differences repeat, or return 0. The caller checks the guess."""
    head = np.diff(to_host(values[: 2 * LONGEST_PERIOD + 1])).astype(np.int64).tobytes()
    again = head.find(head[: len(head) // 16 * 8], 16)
    return again // 8 if again > 0 and again % 8 == 0 else 0


def _with_residuals(formula: Formula, residuals: Array) -> tuple[Formula, Array | None]:
    """Store the residuals in the narrowest type that holds their range."""
    least = int(residuals.min())
    spread = int(residuals.max()) - least
    width = next((width for width in (0, 1, 2) if spread < 256**width), 4)
    return formula._replace(base=least, width=width), (residuals - least).astype(f"u{width}") if width else None
