"""Activations plans multiply exactly whatever their schedule, and a threshold does what docs/guide/torch.md says."""

import random

import numpy as np
import pytest

from gsparse.core.precision import BF16, FP16
from gsparse.ops.spmm.activations.launch import PANELS, ROWS, SPLITS, STAGES, WARPS, Schedule
from gsparse.ops.spmm.activations.plan import ActivationsPlan
from gsparse.runtime.emulator import Emulator
from tests.matrix_cases import integers, scattered
from tests.ops.spmm.drawing import assert_passes_under_the_sanitizer, operator_of
from tests.products import assert_rounds_from, on_device, on_host

QUICK, SLOW = range(1, 6), range(6, 60)


def thresholded(B, threshold):
    return np.where(abs(B) <= threshold, 0, B)


def activations(shape, zeros, seed=0):
    return integers(shape, seed) * (np.random.default_rng(seed).random(shape) >= zeros)


def by_column(device, values, dtype=np.float16):
    return on_device(device, values.T, dtype).T


def assert_case_is_right(seed, device):
    draw = random.Random(seed)
    precision, panel = draw.choice((FP16, BF16)), PANELS[seed % len(PANELS)]
    rows, depth = draw.choice((1, 70, 260)), draw.choice((5, 200, 1031, 4104, 10_000))
    while True:
        options = map(draw.choice, (ROWS, WARPS, STAGES, SPLITS))
        if not (schedule := Schedule(panel, *options)).unsupported(depth, device.hardware):
            break
    matrix, threshold = scattered(rows, depth, 0.5, seed), draw.choice((0.0, 1.0))
    op = operator_of(ActivationsPlan(schedule, threshold), matrix, precision, device)
    columns = draw.choice((panel, panel * 3 // 4 + 1, 21 if panel == PANELS[-1] and device.emulated else panel))
    old, bias, lay_out = integers((rows, columns), 3), integers(rows, 4), (on_device, by_column)[seed % 2]
    for zeros in (0, 0.9, 0.999, 1):  # on a GPU, each call finds the partial sums as the last one left them
        B, out = activations((depth, columns), zeros, seed), lay_out(device, old, op.dtype)
        op(lay_out(device, B, op.dtype), out=out, bias=on_device(device, bias, op.dtype), alpha=-2, beta=3)
        assert_rounds_from(out, -2 * (matrix @ thresholded(B, threshold)) + bias[:, None] + 3 * old)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW)])
def test_a_drawn_schedule(seed):
    assert_case_is_right(seed, Emulator(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("device_name", ["cuda"], scope="session")
@pytest.mark.parametrize("seed", range(10))
def test_a_drawn_schedule_on_a_gpu(seed, device):
    assert_case_is_right(seed, device)


@pytest.mark.slow
def test_no_schedule_strays_from_its_arrays():
    assert_passes_under_the_sanitizer(assert_case_is_right, range(10))


def test_columns_that_no_token_keeps_are_not_read(device):
    """If the tensor cores multiplied a skipped column, its NaN would reach the result."""
    matrix, B = scattered(70, 200, 1.0).toarray(), activations((200, 4), 0.8)
    unused = ~thresholded(B, 1).any(axis=1)
    assert B[unused].any()
    op = operator_of(ActivationsPlan(None, 1.0), np.where(unused, np.nan, matrix), FP16, device)
    assert_rounds_from(op @ on_device(device, B), matrix @ thresholded(B, 1))


@pytest.mark.parametrize("columns", [4, 40])  # on a GPU, cuBLAS takes the wider one
@pytest.mark.parametrize("lay_out", [on_device, by_column])
def test_a_tokens_result_does_not_depend_on_its_batch(device, columns, lay_out):
    matrix, bias = scattered(70, 200, 1.0), integers(70, 4)
    op = operator_of(ActivationsPlan(None, 1.5), matrix, FP16, device)
    B = activations((200, columns), 0.3)
    assert ((abs(B[:, 0]) == 1) & (abs(B[:, 1:]) > 1.5).any(axis=1)).any()
    together = op(lay_out(device, B), bias=on_device(device, bias))
    assert_rounds_from(together, matrix @ thresholded(B, 1.5) + bias[:, None])
    assert_rounds_from(op(on_device(device, B[:, 0]), bias=on_device(device, bias)), on_host(together)[:, 0])


@pytest.mark.parametrize("precision", [FP16, BF16], ids=str)
def test_every_number_is_judged_by_its_exact_magnitude(precision, device):
    """With A = 1, C is B as the threshold leaves it. NaN and infinities always pass, and stay in their columns."""
    bits = np.arange(2**16, dtype=np.uint16)
    exact = precision.unpack(bits.view(precision.storage))
    finite = np.sort(exact[np.isfinite(exact) & (exact > 0)]).astype(np.float64)
    for threshold in (0.0, 0.1, 1.0, 1 - 1e-12, float(finite[-1]), 1e300):
        near = finite[np.argsort(abs(finite - min(threshold, finite[-1])))[:4]]
        B = np.array([[*near, *-near, 0, -0.0, np.inf, -np.inf, np.nan, 2, -3, 0.25]])
        op = operator_of(ActivationsPlan(threshold=threshold), np.ones((1, 1)), precision, device)
        assert_rounds_from(op @ on_device(device, B, op.dtype), thresholded(B, threshold))


def test_explicit_zeros_stay_in_the_pattern(device):
    matrix = scattered(9, 20, 0.5)
    matrix.data[::3] = 0
    operator_of(ActivationsPlan(), matrix, BF16, device)  # it compares the decoded matrix with this one
