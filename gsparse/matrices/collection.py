"""The SuiteSparse collection's index, and filters on it."""

import csv
import difflib
import hashlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gsparse.core.errors import InputError
from gsparse.matrices.bounds import SEEDS, Between
from gsparse.matrices.limits import MAX_DECLARED_SIDE, MAX_SIZE

FULL_NAME = re.compile(r"[\w-]+/[\w-]+", re.ASCII)  # Group/Name, which is also a safe relative path
_RANGE_KEYS = ("rows", "cols", "nnz")
_FILTER_KEYS = (*_RANGE_KEYS, "groups", "kinds", "sample", "seed")


@dataclass(frozen=True)
class Member:
    group: str
    name: str
    rows: int
    cols: int
    nnz: int  # without explicit zeros
    entries: int  # with them
    is_real: bool
    kind: str

    @property
    def full_name(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def refusal(self) -> str | None:
        """Why gsparse cannot read this matrix, if it cannot."""
        if not self.is_real:
            return "complex matrices are not supported"
        if max(self.rows, self.cols) > MAX_DECLARED_SIDE or self.entries > MAX_SIZE:
            return f"{self.rows} x {self.cols} with {self.entries} entries is past the size limit"
        return None


def parse_index(text: str) -> list[Member]:
    """The members in `ssstats.csv`: a count, a date, then 13 fields for each."""
    try:
        (count,), _date, *records = filter(None, csv.reader(text.splitlines()))
        members = [
            Member(group, name, int(rows), int(cols), int(nnz), int(entries), is_real == "1", kind)
            for group, name, rows, cols, nnz, is_real, _, _, _, _, _, kind, entries in records
        ]
        declared = int(count)
    except (ValueError, csv.Error) as error:
        raise InputError("this is not the collection's index, or it is cut off") from error
    if declared != len(members):
        raise InputError(f"the index declares {declared} matrices but lists {len(members)}")
    return members


def member_named(members: Sequence[Member], full_name: str) -> Member:
    for member in members:
        if member.full_name == full_name:
            return member
    hint = _suggestion(full_name, (member.full_name for member in members))
    raise InputError(f"the SuiteSparse collection has no matrix {full_name!r}{hint}")


def select(members: Sequence[Member], criteria: Mapping[str, Any]) -> list[Member]:
    """The readable members that meet all `criteria`, in the index's order. A criterion of None is ignored."""
    if unknown := [key for key in criteria if key not in _FILTER_KEYS]:
        raise InputError(f"a filter has no key {unknown[0]!r}; choose from {', '.join(_FILTER_KEYS)}")
    chosen = [member for member in members if not member.refusal]
    for key in _RANGE_KEYS:
        if criteria.get(key) is not None:
            low, high = _range(key, criteria[key])
            chosen = [member for member in chosen if low <= getattr(member, key) <= high]
    for key, attribute in (("groups", "group"), ("kinds", "kind")):
        if criteria.get(key):
            wanted = _labels(attribute, criteria[key], {getattr(member, attribute) for member in members})
            chosen = [member for member in chosen if getattr(member, attribute).lower() in wanted]
    if criteria.get("sample") is not None:
        size = Between(1, MAX_SIZE).checked("filter: sample", criteria["sample"])
        chosen = _sample(chosen, size, SEEDS.checked("filter: seed", criteria.get("seed") or 0))
    if not chosen:
        raise InputError(f"no matrix of the collection passes the filter {dict(criteria)}")
    return chosen


def _range(key: str, bounds: Any) -> tuple[float, float]:
    if isinstance(bounds, str) or not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise InputError(f"filter: {key} must be [least, most], with null for no bound, not {bounds!r}")
    low, high = (
        default if bound is None else Between(0.0, math.inf).checked(f"filter: a bound on {key}", bound)
        for bound, default in zip(bounds, (0, math.inf), strict=True)
    )
    return low, high


def _labels(what: str, given: Any, known: set[str]) -> set[str]:
    labels = [
        str(label) for label in (given if isinstance(given, Sequence) and not isinstance(given, str) else [given])
    ]
    for label in labels:
        if label.lower() not in map(str.lower, known):
            raise InputError(f"filter: the collection has no {what} {label!r}{_suggestion(label, known)}")
    return set(map(str.lower, labels))


def _sample(members: list[Member], size: int, seed: int) -> list[Member]:
    """Ranks by a hash of the name, so that a larger sample or a newer index keeps most of the choice."""
    ranked = sorted(members, key=lambda member: hashlib.sha256(f"{seed} {member.full_name}".encode()).digest())
    drawn = set(ranked[:size])
    return [member for member in members if member in drawn]


def _suggestion(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in sorted(known)}
    nearest = difflib.get_close_matches(word.lower(), spellings, 1)
    return f"; did you mean {spellings[nearest[0]]!r}?" if nearest else ""
