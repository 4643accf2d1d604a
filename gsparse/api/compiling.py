"""From a matrix, or a saved file, to an Operator."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, cast

import numpy as np

from gsparse.api import saving
from gsparse.api.calls import check_emulated_work
from gsparse.api.encoded import Order
from gsparse.api.operator import ChosenPlan, Operator
from gsparse.core.errors import InputError, OutOfMemoryError, PlanError
from gsparse.core.precision import Precision, precision_named
from gsparse.matrices.convert import is_sparse_matrix, to_csr, to_exact_csr
from gsparse.matrices.csr import Csr, Quantisation
from gsparse.matrices.given_order import given_order
from gsparse.matrices.quantisation import check_density, parse_quantisation, quantise
from gsparse.ops.spmm.activations.plan import ActivationsPlan, threshold_of, with_threshold
from gsparse.ops.spmm.budget import check_host_memory, placed
from gsparse.ops.spmm.family import Encoding, Plan, Problem
from gsparse.ops.spmm.operation import Spmm, resolve_strategy
from gsparse.ops.spmm.product import Product
from gsparse.ops.spmm.tiles.formats.quantised import QUANTISED_FORMATS
from gsparse.refine import kept
from gsparse.refine.carrying import with_code
from gsparse.refine.plan import candidate_of
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.memory import transient_memory
from gsparse.tuning.planner import Options, Strategy, check_effort
from gsparse.tuning.search import choose as choose_plan

Choose = Callable[..., Plan]  # `best_plan`, with a user's options


def compile(
    A: Any,
    *,
    columns: int = 1,
    precision: str | None = None,
    strategy: str | Mapping[str, Any] | ChosenPlan = "auto",
    device: str = "auto",
    effort: str = "default",
    deterministic: bool = False,
    quantize: str | None = None,
) -> Operator:
    """Generates, compiles and tunes a kernel that multiplies by A.

    A is a SciPy, CuPy or torch sparse matrix, or a dense array with zeros. `columns` is the width of B to tune for;
    every other width works too. Without a `precision`, A keeps its floating type, and integers take fp64.
    `strategy` is one of `gsparse.strategies()`, a written plan, or an operator's `plan`.
    `effort` is "none" (the cost model's pick, with no timing), "default" (the fastest of a few plans) or "full" (of
    over a hundred). `deterministic` keeps to plans whose results repeat bit for bit. `quantize` is "int8" or
    "int4", with a scale for each 64 columns of a row, or names another group size, as "int4-g32" does.
    """
    if isinstance(columns, bool) or not isinstance(columns, Integral) or not 1 <= columns < 2**31:
        raise InputError(f"columns must be a whole number from 1 to 2^31 - 1, not {columns!r}")
    wanted = _checked_strategy(strategy)
    check_effort(effort)
    if not isinstance(deterministic, bool | np.bool_):
        raise InputError(f"deterministic must be True or False, not {deterministic!r}")
    named = None if precision is None else precision_named(precision)
    quantisation = None if quantize is None else _checked_quantisation(quantize, named, wanted)
    opened = open_device(device)
    if is_sparse_matrix(A):
        check_host_memory(A.shape)
    with transient_memory(opened):
        matrix = to_csr(A, named, on_host=True) if named else to_exact_csr(A, on_host=True)
        order = given_order(A, matrix)
        if quantisation:
            quantisation.check(matrix.precision)
            check_density(matrix)
            matrix = quantise(placed(matrix, opened, quantisation.bits), quantisation).moved_to(np)
    choose = partial(best_plan, strategy=wanted, effort=effort, deterministic=bool(deterministic))
    return _operator(matrix, int(columns), choose, opened, device == "auto", order=order)


def load(path: str | os.PathLike[str], *, device: str = "auto", trust_code: bool | None = None) -> Operator:
    """Opens what `Operator.save` wrote. It keeps the saved plan if that suits this device, and else tunes again.

    A file that carries a language model's kernel needs `trust_code`: True runs that kernel, and False leaves it out.
    """
    saved, opened = saving.read(path), open_device(device)
    hint = with_code(saved.plan, saved.code, trust_code, saved.matrix, saved.columns, opened)
    # The file does not say whether its owner relies on repeatable results, so they stay if they were.
    choose = partial(best_plan, deterministic=not saved.plan or saved.plan.deterministic)
    if isinstance(saved.plan, ActivationsPlan) and saved.plan.threshold:  # no other family can apply it
        choose = partial(choose, strategy=ActivationsPlan(None, saved.plan.threshold))
    order = None if saved.order == "dense" else saved.order
    return _operator(saved.matrix, saved.columns, choose, opened, device == "auto", hint, order)


def strategies() -> list[str]:
    """Return the names that `strategy=` accepts."""
    return Spmm.strategies()


def best_plan(matrix: Csr, problem: Problem, device: Device, strategy: Strategy = "auto", **options: Any) -> Plan:
    """Return the tuner's choice for a user's strategy, with a language model's kernels if some have won."""
    problem, strategy = resolve_strategy(strategy, problem, matrix.precision)
    return cast(Plan, choose_plan(Spmm(matrix, problem), device, Options(strategy, **options), refined=kept).plan)


def _checked_strategy(strategy: object) -> Strategy:
    if isinstance(strategy, ChosenPlan):
        return candidate_of(strategy._plan).plan  # a language model's kernels serve only the case that was judged
    if not isinstance(strategy, str | Mapping):
        raise InputError(f"unknown strategy of type {type(strategy).__name__}; give a name, a mapping or op.plan")
    if isinstance(strategy, str) and strategy != "auto":
        Spmm.family_named(strategy)
    return strategy


def _checked_quantisation(quantize: str, precision: Precision | None, strategy: Strategy) -> Quantisation:
    quantisation = parse_quantisation(quantize)
    if precision:
        quantisation.check(precision)
    if getattr(strategy, "name", strategy) not in ("auto", *QUANTISED_FORMATS):
        raise PlanError(f"only the strategies {' and '.join(QUANTISED_FORMATS)} hold quantised weights")
    return quantisation


def _operator(
    matrix: Csr,
    columns: int,
    choose: Choose,
    device: Device,
    auto: bool,
    hint: Plan | None = None,
    order: Order = None,
) -> Operator:
    emulated_unasked = auto and device.emulated
    if emulated_unasked:
        check_emulated_work(matrix.nnz, matrix.shape[0], columns)
    problem = Problem(columns, dependent_launch=True)
    with transient_memory(device) as keep:
        plan, encoding = _planned(placed(matrix, device), problem, choose, device, hint)
        encoding = replace(encoding, data=keep(encoding.data))
    alike = partial(_operator, columns=columns, choose=partial(_chosen_or_any, choose), device=device, auto=auto)
    problem = replace(problem, threshold=threshold_of(plan))
    return Operator(Product(plan, encoding, problem, device), matrix.nnz, emulated_unasked, alike, order)


def _chosen_or_any(choose: Choose, matrix: Csr, problem: Problem, device: Device, **options: Any) -> Plan:
    """A strategy that serves a matrix may not serve its transpose, as with 2:4. A threshold is for B alone."""
    try:
        return with_threshold(choose(matrix, problem, device, **options), 0.0)
    except PlanError:
        return choose(matrix, problem, device, strategy="auto")


def _planned(matrix: Csr, problem: Problem, choose: Choose, device: Device, hint: Plan | None) -> tuple[Plan, Encoding]:
    if hint and hint.unsupported(matrix, device.hardware) is None:
        with suppress(PlanError):  # Its kernels may fail their check, and its encoder may find it too large.
            Spmm(matrix, problem).check_kernels(hint, device)
            return hint, _encoded(hint, matrix, device)
    try:
        with device.active():
            plan = choose(matrix, problem, device)
    except OutOfMemoryError:  # Even the features need more than the device has left.
        plan = choose(_on_host(matrix), problem, device, effort="none")
    return plan, _encoded(plan, matrix, device)


def _encoded(plan: Plan, matrix: Csr, device: Device) -> Encoding:
    """An encoder needs about three times the memory of its result. If the device lacks that, the host encodes."""
    with suppress(OutOfMemoryError), device.active():
        return plan.encoder(matrix)(matrix.values)
    matrix = _on_host(matrix)
    return plan.encoder(matrix)(matrix.values)


def _on_host(matrix: Csr) -> Csr:
    return replace(matrix.moved_to(np), assigned_workspace=None)
