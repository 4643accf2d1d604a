"""Matrices for the tile formats, and operators that follow an explicit plan."""

import numpy as np
import pytest

from gsparse.api.operator import Operator
from gsparse.core.precision import PRECISIONS
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.product import Product
from tests.matrix_cases import integers, with_mask
from tests.products import assert_rounds_from, on_device, suited

DENSITIES = [0.0, 1.0, 0.003, 0.5, 0.1, 0.0, 0.03, 0.97, 0.2, 0.07, 0.3]


def patchwork(format, rows=300, cols=456, seed=0):
    """Return tiles from empty to full, side by side. By default the last of each row and column is partial."""
    random = np.random.default_rng(seed)
    densities = np.resize(np.roll(DENSITIES, -seed), cols)[np.arange(cols) // 64]  # whichever rows share a tile
    return suited(with_mask(random.random((rows, cols)) < densities, seed), format)


def stored(matrix, xp=np, precision="fp16"):
    return to_csr(matrix, PRECISIONS[precision]).moved_to(xp)


def operator_of(plan, matrix, device, precision="fp16"):
    """Return an operator that follows `plan` at the widths that need the plan's panel."""
    csr = stored(matrix, device.xp, precision)
    objection = plan.unsupported(csr, device.hardware)
    if objection and device.hardware.arch != 90:
        pytest.skip(objection)
    assert objection is None
    encoding = plan.encoder(csr)(csr.values)
    if not device.emulated:  # a dependent launch reads the encoding without waiting
        device.synchronize(0)
    return Operator(Product(plan, encoding, Problem(plan.panel, dependent_launch=True), device), csr.nnz, False, None)


def laid_out(device, values, layout, dtype=np.float16):
    return on_device(device, values, dtype) if layout == "row" else on_device(device, values.T, dtype).T


def assert_product(op, matrix, device, columns, layouts=("column", "column")):
    """Assert an exact product of small integers, with B and C in these layouts. C starts as NaN."""
    B = integers((matrix.shape[1], columns), seed=1)
    out = laid_out(device, np.full((matrix.shape[0], columns), np.nan), layouts[1], op.dtype)
    op(laid_out(device, B, layouts[0], op.dtype), out=out)
    assert_rounds_from(out, matrix @ B)


def assert_scaled_product(op, matrix, device, columns, layouts=("column", "column"), biased=True):
    """Assert an exact product with alpha, beta and a bias."""
    rows, cols = matrix.shape
    B, old, bias = integers((cols, columns), 2), integers((rows, columns), 3), biased * integers(rows, 4)
    out = laid_out(device, old, layouts[1], op.dtype)
    device_bias = on_device(device, bias, op.dtype) if biased else None
    op(laid_out(device, B, layouts[0], op.dtype), out=out, bias=device_bias, alpha=-0.5, beta=2)
    assert_rounds_from(out, -0.5 * (matrix @ B) + bias[:, None] + 2 * old)
