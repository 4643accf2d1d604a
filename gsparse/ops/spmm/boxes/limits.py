"""Refuses a plan whose vacant seats or padding outgrow a kernel's counters or the memory, before they are laid out."""

import os
from types import ModuleType

import numpy as np

from gsparse.core.errors import PlanError

SEAT_BYTES, SLOT_BYTES = 48, 32  # the encoder holds at least so many for each at once
SURE_TO_FIT = 2**30


def check_counts(threads: int, pieces: int = 0) -> None:
    if threads >= 2**32 or pieces >= 2**31:
        raise PlanError("the plan needs more than 2^32 threads or 2^31 partial sums for this matrix")


def check_seats(seats: int, xp: ModuleType) -> None:
    _check_memory(seats * SEAT_BYTES, f"it launches threads for {seats:,} boxes, vacant ones included", xp)


def check_slots(slots: int, bundle: int, xp: ModuleType) -> None:
    _check_memory(slots * (SLOT_BYTES + 4 * bundle), f"it stores {slots * bundle:,} values, padding included", xp)


def _check_memory(needed: int, cause: str, xp: ModuleType) -> None:
    if needed > SURE_TO_FIT and needed > (memory := _memory_of(xp)):
        raise PlanError(
            f"the plan is too large for this matrix: {cause}, "
            f"and encoding that takes over {needed / 1e9:,.0f} GB of memory, of {memory / 1e9:,.0f} GB in all"
        )


def _memory_of(xp: ModuleType) -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if xp is np else xp.cuda.runtime.memGetInfo()[1]
