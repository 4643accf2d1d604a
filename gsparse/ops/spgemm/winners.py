"""Remembers which plan won for operands of some sizes.

A digest of the patterns would cost more than a small product. The sizes do as well, since a plan that is legal for them
is right for any patterns.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from gsparse.core.cache import cache_folder
from gsparse.core.files import atomic_path
from gsparse.core.precision import Precision
from gsparse.ops.spgemm.plan import Sizes, SpgemmPlan
from gsparse.runtime.device import Hardware
from gsparse.tuning.planner import EFFORTS
from gsparse.tuning.winners import version


class Case(NamedTuple):
    sizes: Sizes
    precision: Precision
    hardware: Hardware
    repeated: bool


_changes = 0


def changes() -> int:
    """How many winners this process has stored. What depends on them is stale once this has grown."""
    return _changes


def recall(case: Case, effort: str) -> SpgemmPlan | None:
    """The winner of the highest effort so far, if that is at least `effort`. A damaged entry names none."""
    try:
        seal, _, text = _path(case).read_bytes().partition(b"\n")
    except OSError:
        return None
    if seal != _seal(text):
        return None
    spent, fields = json.loads(text)
    return SpgemmPlan.from_fields(fields) if EFFORTS.index(spent) >= EFFORTS.index(effort) else None


def remember(case: Case, effort: str, winner: SpgemmPlan) -> None:
    global _changes
    text = json.dumps([effort, asdict(winner)]).encode()
    with suppress(OSError):  # a full cache must not lose the search
        with atomic_path(_path(case)) as draft:
            draft.write_bytes(_seal(text) + b"\n" + text)
        _changes += 1  # only now, or another thread might keep the winner's absence under the new count


def _path(case: Case) -> Path:
    return cache_folder("winners") / hashlib.sha256(repr((version(), case)).encode()).hexdigest()


def _seal(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()
