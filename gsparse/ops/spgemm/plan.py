"""A SpGEMM plan, which says which accumulator serves which rows of C."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gsparse.core.precision import Precision
from gsparse.runtime.device import Hardware

ANY = 2**31 - 1  # Every row meets this limit.
SMALLEST_BLOCK = 128
MOST_BINS = 12  # One phase has at most so many bins.
MOST_PANEL_BYTES = 2**30
LANES = (8, 32)  # So many lanes may walk one row of B.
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
    team: int  # So many threads share a row: 1 for a merge, and else a power of two from 32 to 1,024.
    ways: int = ANY  # This limits the entries in the row of A.
    products: int = ANY
    entries: int = ANY  # This limits the entries in the row of C, or their upper bound while they are counted.
    span: int = ANY  # This limits the columns from a row's first entry to its last. A bitmap's is a multiple of 1,024.
    spread: int = ANY  # This limits the span for each entry.
    lanes: int = 0  # So many lanes walk one row of B. With 0, the products are dealt out evenly.
    is_last: bool = False  # The bin is a bitmap that also serves rows past its limits.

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
        """Return how many products a thread has in flight. Hash tables mostly serve rows that have few."""
        return 2 if self.accumulator == "hash" and self.lanes < 16 else 4

    @property
    def copies(self) -> int:
        """Return how many copies of its dense sums a team keeps."""
        return self.team // self.lanes if self.lanes else 1

    def stage_bytes(self, value_bytes: int) -> int:
        """Return the bytes of a team's shared memory that its walk takes. Each kernel asserts it."""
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
        return self.shared_bytes(precision.itemsize, fills) <= hardware.shared_bytes - 1024  # Alignment needs room.

    def has_values(self, fills: bool) -> bool:
        return fills or self.accumulator == "panel"


@dataclass(frozen=True)
class SpgemmPlan:
    """A row goes to the first bin whose limits it meets, or else to the last.

    The last bin is marked `is_last`, unless it is a panel, which is the only bin of its phase.
    """

    counting: tuple[Bin, ...]
    filling: tuple[Bin, ...]
    blind: bool = False  # Counting does not wait for the survey, in the hope that the last bin is not needed.
    parts: int = 1  # So many teams share a row of a panel.

    deterministic = False  # Many rows are added up with atomics, whose order varies.

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        counting, filling = ("; ".join(map(str, bins)) for bins in (self.counting, self.filling))
        manner = (" blindly" if self.blind else "") + (f" in {self.parts} parts" if self.parts > 1 else "")
        return f"count{manner} [{counting}] fill [{filling}]"

    @cached_property
    def _hash(self) -> int:
        """Compute the hash once, since each call looks its kernels up by plan."""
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
        """Return why the plan cannot serve operands of these sizes, or None. Their patterns affect only its speed."""
        if not self.panel and not (self.counting[-1].is_last and self.filling[-1].is_last):
            return "its last bins do not serve all rows"
        if self.panel:
            if sizes.width > self.panel.span or 0 in sizes:
                return f"its panel takes 1 to {self.panel.span} columns, of operands that have entries"
            if sizes.rows * self.parts * sizes.width * precision.itemsize > MOST_PANEL_BYTES:
                return f"its panel would take more than {MOST_PANEL_BYTES:,} bytes"
        return None
