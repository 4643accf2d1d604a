"""All that gsparse.torch takes from the tuner and the kernels. Call it within `bridge.cupy_scope`."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from gsparse.api.saving import hint_in
from gsparse.core.errors import PlanError
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm import baselines, plan_as_data
from gsparse.ops.spmm.activations import NAME as ACTIVATIONS
from gsparse.ops.spmm.activations.plan import ActivationsPlan, with_threshold
from gsparse.ops.spmm.activations.schedules import USUAL_SPARSITY
from gsparse.ops.spmm.activations.space import is_open
from gsparse.ops.spmm.bench import Bench
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.product import Product
from gsparse.ops.spmm.product_check import first_passing
from gsparse.ops.spmm.tiles import TILES
from gsparse.ops.spmm.tiles.structure import structure_of
from gsparse.runtime.checks import WrongKernelError
from gsparse.runtime.device import Device
from gsparse.torch.bridge import array_of, tensor_from
from gsparse.tuning.planner import Planner
from gsparse.tuning.planner import check_effort as check_effort
from gsparse.tuning.search import Trial, best_plan, fallbacks, shortlist, tune

COLD_FROM = 2**21  # weights; timing a smaller layer cold would take hundreds of copies of it
DENSITY_STEPS = 50  # layers whose densities round to the same fiftieth share a tuning
DIGIT_BITS = 14  # such a digit, plus 2, is neither zero nor NaN in any precision


class Tuned(NamedTuple):
    plan: Plan
    time_us: float | None = None
    dense_us: float | None = None


_tunings: dict[tuple, Tuned] = {}


def layer_problem(shape: tuple[int, int], columns: int) -> Problem:
    return Problem(columns, "column", cold=shape[0] * shape[1] >= COLD_FROM, dependent_launch=True)


def tuned_layer(matrix: Csr, columns: int, device: Device) -> Tuned:
    """The plan for a layer, with its time and cuBLAS's. One search serves all layers that are alike."""
    density = matrix.nnz / max(matrix.shape[0] * matrix.shape[1], 1)
    two_four = matrix.nnz > 2 and structure_of(matrix).crowded_group is None
    key = device, matrix.shape, matrix.precision, matrix.quantize, columns, round(density * DENSITY_STEPS), two_four
    if key not in _tunings or not suits(_tunings[key].plan, matrix, device):
        _tunings[key] = _search(matrix, layer_problem(matrix.shape, columns), device)
    return _passing(_tunings[key], matrix, layer_problem(matrix.shape, columns), device)


def _passing(tuned: Tuned, matrix: Csr, problem: Problem, device: Device) -> Tuned:
    """The same, unless its kernels fail their check. The plan that replaces it has no time."""
    plan = first_passing(chain([tuned.plan], _untimed_plans(matrix, problem, device)), matrix, problem, device)
    return tuned if plan is tuned.plan else Tuned(plan)


def tuned_for_activations(matrix: Csr, columns: int, device: Device, threshold: float, sparsity: float) -> Tuned:
    """As `tuned_layer`, for inputs of which the threshold drops about this share."""
    # Cold timing takes ever more copies of the layer as less of it is read.
    problem = replace(layer_problem(matrix.shape, columns), activation_sparsity=min(round(sparsity, 1), 0.9))
    key = device, matrix.shape, matrix.precision, problem
    if key not in _tunings:
        plans = shortlist(matrix, problem, device.hardware, ACTIVATIONS)
        if device.emulated or matrix.nnz == 0:
            _tunings[key] = Tuned(first_passing(plans, matrix, problem, device))
        else:
            bench = Bench(matrix, problem, device)
            best = _best_of(bench, ACTIVATIONS)
            _tunings[key] = Tuned(best.plan, best.measurement.time_us, min(_dense_times(bench), default=None))
    return _tunings[key]._replace(plan=with_threshold(_tunings[key].plan, threshold))


def layer_plan(matrix: Csr, columns: int, device: Device, hint: Plan | None) -> Plan:
    """A hint that suits the layer saves the search. One for sparse activations keeps its threshold in any case."""
    if hint and not is_open(hint) and suits(hint, matrix, device):
        with suppress(WrongKernelError):
            return first_passing([hint], matrix, layer_problem(matrix.shape, columns), device)
    if isinstance(hint, ActivationsPlan):
        return tuned_for_activations(matrix, columns, device, hint.threshold, USUAL_SPARSITY).plan
    return tuned_layer(matrix, columns, device).plan


def _best_of(bench: Bench, strategy: str) -> Trial:
    tuning = tune(bench, strategy, deterministic=True)
    if tuning.best is None:
        raise PlanError(f"no plan works for these weights: {tuning.trials[0].measurement.failure}")
    return tuning.best


def _search(matrix: Csr, problem: Problem, device: Device) -> Tuned:
    if device.emulated or matrix.nnz == 0:
        return Tuned(likeliest_plan(matrix, problem, device))
    if matrix.nnz < COLD_FROM // 16:
        problem = replace(problem, cold=False)
    bench = Bench(matrix, problem, device)
    finalists, dense_us = [_best_of(bench, "auto")], min(_dense_times(bench), default=None)
    if not isinstance(finalists[0].plan, TILES.plan_type):  # it stores an index with each value
        for name in dict.fromkeys(plan.name for plan in _tile_plans(matrix, problem, device)):
            finalists += filter(None, [tune(bench, name, deterministic=True).best])
    best = _best_bargain(finalists, dense_us or math.inf, math.prod(matrix.shape) * matrix.precision.itemsize)
    return Tuned(best.plan, best.measurement.time_us, dense_us)


def _best_bargain(trials: list[Trial], dense_us: float, dense_bytes: int) -> Trial:
    """Time and memory count alike, but a plan that beats the dense layer in both comes first."""

    def cost(trial: Trial) -> tuple[bool, float]:
        time_us = trial.measurement.time_us or math.inf
        return time_us >= dense_us or trial.nbytes >= dense_bytes, time_us * trial.nbytes

    return min(trials, key=cost)


def _tile_plans(matrix: Csr, problem: Problem, device: Device) -> list[Plan]:
    plans = TILES.shortlist(matrix, problem, device.hardware, "auto")
    return [plan for plan in plans if plan.deterministic and suits(plan, matrix, device)]


def _dense_times(bench: Bench) -> Iterator[float]:
    for contender in baselines.contenders("cublas", bench.matrix, bench.problem.columns, "column"):
        with suppress(PlanError):
            if time_us := bench.measure(contender).time_us:
                yield time_us


def tuned_matrix(matrix: Csr, columns: int, effort: str, device: Device) -> tuple[Plan, Problem]:
    """Without dependent launch, under which a kernel would read its values while the one before it writes them."""
    problem = Problem(columns)
    return best_plan(matrix, problem, device, effort=effort, deterministic=True), problem


def likeliest_plan(matrix: Csr, problem: Problem, device: Device) -> Plan:
    """For a layer that is not timed."""
    return first_passing(_untimed_plans(matrix, problem, device), matrix, problem, device)


def _untimed_plans(matrix: Csr, problem: Problem, device: Device) -> Iterator[Plan]:
    """The tile formats come first, as they take the least memory."""
    yield from _tile_plans(matrix, problem, device)
    yield from fallbacks(Planner(matrix, problem, device.hardware, deterministic=True))


def suits(plan: Plan, matrix: Csr, device: Device) -> bool:
    return plan.objection(matrix, device.hardware) is None


def product_of(matrix: Csr, plan: Plan, problem: Problem, device: Device, place: torch.device) -> Product:
    """The encoded matrix lies in torch's memory, so that it can take the room which dense weights leave."""
    encoding = plan.encoder(matrix)(matrix.values)
    data = array_of(tensor_from(encoding.data, torch.uint8, place))
    return Product(plan, replace(encoding, data=data), problem, device)


def rewritable_product(
    matrix: Csr, plan: Plan, problem: Problem, device: Device, place: torch.device
) -> tuple[Product, torch.Tensor, Array]:
    """A product without values yet, its bytes, and for each entry the index of its value among them, in elements.

    Every format stores a nonzero value's bits once, at a place that the pattern decides. So encoding the entries' own
    numbers, a digit at a time, shows where each goes.
    """
    xp, encode, word = matrix.xp, plan.encoder(matrix), np.dtype(f"u{matrix.precision.itemsize}")
    blank = encode(xp.ones(matrix.nnz, word).view(matrix.precision.storage))
    numbers, owners = xp.arange(matrix.nnz), xp.zeros(matrix.nnz, np.int64)
    for shift in range(0, matrix.nnz.bit_length(), DIGIT_BITS):
        digits = ((numbers >> shift) % 2**DIGIT_BITS + 2).astype(word)
        words = encode(digits.view(matrix.precision.storage)).data.view(word)
        found = xp.flatnonzero(words != blank.data.view(word))
        if len(found) != matrix.nnz:
            raise PlanError(f"the values of {plan.name} cannot be rewritten in place")
        owners |= (words[found].astype(np.int64) - 2) << shift
    slots = xp.empty_like(found)
    slots[owners] = found
    data = tensor_from(blank.data, torch.uint8, place)
    return Product(plan, replace(blank, data=array_of(data)), problem, device), data, slots


def hint_as_data(plan: Plan | None) -> Any:
    return plan and plan_as_data(plan)


def hint_from_data(data: Any) -> Plan | None:
    return hint_in(json.dumps(data))
