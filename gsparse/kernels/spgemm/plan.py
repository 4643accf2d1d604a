"""Which accumulator serves which rows of C."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from gsparse.precision import Precision
from gsparse.runtime.device import Hardware

ANY = 2**31 - 1  # a limit that every row meets
SMALLEST_BLOCK = 128
MOST_BINS = 16  # in one phase


@dataclass(frozen=True)
class Bin:
    """An accumulator, and the limits of the rows that it takes."""

    accumulator: Literal["merge", "hash", "bitmap"]
    team: int  # the threads that share a row: 1 for a merge, else a power of two from 32 to 1,024
    ways: int = ANY  # entries in the row of A
    products: int = ANY
    entries: int = ANY  # in the row of C; while those are being counted, the most that there could be
    span: int = ANY  # columns from the row's first entry to its last
    spread: int = ANY  # span for each entry

    def __str__(self) -> str:
        names = ("ways", "products", "entries", "span", "spread")
        limits = [f"{name} <= {getattr(self, name)}" for name in names if getattr(self, name) != ANY]
        return f"{self.accumulator} by {self.team} thread(s) a row" + (f" ({', '.join(limits)})" if limits else "")

    @property
    def threads(self) -> int:
        return max(self.team, SMALLEST_BLOCK)

    def shared_bytes(self, value_bytes: int) -> int:
        """Of a block that adds up values of this size, or that only counts if it is 0. Each kernel asserts it."""
        if self.accumulator == "merge":
            return self.threads * (self.entries + 1) * (4 + value_bytes) if value_bytes else 0
        segments = self.team * (8 + value_bytes) + 8 * 32 + 32
        if self.accumulator == "hash":
            table = self.entries * (12 + 2 * value_bytes if value_bytes else 8)
        else:
            table = self.span // 4 + self.entries * value_bytes if value_bytes else self.span // 8
        return self.threads // self.team * (segments + table)


@dataclass(frozen=True)
class SpgemmPlan:
    """A row goes to the first bin whose limits it meets, or else to the last.

    That one is a bitmap, which alone can serve rows past its limits.
    """

    counting: tuple[Bin, ...]
    filling: tuple[Bin, ...]
    depth: int = 2  # the products that a thread has in flight
    overlap: bool = True  # the bins of a phase run side by side, on GPUs with dependent launch


@cache
def candidates(hardware: Hardware, precision: Precision, few_rows: bool) -> tuple[SpgemmPlan, ...]:
    """The plans worth timing, the likeliest winner first. Their numbers are reasoned, not yet measured."""
    # Few rows fill a GPU only if their teams are large.
    patience, other_patience = (32, 256) if few_rows else (256, 32)
    first = _plan(patience, spread=128)
    plans = (
        first,
        _plan(other_patience, spread=128),
        _plan(patience, spread=32),
        _plan(patience, spread=1024),
        replace(first, depth=4),
        replace(first, overlap=False),
    )
    return tuple(
        replace(
            plan,
            counting=_fitted(plan.counting, 0, hardware.shared_bytes),
            filling=_fitted(plan.filling, precision.itemsize, hardware.shared_bytes),
        )
        for plan in plans
    )


def likeliest(hardware: Hardware, precision: Precision, rows: int) -> SpgemmPlan:
    return candidates(hardware, precision, rows < 32 * hardware.multiprocessors)[0]


def _plan(patience: int, spread: int) -> SpgemmPlan:
    """`patience` is the most products for one thread of a team, and `spread` the most bits for an entry of a bitmap."""

    def hashed(team: int, entries: int) -> Bin:
        return Bin("hash", team, products=team * patience, entries=entries)

    def bitmap(team: int, span: int, entries: int = ANY) -> Bin:
        return Bin("bitmap", team, products=team * patience, entries=entries, span=span, spread=spread)

    counting = (
        Bin("merge", 1, ways=4, products=32),
        Bin("merge", 1, ways=8, products=64),
        bitmap(32, 2**15),
        hashed(32, 512),
        bitmap(256, 2**18),
        hashed(128, 2048),
        hashed(512, 8192),
        Bin("bitmap", 1024, span=2**20),
    )
    filling = (
        Bin("merge", 1, ways=4, products=32, entries=16),
        Bin("merge", 1, ways=8, products=64, entries=32),
        hashed(32, 64),
        bitmap(32, 2**13, entries=1024),
        hashed(32, 256),
        bitmap(256, 2**16, entries=4096),
        hashed(128, 1024),
        hashed(512, 4096),
        Bin("bitmap", 1024, entries=2**14, span=2**19),
    )
    return SpgemmPlan(counting, filling)


def _fitted(bins: tuple[Bin, ...], value_bytes: int, shared_bytes: int) -> tuple[Bin, ...]:
    """Drops the bins that are too large for a GPU, and shrinks the last."""
    room = shared_bytes - 1024  # the alignment of shared memory can cost that much
    last = bins[-1]
    while last.shared_bytes(value_bytes) > room:
        if value_bytes and last.entries * value_bytes > last.span // 4:
            last = replace(last, entries=last.entries // 2)
        else:
            last = replace(last, span=last.span // 2)
    return (*(each for each in bins[:-1] if each.shared_bytes(value_bytes) <= room), last)
