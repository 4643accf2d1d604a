"""Reads the plans that users write. The notation is public, and docs/plans.md defines it."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, cast

from gsparse.core.errors import InputError, PlanError
from gsparse.core.precision import Precision
from gsparse.ops.spmm.activations.plan import ActivationsPlan
from gsparse.ops.spmm.activations.threshold import checked_threshold
from gsparse.ops.spmm.boxes.parts import LEVELS, PARTITIONS, WARP, Cut, Geometry, Level, Part
from gsparse.ops.spmm.boxes.plan import MOST_PARTS, BoxesPlan
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.split.launch import panel_for
from gsparse.ops.spmm.split.plan import SplitPlan

CUSTOM = "custom"  # the name of every written plan
USUAL_THRESHOLD = 4

Fields = dict[str, Any]
Reader = Callable[[Any, str], Any]  # given a value, and what an error calls it


def plan_from(mapping: Mapping[str, Any], problem: Problem, precision: Precision) -> Plan:
    """The plan that a mapping spells out. Whether it suits a matrix and a GPU is for its `objection` to say."""
    fields = _fields(mapping, _PLAN, "the plan")
    if mapping and not fields:
        sections = [key for key in mapping if key in ("activations", "tensor_cores")]
        hint = f"; for its defaults, write {sections[0]}: {{}}" if sections else ""
        raise InputError(f"the plan is empty, since a key whose value is null counts as absent{hint}")
    if "activations" in fields:
        if others := [key for key in fields if key != "activations"]:
            raise InputError(f"activations is a whole plan, so {others[0]} cannot stand beside it")
        return ActivationsPlan(**fields["activations"])
    if "tensor_cores" not in fields:
        return _boxes_plan(fields, problem, precision)
    given = fields.pop("tensor_cores")
    if fields and not fields.keys() & {"parts", *LEVELS}:
        raise InputError(f"beside tensor_cores, {next(iter(fields))} is for CUDA cores, which then need a partition")
    rest = _boxes_plan(fields, problem, precision) if fields else None
    names = {"rows": "height", "sort": "similar"}
    usual = SplitPlan(CUSTOM, threshold=USUAL_THRESHOLD if rest else 1, panel=64, rest=rest)
    usual = replace(usual, panel=panel_for(usual, problem.columns))
    plan = replace(usual, **{names.get(key, key): value for key, value in given.items()})
    _refuse(plan.objection_to_itself(precision))
    return plan


def _boxes_plan(fields: Fields, problem: Problem, precision: Precision) -> BoxesPlan:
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
        tuple(map(_part, written)),
        similar="shared columns" in sorts,
        stream_a="A" in streamed,
        stream_c="C" in streamed,
        atomic=fields.pop("atomics", False),
        **fields,
    )
    _refuse(plan.objection_to_itself(precision))
    for part, words in zip(plan.parts, written, strict=True):
        for level in LEVELS:
            if reduction := words.get(level, (None, None))[1]:
                _refuse(_objection_to_reduction(reduction, level, part, plan.geometry))
    return plan


def _part(words: Fields) -> Part:
    named = [level for level in LEVELS[::-1] if level in words]
    cuts = tuple(Cut(level, *words[level][0]) for level in named if words[level][0])
    join = named[0] if cuts and named[0] != cuts[0].level else "thread"
    return Part(cuts, join, words.get("longest"), words.get("until"), words["sort"], words["load"])


def _objection_to_reduction(reduction: str, level: Level, part: Part, geometry: Geometry) -> str | None:
    """A level may name what the kernel does there, or what its own partition calls for."""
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


def _refuse(objection: str | None) -> None:
    if objection:
        raise PlanError(f"the plan is illegal: {objection}")


# ---- Readers of values


def _plain(text: str) -> str:
    """Case, spaces and what joins words do not count."""
    return re.sub(r"\s|_|(?<=[a-z])-", "", text.lower())


def _mistake(where: str, expected: str, value: Any) -> InputError:
    return InputError(f"{where} must be {expected}, not {' '.join(reprlib.repr(value).split())}")


def _fields(mapping: Any, readers: Mapping[str, Reader], where: str) -> Fields:
    if not isinstance(mapping, Mapping):
        raise _mistake(where, "a mapping", mapping)
    names, fields = {_plain(name): name for name in readers}, {}
    for key, value in mapping.items():
        name = names.get(_plain(key)) if isinstance(key, str) else None
        if name is None:
            raise InputError(f"{where} has the unknown key {reprlib.repr(key)}; choose from {', '.join(readers)}")
        if name in fields:
            raise InputError(f"{where} gives {name} twice")
        if value is not None:
            fields[name] = readers[name](value, f"{name} in {where}")
    return fields


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _whole(value: Any, where: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _mistake(where, "a whole number", value)
    return int(value)


def _factor(value: Any, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _mistake(where, "a number", value)
    return float(min(max(cast(float, value), -1e9), 1e9))  # a whole number may be too large for a float


def _switch(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise _mistake(where, "true or false", value)
    return value


def _any_of(*choices: str) -> Reader:
    """One of some words, a list of them, or "none"."""
    known = {_plain(choice): choice for choice in (*choices, "none")}

    def read(value: Any, where: str) -> set[str]:
        words = value if _is_list(value) else [value]
        if not all(isinstance(word, str) and _plain(word) in known for word in words):
            raise _mistake(where, f"{', '.join(choices)}{', a list of both' * (len(choices) > 1)} or none", value)
        return {known[_plain(word)] for word in words} - {"none"}

    return read


def _whether(word: str) -> Reader:
    return lambda value, where: bool(_any_of(word)(value, where))


def _level(value: Any, where: str) -> tuple[tuple[str, int] | None, str | None]:
    """A partition with its size, and a reduction. Either may be missing."""
    text = _plain(value) if isinstance(value, str) else ""
    match = re.fullmatch(r"(?:([a-z]+)\((-?[0-9]{1,12})\),?)?([a-z]*)", text)
    if not (text and match):
        raise _mistake(where, "a partition, a reduction or both, such as 'nonzeros(32) BITMAP'", value)
    partitions = {_plain(partition): partition for partition in PARTITIONS}
    partition, size, reduction = match.groups()
    if partition and partition not in partitions:
        raise _mistake(f"the partition of {where}", "rows, runs, nonzeros, balanced or merge path", partition)
    if reduction in partitions:
        raise InputError(f"{where} needs one partition with its size in brackets, such as 'rows(1)'")
    if reduction and reduction.upper() not in _USES:
        raise _mistake(f"the reduction of {where}", "TOTAL, BITMAP or SEGMENT", reduction)
    return (partitions[partition], int(size)) if partition else None, reduction.upper() or None


def _parts(value: Any, where: str) -> list[Fields]:
    if not _is_list(value) or not 1 <= len(value) <= MOST_PARTS:
        raise _mistake(where, f"a list of 1 to {MOST_PARTS} mappings", value)
    return [_fields(part, _PART, f"part {number}") for number, part in enumerate(value, 1)]


_USES = {
    "TOTAL": "that is for a box within one row",
    "BITMAP": "that is for a box of several rows, with no BITMAP below it",
    "SEGMENT": "that joins the sums that BITMAP leaves open below",
}
_PART: dict[str, Reader] = {
    **dict.fromkeys(LEVELS[::-1], _level),
    **dict.fromkeys(("longest", "until", "load"), _whole),
    "sort": _whether("length"),
}
_TENSOR_CORES: dict[str, Reader] = {
    **dict.fromkeys(("rows", "threshold", "panel", "depth", "warps", "stages"), _whole),
    "sort": _whether("shared columns"),
}
_ACTIVATIONS: dict[str, Reader] = {"threshold": checked_threshold}
_PLAN: dict[str, Reader] = {
    "parts": _parts,
    **_PART,
    "sort": _any_of("length", "shared columns"),
    **dict.fromkeys(("lanes", "vector", "vectors", "block_size", "bundle"), _whole),
    "growth": _factor,
    **dict.fromkeys(("interleave", "narrow", "relative", "arithmetic", "atomics"), _switch),
    "stream": _any_of("A", "C"),
    "tensor_cores": lambda value, where: _fields(value, _TENSOR_CORES, "tensor_cores"),
    "activations": lambda value, where: _fields(value, _ACTIVATIONS, "activations"),
}
