"""All that gsparse.torch takes from the tuner and the kernels. Call it within `bridge.cupy_scope`."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gsparse.api.compiling import best_plan
from gsparse.api.saving import hint_in
from gsparse.core.errors import PlanError
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations import NAME as ACTIVATIONS
from gsparse.ops.spmm.activations.plan import ActivationsPlan
from gsparse.ops.spmm.activations.schedules import USUAL_SPARSITY
from gsparse.ops.spmm.activations.space import is_open
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.ops.spmm.product import Product
from gsparse.runtime.checks import WrongKernelError
from gsparse.runtime.device import Device
from gsparse.torch.bridge import array_of, tensor_from
from gsparse.tuning.planner import Options
from gsparse.tuning.planner import check_effort as check_effort
from gsparse.tuning.search import Choice as Tuned
from gsparse.tuning.search import choose

COLD_FROM = 2**21  # weights; timing a smaller layer cold would take hundreds of copies of it
DIGIT_BITS = 14  # such a digit, plus 2, is neither zero nor NaN in any precision


def layer_problem(shape: tuple[int, int], columns: int) -> Problem:
    return Problem(columns, "column", cold=shape[0] * shape[1] >= COLD_FROM, dependent_launch=True)


def tuned_layer(matrix: Csr, columns: int, device: Device) -> Tuned:
    """Return the plan for a layer, with its time and cuBLAS's. One search serves all layers that are alike."""
    problem = layer_problem(matrix.shape, columns)
    problem = replace(problem, cold=problem.cold and matrix.nnz >= COLD_FROM // 16)
    return choose(Spmm(matrix, problem), device, Options(deterministic=True, compact=True))


def tuned_for_activations(matrix: Csr, columns: int, device: Device, threshold: float, sparsity: float) -> Tuned:
    """Return the plan for a dense layer, whose threshold drops about this share of its inputs."""
    share = min(round(sparsity, 1), 0.9)  # Cold timing takes ever more copies of the layer as less of it is read.
    problem = replace(layer_problem(matrix.shape, columns), activation_sparsity=share, threshold=threshold)
    return choose(Spmm(matrix, problem), device, Options(ACTIVATIONS, deterministic=True, compact=True))


def likeliest_plan(matrix: Csr, problem: Problem, device: Device) -> Plan:
    """Return the plan for a layer that is not timed."""
    return choose(Spmm(matrix, problem), device, Options(effort="none", deterministic=True, compact=True)).plan


def layer_plan(matrix: Csr, columns: int, device: Device, hint: Plan | None) -> Plan:
    """A hint that suits the layer saves the search. One for sparse activations keeps its threshold in any case."""
    if hint and not is_open(hint) and suits(hint, matrix, device):
        with suppress(WrongKernelError):
            Spmm(matrix, layer_problem(matrix.shape, columns)).check_kernels(hint, device)
            return hint
    if isinstance(hint, ActivationsPlan):
        return tuned_for_activations(matrix, columns, device, hint.threshold, USUAL_SPARSITY).plan
    return tuned_layer(matrix, columns, device).plan


def tuned_matrix(matrix: Csr, columns: int, effort: str, device: Device) -> tuple[Plan, Problem]:
    """Without dependent launch, under which a kernel would read its values while the one before it writes them."""
    problem = Problem(columns)
    return best_plan(matrix, problem, device, effort=effort, deterministic=True), problem


def suits(plan: Plan, matrix: Csr, device: Device) -> bool:
    return plan.unsupported(matrix, device.hardware) is None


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
    return plan and Spmm.plan_to_data(plan)


def hint_from_data(data: Any) -> Plan | None:
    return hint_in(json.dumps(data))
