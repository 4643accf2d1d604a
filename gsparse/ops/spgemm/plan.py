"""Which accumulator serves which rows of C."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gsparse.core.precision import Precision
from gsparse.runtime.device import Hardware

ANY = 2**31 - 1  # a limit that every row meets
SMALLEST_BLOCK = 128
MOST_BINS = 12  # in one phase
MOST_PANEL_BYTES = 2**30
LANES = (8, 32)  # that may walk one row of B
LIMITS = ("ways", "products", "entries", "span", "spread")


class Sizes(NamedTuple):
    """All that is known of a product before any kernel has run."""

    rows: int
    inner: int
    width: int
    a_entries: int
    b_entries: int


class Bin(NamedTuple):
    """An accumulator, and the limits of the rows that it takes."""

    accumulator: Literal["merge", "hash", "bitmap", "dense", "panel"]
    team: int  # the threads that share a row: 1 for a merge, else a power of two from 32 to 1,024
    ways: int = ANY  # entries in the row of A
    products: int = ANY
    entries: int = ANY  # in the row of C; while those are being counted, the most that there could be
    span: int = ANY  # columns from the row's first entry to its last; a multiple of 1,024 for a bitmap
    spread: int = ANY  # span for each entry
    lanes: int = 0  # that walk one row of B, or 0 if the products are dealt out evenly
    is_last: bool = False  # a bitmap that also serves rows past its limits

    def __str__(self) -> str:
        words = [f"{self.accumulator} by {self.team}"]
        if self.accumulator != "merge":
            words.append(f"{self.lanes} lanes a way" if self.lanes else "dealt evenly")
        return ", ".join(words + [f"{name} <= {getattr(self, name)}" for name in LIMITS if getattr(self, name) != ANY])

    @property
    def threads(self) -> int:
        return SMALLEST_BLOCK if self.team <= 32 else self.team

    @property
    def depth(self) -> int:
        """The products that a thread has in flight. Hash tables mostly serve rows that have few."""
        return 2 if self.accumulator == "hash" and self.lanes < 16 else 4

    @property
    def copies(self) -> int:
        """Of a team's dense sums."""
        return self.team // self.lanes if self.lanes else 1

    def stage_bytes(self, value_bytes: int) -> int:
        """The part of a team's shared memory that its walk takes. Each kernel asserts it."""
        partials = max(self.team // 4, 16)
        return partials if self.lanes else partials + (self.team + 4) * max(2 * value_bytes, 4) + 4 * (self.team + 32)

    def team_bytes(self, value_bytes: int, fills: bool) -> int:
        match self.accumulator, fills:
            case "merge", _:
                return (self.entries | 1) * 2 * value_bytes if fills else 0
            case "hash", _:
                own = self.entries * (12 + 2 * value_bytes if fills else 8)
            case "bitmap", True:
                own = self.span // 4 + self.entries * (4 + value_bytes)
            case "bitmap", False:
                own = self.span // 8
            case "dense", False:
                own = -(-self.span // 16) * 16
            case "panel", True:
                own = 0
            case _:
                own = self.copies * (-(-self.span // 32) * 32 + self.lanes % 32) * value_bytes
        return self.stage_bytes(value_bytes if self.has_values(fills) else 0) + own

    def shared_bytes(self, value_bytes: int, fills: bool) -> int:
        return self.threads // self.team * self.team_bytes(value_bytes, fills)

    def fits(self, fills: bool, precision: Precision, hardware: Hardware) -> bool:
        return self.shared_bytes(precision.itemsize, fills) <= hardware.shared_bytes - 1024  # alignment can cost that

    def has_values(self, fills: bool) -> bool:
        return fills or self.accumulator == "panel"


@dataclass(frozen=True)
class SpgemmPlan:
    """A row goes to the first bin whose limits it meets, or else to the last.

    That one is marked as such; or it is a panel, and the only bin.
    """

    counting: tuple[Bin, ...]
    filling: tuple[Bin, ...]
    blind: bool = False  # counting starts without a wait for the survey, in the hope that the last bin is not needed
    parts: int = 1  # the teams that share a row of a panel

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        counting, filling = ("; ".join(map(str, bins)) for bins in (self.counting, self.filling))
        manner = (" blindly" if self.blind else "") + (f" in {self.parts} parts" if self.parts > 1 else "")
        return f"count{manner} [{counting}] fill [{filling}]"

    @cached_property
    def _hash(self) -> int:
        """Kept, since each call looks its kernels up by plan."""
        return hash((self.counting, self.filling, self.blind, self.parts))

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(each.accumulator for each in self.filling))

    @cached_property
    def panel(self) -> Bin | None:
        return self.counting[0] if self.counting[0].accumulator == "panel" else None

    def fits(self, precision: Precision, hardware: Hardware) -> bool:
        phases = (self.counting, False), (self.filling, True)
        return all(
            len(bins) <= MOST_BINS and all(each.fits(fills, precision, hardware) for each in bins)
            for bins, fills in phases
        )

    def unsupported(self, sizes: Sizes, precision: Precision) -> str | None:
        """Why it cannot serve operands of these sizes, if it cannot. Only its speed depends on their patterns."""
        if not self.panel and not (self.counting[-1].is_last and self.filling[-1].is_last):
            return "its last bins do not serve all rows"
        if self.panel:
            if sizes.width > self.panel.span or 0 in sizes:
                return f"its panel takes 1 to {self.panel.span} columns, of operands that have entries"
            if sizes.rows * self.parts * sizes.width * precision.itemsize > MOST_PANEL_BYTES:
                return f"its panel would take more than {MOST_PANEL_BYTES:,} bytes"
        return None
