"""Reads the plans that users write. The notation is public, and docs/reference/plans.md defines it."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, cast

from gsparse.core.errors import InputError, PlanError
from gsparse.core.precision import Precision
from gsparse.core.protocol import CUSTOM
from gsparse.ops.spmm.activations.plan import ActivationsPlan, checked_threshold
from gsparse.ops.spmm.base import Plan, Problem
from gsparse.ops.spmm.boxes.parts import LEVELS, PARTITIONS, WARP, Cut, Geometry, Level, Part
from gsparse.ops.spmm.boxes.plan import MAX_PARTS, BoxesPlan
from gsparse.ops.spmm.split.plan import SplitPlan, panel_for

USUAL_THRESHOLD = 4

Fields = dict[str, Any]
Reader = Callable[[Any, str], Any]  # It takes a value, and what an error message calls that value.


def plan_from(mapping: Mapping[str, Any], problem: Problem, precision: Precision) -> Plan:
    """Return the plan that a mapping spells out. Its `unsupported` says whether it suits a matrix and a GPU."""
    fields = _read_fields(mapping, _PLAN, "the plan")
    if mapping and not fields:
        sections = [key for key in mapping if key in ("activations", "tensor_cores")]
        hint = f"; for its defaults, write {sections[0]}: {{}}" if sections else ""
        raise InputError(f"the plan is empty, since a key whose value is null counts as absent{hint}")
    if "activations" in fields:
        if others := [key for key in fields if key != "activations"]:
            raise InputError(f"activations is a whole plan, so {others[0]} cannot stand beside it")
        return ActivationsPlan(**fields["activations"])
    if "tensor_cores" not in fields:
        return _make_boxes_plan(fields, problem, precision)
    given = fields.pop("tensor_cores")
    if fields and not fields.keys() & {"parts", *LEVELS}:
        raise InputError(f"beside tensor_cores, {next(iter(fields))} is for CUDA cores, which then need a partition")
    rest = _make_boxes_plan(fields, problem, precision) if fields else None
    names = {"rows": "height", "sort": "similar"}
    usual = SplitPlan(CUSTOM, threshold=USUAL_THRESHOLD if rest else 1, panel=64, rest=rest)
    usual = replace(usual, panel=panel_for(usual, problem.columns))
    plan = replace(usual, **{names.get(key, key): value for key, value in given.items()})
    _raise_if_illegal(plan.why_illegal(precision))
    return plan


def _make_boxes_plan(fields: Fields, problem: Problem, precision: Precision) -> BoxesPlan:
    sorts, streamed = fields.pop("sort", set()), fields.pop("stream", set())
    common = {"sort": "length" in sorts, "load": fields.pop("load", 4)}
    own = {key: fields.pop(key) for key in list(fields) if key in _PART}
    if own and "parts" in fields:
        raise InputError(f"the plan has parts, so {next(iter(own))} belongs in one of them")
    written = [common | part for part in fields.pop("parts", [own])]

    widest = 16 // precision.itemsize if problem.layout == "row" else 1
    vector = fields.setdefault("vector", min(widest, problem.columns & -problem.columns))
    per_lane = max(vector * fields.get("vectors", 1), 1)
    fields.setdefault("lanes", min(1 << (-(-problem.columns // per_lane) - 1).bit_length(), WARP))
    plan = BoxesPlan(
        CUSTOM,
        tuple(map(_make_part, written)),
        similar="shared columns" in sorts,
        stream_a="A" in streamed,
        stream_c="C" in streamed,
        atomic=fields.pop("atomics", False),
        **fields,
    )
    _raise_if_illegal(plan.why_illegal(precision))
    for part, words in zip(plan.parts, written, strict=True):
        for level in LEVELS:
            if reduction := words.get(level, (None, None))[1]:
                _raise_if_illegal(_why_wrong_reduction(reduction, level, part, plan.geometry))
    return plan


def _make_part(words: Fields) -> Part:
    named = [level for level in LEVELS[::-1] if level in words]
    cuts = tuple(Cut(level, *words[level][0]) for level in named if words[level][0])
    join = named[0] if cuts and named[0] != cuts[0].level else "thread"
    return Part(cuts, join, words.get("longest"), words.get("until"), words["sort"], words["load"])


def _why_wrong_reduction(reduction: str, level: Level, part: Part, geometry: Geometry) -> str | None:
    """Return why a level cannot name this reduction, or None if the kernel or the level's partition has it."""
    done, finest = part.reductions(geometry).get(level), part.cuts[-1].level
    fitting = {done} if done else set()
    if LEVELS.index(level) < LEVELS.index(finest) and not done:
        fitting.add("TOTAL")
    elif any(cut.level == level for cut in part.cuts) and (level == finest or not done):
        one_row = any(cut.one_row and LEVELS.index(cut.level) >= LEVELS.index(level) for cut in part.cuts)
        fitting.add("TOTAL" if one_row else "BITMAP")
    if reduction in fitting:
        return None
    cuts = ", ".join(f"{cut.level} {cut}" for cut in part.cuts)
    if not fitting:
        return f"{cuts} splits no row, so a {level} has nothing to add by {reduction}"
    return f"with {cuts}, a {level} reduces by {' or '.join(sorted(fitting))}, not by {reduction}: {_USES[reduction]}"


def _raise_if_illegal(reason: str | None) -> None:
    if reason:
        raise PlanError(f"the plan is illegal: {reason}")


# ---- Readers of values


def _normalise(text: str) -> str:
    """Normalise a word, so that case, spaces, underscores and hyphens do not count."""
    return re.sub(r"\s|_|(?<=[a-z])-", "", text.lower())


def _expected(where: str, expected: str, value: Any) -> InputError:
    return InputError(f"{where} must be {expected}, not {' '.join(reprlib.repr(value).split())}")


def _read_fields(mapping: Any, readers: Mapping[str, Reader], where: str) -> Fields:
    if not isinstance(mapping, Mapping):
        raise _expected(where, "a mapping", mapping)
    names, fields = {_normalise(name): name for name in readers}, {}
    for key, value in mapping.items():
        name = names.get(_normalise(key)) if isinstance(key, str) else None
        if name is None:
            raise InputError(f"{where} has the unknown key {reprlib.repr(key)}; choose from {', '.join(readers)}")
        if name in fields:
            raise InputError(f"{where} gives {name} twice")
        if value is not None:
            fields[name] = readers[name](value, f"{name} in {where}")
    return fields


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _read_int(value: Any, where: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _expected(where, "a whole number", value)
    return int(value)


def _read_float(value: Any, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _expected(where, "a number", value)
    return float(min(max(cast(float, value), -1e9), 1e9))  # An integer may be too large for a float.


def _read_bool(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise _expected(where, "true or false", value)
    return value


def _any_of(*choices: str) -> Reader:
    """Return a reader of one of these words, a list of them, or "none"."""
    known = {_normalise(choice): choice for choice in (*choices, "none")}

    def read(value: Any, where: str) -> set[str]:
        words = value if _is_list(value) else [value]
        if not all(isinstance(word, str) and _normalise(word) in known for word in words):
            raise _expected(where, f"{', '.join(choices)}{', a list of both' * (len(choices) > 1)} or none", value)
        return {known[_normalise(word)] for word in words} - {"none"}

    return read


def _whether(word: str) -> Reader:
    return lambda value, where: bool(_any_of(word)(value, where))


def _read_level(value: Any, where: str) -> tuple[tuple[str, int] | None, str | None]:
    """Read a partition with its size, and a reduction. Either may be missing."""
    text = _normalise(value) if isinstance(value, str) else ""
    match = re.fullmatch(r"(?:([a-z]+)\((-?[0-9]{1,12})\),?)?([a-z]*)", text)
    if not (text and match):
        raise _expected(where, "a partition, a reduction or both, such as 'nonzeros(32) BITMAP'", value)
    partitions = {_normalise(partition): partition for partition in PARTITIONS}
    partition, size, reduction = match.groups()
    if partition and partition not in partitions:
        raise _expected(f"the partition of {where}", "rows, runs, nonzeros, balanced or merge path", partition)
    if reduction in partitions:
        raise InputError(f"{where} needs one partition with its size in brackets, such as 'rows(1)'")
    if reduction and reduction.upper() not in _USES:
        raise _expected(f"the reduction of {where}", "TOTAL, BITMAP or SEGMENT", reduction)
    return (partitions[partition], int(size)) if partition else None, reduction.upper() or None


def _read_parts(value: Any, where: str) -> list[Fields]:
    if not _is_list(value) or not 1 <= len(value) <= MAX_PARTS:
        raise _expected(where, f"a list of 1 to {MAX_PARTS} mappings", value)
    return [_read_fields(part, _PART, f"part {number}") for number, part in enumerate(value, 1)]


_USES = {
    "TOTAL": "that is for a box within one row",
    "BITMAP": "that is for a box of several rows, with no BITMAP below it",
    "SEGMENT": "that joins the sums that BITMAP leaves open below",
}
_PART: dict[str, Reader] = {
    **dict.fromkeys(LEVELS[::-1], _read_level),
    **dict.fromkeys(("longest", "until", "load"), _read_int),
    "sort": _whether("length"),
}
_TENSOR_CORES: dict[str, Reader] = {
    **dict.fromkeys(("rows", "threshold", "panel", "depth", "warps", "stages"), _read_int),
    "sort": _whether("shared columns"),
}
_ACTIVATIONS: dict[str, Reader] = {"threshold": checked_threshold}
_PLAN: dict[str, Reader] = {
    "parts": _read_parts,
    **_PART,
    "sort": _any_of("length", "shared columns"),
    **dict.fromkeys(("lanes", "vector", "vectors", "block_size", "bundle"), _read_int),
    "growth": _read_float,
    **dict.fromkeys(("interleave", "narrow", "relative", "arithmetic", "atomics"), _read_bool),
    "stream": _any_of("A", "C"),
    "tensor_cores": lambda value, where: _read_fields(value, _TENSOR_CORES, "tensor_cores"),
    "activations": lambda value, where: _read_fields(value, _ACTIVATIONS, "activations"),
}
