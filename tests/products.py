"""Builds operators for any strategy and device, and compares their results with SciPy's."""

from unittest import mock

import ml_dtypes
import numpy as np

import gsparse
from gsparse.core.precision import PRECISIONS
from gsparse.core.xp import to_host
from gsparse.tuning import winners
from tests.matrix_cases import integers, thinned_to_2_4

STRATEGIES = [name for name in gsparse.strategies() if name != "auto"]
TENSOR_CORE_STRATEGIES = [name for name in STRATEGIES if name.startswith("tile_") or name in ("split", "activations")]
CUDA_CORE_STRATEGIES = [name for name in STRATEGIES if name not in TENSOR_CORE_STRATEGIES]
STRATEGIES_AND_PRECISIONS = [
    (strategy, name)
    for strategy in STRATEGIES
    for name, precision in PRECISIONS.items()
    if strategy in CUDA_CORE_STRATEGIES or precision.itemsize == 2
]

# One width for each precision, so that tests share compiled kernels. Each gives other lanes and vectors.
WIDTHS = {"fp16": 24, "bf16": 12, "fp32": 1, "fp64": 70}


def suited(matrix, strategy):
    return thinned_to_2_4(matrix) if strategy == "tile_2_4" else matrix


def untuned(matrix, device_name, strategy="banded", precision="fp16"):
    """The operator of a strategy's first plan: the same on both devices, and on a GPU far quicker than a search."""
    with mock.patch.object(winners, "recall", return_value=None):
        return gsparse.compile(
            matrix, columns=WIDTHS[precision], precision=precision, strategy=strategy, device=device_name, effort="none"
        )


def on_device(device, values, dtype=np.float16):
    """A new row-major array in the device's own library. It travels as bits, which serves bf16 too."""
    host = np.array(values, order="C").astype(dtype)
    return device.xp.asarray(host.view(f"u{host.itemsize}")).view(dtype)


def on_host(array):
    return to_host(array.view(f"u{array.itemsize}")).view(array.dtype)


def assert_rounds_from(result, exact):
    result = on_host(result)
    np.testing.assert_array_equal(
        result.astype(np.float64), np.asarray(exact).astype(result.dtype).astype(np.float64), strict=True
    )


def assert_multiplies(op, matrix, device, columns=WIDTHS["fp16"]):
    """For a matrix of small integers. `out` starts as NaN, so every element must be written and none read."""
    B = integers((matrix.shape[1], columns), seed=1)
    out = on_device(device, np.full((matrix.shape[0], columns), np.nan), op.dtype)
    assert op(on_device(device, B, op.dtype), out=out) is out
    assert_rounds_from(out, matrix @ B)


def assert_within_rounding(result, exact, magnitudes, terms):
    """Allows one rounding of the output, and 4 sqrt(terms) of the accumulator on the sum of the terms' magnitudes."""
    result = on_host(result)
    output, accumulator = ml_dtypes.finfo(result.dtype), np.finfo(np.float64 if result.itemsize == 8 else np.float32)
    bound = float(output.eps) / 2 * abs(exact) + float(output.smallest_subnormal)
    bound += 4 * np.sqrt(terms) * float(accumulator.eps) / 2 * magnitudes
    assert result.shape == exact.shape
    share = abs(result.astype(np.float64) - exact) / bound
    assert (share <= 1).all(), f"the error is {share.max():.3g} times its bound"
