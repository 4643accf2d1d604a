"""Every strategy against SciPy, on seeded awkward matrices with random values."""

import numpy as np
import pytest

import gsparse
from gsparse.api import compiling, saving
from gsparse.core.precision import PRECISIONS
from gsparse.runtime.emulator import Emulator
from tests import matrix_cases
from tests.matrix_cases import awkward, with_random_values
from tests.products import (
    STRATEGIES,
    STRATEGIES_AND_PRECISIONS,
    TENSOR_CORE_STRATEGIES,
    WIDTHS,
    assert_multiplies,
    assert_within_rounding,
    on_device,
    on_host,
    suited,
    untuned,
)
from tests.sanitizer import run_sanitized


def normal(random, shape, dtype):
    return random.standard_normal(shape).astype(dtype).astype(np.float64)


def assert_agrees_with_scipy(op, matrix, device, columns, random, alpha=1.0, beta=0.0, biased=False):
    rows, cols = matrix.shape
    B, old, bias = (normal(random, shape, op.dtype) for shape in [(cols, columns), (rows, columns), (rows, 1)])
    bias *= biased
    result = op(
        on_device(device, B, op.dtype),
        out=on_device(device, old, op.dtype) if beta else None,
        bias=on_device(device, bias[:, 0], op.dtype) if biased else None,
        alpha=alpha,
        beta=beta,
    )
    magnitudes = abs(alpha) * (abs(matrix) @ abs(B)) + abs(bias) + abs(beta * old)
    terms = np.diff(matrix.indptr)[:, None] + 2
    assert_within_rounding(result, alpha * (matrix @ B) + bias + beta * old, magnitudes, terms)


@pytest.mark.parametrize(("strategy", "precision"), STRATEGIES_AND_PRECISIONS)
def test_products_agree_with_scipy_and_saving_loses_nothing(strategy, precision, device_name, device, tmp_path):
    tuned_width, path = WIDTHS[precision], tmp_path / "operator.safetensors"
    for seed in range(4):
        random = np.random.default_rng([seed, tuned_width])
        pattern = suited(awkward(seed + 4 * tuned_width), strategy)
        matrix = with_random_values(pattern, PRECISIONS[precision].dtype, seed)
        op = untuned(matrix, device_name, strategy, precision)
        assert op.plan.name == strategy
        assert_agrees_with_scipy(op, matrix, device, tuned_width, random)
        # cuBLAS, which takes wider products from this strategy, rounds twice if it has both a bias and beta.
        width = min(tuned_width, 16) if strategy == "activations" else tuned_width
        assert_agrees_with_scipy(op, matrix, device, width, random, alpha=-0.75, beta=1.5, biased=True)

        op.save(path)
        saved = saving.read(path).matrix.to_scipy()
        assert saved.shape == matrix.shape
        for name in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(saved, name), getattr(matrix, name))
        loaded = gsparse.load(path, device=device_name)
        assert (loaded.plan, loaded.nbytes) == (op.plan, op.nbytes)
        assert_agrees_with_scipy(loaded, matrix, device, 2 * seed + 3, random, biased=seed % 2 == 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_results_repeat_bit_for_bit_in_any_order_of_blocks(strategy, device_name, device, monkeypatch):
    precision = "fp16" if strategy in TENSOR_CORE_STRATEGIES else "fp32"  # a narrow output hides most changes of order
    matrix = with_random_values(suited(matrix_cases.with_split_rows(), strategy), np.float16, seed=0)
    op = untuned(matrix, device_name, strategy, precision)
    B = on_device(device, np.random.default_rng(0).standard_normal((matrix.shape[1], 3)), op.dtype)
    results = set()
    for seed in range(5):
        if device.emulated:
            monkeypatch.setattr(device, "seed", seed)
        results.add(on_host(op @ B).tobytes())
    assert len(results) == 1


def multiply_under_the_sanitizer():
    """Runs in a child process, where every array is an allocation of its own with guards around it."""
    emulator = Emulator(sanitize=True)
    compiling.open_device = lambda name: emulator
    for strategy in STRATEGIES:
        for emulator.seed, matrix in enumerate([awkward(1), awkward(2), matrix_cases.with_split_rows()], start=1):
            matrix = suited(matrix, strategy)
            op = untuned(matrix, "emulator", strategy)
            for columns in (24, 5):
                assert_multiplies(op, matrix, emulator, columns)
        print(strategy)


@pytest.mark.slow  # each family has a quicker test of its own under the sanitizer
def test_no_strategy_strays_from_its_arrays():
    script = "from tests.test_properties import multiply_under_the_sanitizer as run; run()"
    child = run_sanitized(script)
    assert (child.returncode, child.stdout.split()) == (0, STRATEGIES), child.stderr
