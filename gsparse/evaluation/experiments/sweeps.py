"""Expands the sweeps of an experiment into its cases."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from typing import Any, cast

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.cases import RIVALS, Case, Search, Weights, width_of
from gsparse.evaluation.experiments.config import load_included, load_suite
from gsparse.evaluation.experiments.schema import Suite, Sweep, WorkflowConfig
from gsparse.evaluation.store.records import ACTIVATIONS, PREPARATIONS, REPEATED, REUSE, SERIAL, SPGEMM, SPMM, TUNED
from gsparse.matrices.sources import Source, expand
from gsparse.ops.spmm.baselines import QUANTISED_BASELINES
from gsparse.ops.spmm.family import Problem
from gsparse.runtime.device import Layout
from gsparse.tuning.planner import EFFORTS, SAMPLE

Cases = list[Case]  # These are the cases of one sweep on one matrix.
REPLACEABLE = ("operator", "columns", "precision", "quantize", "strategy", "plan", "effort", "deterministic")
SPGEMM_BASELINES = ("cusparse", "cusparse_default", REUSE)


def expand_sweeps(
    experiment: str, config: WorkflowConfig, timed: bool, model_without: Callable[[str], str]
) -> list[Cases]:
    """Return an experiment's cases in the order of measurement.

    Without `timed`, the cases that exist only to be timed are left out. `model_without` returns
    the file of the cost model that has not seen a group.
    """
    suite_named = cache(load_suite)
    replaced = {key: value for key in REPLACEABLE if (value := getattr(config, key))}
    lists: list[Cases] = []
    seen: set[Case] = set()
    parts = [(experiment, config), *load_included(config)]
    for name, own in ((name, sweep) for name, part in parts for sweep in part.sweeps.values()):
        sweep = checked(replace(adapted(own, config.operator), **replaced))
        suite = config.suite if config.suite != Suite() else suite_named(sweep.suite)
        for index, matrix in enumerate(_list_matrices(suite, sweep)):
            group = _find_group(matrix.name, suite)
            model = model_without(group) if group and sweep.held_out else ""
            cases = dict.fromkeys(_expand_matrix(name, matrix, group, model, _choose_widths(sweep, index), timed))
            if not seen.issuperset(cases):  # Overrides can make two sweeps alike.
                lists.append(list(cases))
                seen.update(cases)
    if not lists and not (timed and not config.matrices and any(part.study for _, part in parts)):
        needed = "" if timed else " without a GPU"
        raise InputError(f"the experiment {experiment} has no matrix, width or precision to measure{needed}")
    return _select_matrices(lists, config.matrices)


def searches_of(
    strategies: Sequence[str], efforts: Sequence[str], deterministic: bool, plan: Mapping[str, Any], model: str = ""
) -> list[Search]:
    """Return a search for each strategy at each effort. A written plan takes the place of `auto`."""
    written = Search(deterministic=deterministic, plan=json.dumps(plan, default=repr))
    searches = (
        written if plan and strategy == "auto" else Search(strategy, effort, deterministic, model=model)
        for strategy, effort in product(strategies, efforts)
    )
    if plan and "auto" not in strategies:
        raise InputError(f"a plan takes the place of the strategy auto, so it cannot go with {strategies[0]} alone")
    return list(dict.fromkeys(searches))


def adapted(sweep: Sweep, operator: str) -> Sweep:
    """Return the sweep without the settings that do not apply to another operator."""
    if operator in ("", sweep.operator):
        return sweep
    baselines = {name: only for name, only in sweep.baselines.items() if name != REUSE}
    if operator != SPGEMM:
        return replace(sweep, columns=[], encode_at=None, repeated=False, baselines=baselines)
    return Sweep(
        suite=sweep.suite,
        precision=[name for name in sweep.precision if name in ("fp32", "fp64")],
        effort=[name for name in sweep.effort if name != SAMPLE],
        baselines={name: None for name in baselines if name in SPGEMM_BASELINES},
        preparation=sweep.preparation,
    )


def checked(sweep: Sweep) -> Sweep:
    """Check a sweep's settings, and return it with the fixed width of an operator that has one."""
    if not sweep.columns:
        if sweep.operator == SPMM:
            raise InputError("columns is not set; add columns=...")
        sweep = replace(sweep, columns=[width_of(sweep.operator, 0)])
    if sweep.preparation and sweep.quantize:
        raise InputError("quantize does not apply to a sweep that measures preparation")
    if sweep.repeated and sweep.operator != SPGEMM:
        raise InputError(f"repeated goes with the operator spgemm, not with {sweep.operator}")
    baselines = SPGEMM_BASELINES if sweep.operator == SPGEMM else [name for name in (*RIVALS, SERIAL) if name != REUSE]
    for what, names, known in (
        ("baseline", list(sweep.baselines), baselines),
        ("effort", sweep.effort, (*EFFORTS, SAMPLE)),
        ("preparation", sweep.preparation, PREPARATIONS),
    ):
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"unknown {what} {unknown[0]!r}; choose from {', '.join(known)}")
    if sweep.widths_each is not None and sweep.widths_each < 1:
        raise InputError(f"widths_each must be at least 1, not {sweep.widths_each}")
    return sweep


def _list_matrices(suite: Suite, sweep: Sweep) -> list[Source | Weights]:
    stored = expand({key: value for key, value in asdict(suite).items() if key not in ("shapes", "groups")})
    return [*stored, *(Weights.of(*pruning) for pruning in product(suite.shapes, sweep.patterns, sweep.sparsity))]


def _find_group(name: str, suite: Suite) -> str:
    groups = [group for group, globs in suite.groups.items() if any(fnmatchcase(name, glob) for glob in globs)]
    if len(groups) > 1:
        raise InputError(f"the matrix {name} is in two groups, {groups[0]} and {groups[1]}")
    return groups[0] if groups else ""


def _choose_widths(sweep: Sweep, index: int) -> Sweep:
    """Return the sweep with only the `widths_each` widths that its matrix of this index is measured at."""
    count, each = len(sweep.columns), sweep.widths_each
    if each is None or each >= count:
        return sweep
    return replace(sweep, columns=[sweep.columns[(index + turn * count // each) % count] for turn in range(each)])


def _expand_matrix(
    experiment: str, matrix: Source | Weights, group: str, model: str, sweep: Sweep, timed: bool
) -> Iterator[Case]:
    """Yield one matrix's cases width by width, so that contenders share a reference result. `encode_at` is first."""
    searches = searches_of(sweep.strategy, sweep.effort, sweep.deterministic, sweep.plan, model)
    followers = [search for search in searches if sweep.encode_at and search.strategy == "auto" and not search.plan]
    widths = dict.fromkeys([sweep.encode_at, *sweep.columns] if followers and sweep.encode_at else sweep.columns)
    has_zeros_in_b = isinstance(matrix, Weights) and matrix.pattern == ACTIVATIONS
    zeros = cast(Weights, matrix).sparsity if has_zeros_in_b else 0.0
    roundings = sweep.quantize or [""]
    for precision, quantize, columns in product(sweep.precision, roundings, widths):
        problem = Problem(columns, cast(Layout, sweep.layout), sweep.cold, sweep.dependent_launch, zeros)
        base = Case(
            experiment, matrix, precision, problem, TUNED, group=group, operator=sweep.operator, quantize=quantize
        )
        if sweep.preparation:
            yield from (replace(base, contender=name) for name in sweep.preparation if timed)
            continue
        rivals = [name for name, only in sweep.baselines.items() if timed and (only is None or columns in only)]
        if quantize != roundings[0]:  # A 16-bit baseline has one row for all quantisations.
            rivals = [name for name in rivals if name in (SERIAL, *QUANTISED_BASELINES)]
        for search in searches:
            encode_at = sweep.encode_at if search in followers and columns != sweep.encode_at else None
            contender = search.contender + REPEATED * sweep.repeated
            case = replace(base, contender=contender, search=search, encode_at=encode_at)
            if has_zeros_in_b and search.strategy == "auto":  # The planner never sees the zeros of B.
                case = case.following(ACTIVATIONS)
            yield case
            if case.contender == TUNED and SERIAL in rivals:
                yield replace(case, contender=SERIAL)
        yield from (replace(base, contender=name) for name in rivals if name != SERIAL)


def _select_matrices(lists: list[Cases], globs: list[str]) -> list[Cases]:
    """Keep the cases of the matrices whose names match a pattern, or all cases if there is no pattern."""
    names = dict.fromkeys(cases[0].matrix.name for cases in lists)
    kept = set() if globs else set(names)
    for glob in globs:
        if not (matches := {name for name in names if fnmatchcase(name, glob)}):
            raise InputError(f"no matrix of the experiment matches {glob!r}; the first is {next(iter(names))}")
        kept |= matches
    return [cases for cases in lists if cases[0].matrix.name in kept]
