"""The FP8 formats and their kernels, with 16-bit and with rounded activations."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gsparse.api.operator import Operator
from gsparse.core.precision import FP16
from gsparse.core.xp import to_host
from gsparse.matrices.csr import FP8, FP8_DYNAMIC
from gsparse.matrices.fp8 import rounded_tokens
from gsparse.matrices.pruning import pruned_weights
from gsparse.matrices.quantisation import dequantise, quantise, to_codes
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.product import Product
from gsparse.ops.spmm.tiles import encoding
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import LIKE_H100, Emulator
from tests.ops.spmm.tiles.cases import laid_out, stored
from tests.ops.spmm.tiles.test_quantised import assert_decodes, each_format, quantised_patchwork
from tests.planning import bench_for
from tests.products import assert_rounds_from

slow = pytest.mark.slow


def operator_of(matrix, format, device, **options):
    plan = TilesPlan(format, quantize=matrix.quantize, **options)
    if objection := plan.unsupported(matrix, device.hardware):
        pytest.skip(objection)
    product = Product(plan, plan.encoder(matrix)(matrix.values), Problem(plan.panel), device)
    return Operator(product, matrix.nnz, False, None)


def with_scales(matrix, values):
    """Return the matrix with its codes and other scales."""
    scales = replace(matrix.scales, values=matrix.xp.asarray(values, np.float32).reshape(-1, 1))
    return dequantise(matrix, to_codes(matrix, matrix.scales), scales)


@each_format
def test_decoding_restores_the_pattern_the_weights_and_the_scales(format, device, monkeypatch):
    monkeypatch.setattr(encoding, "SLAB_WEIGHTS", 2**15)
    for seed, name in enumerate(["fp8", "fp8-dynamic", "fp8"]):
        shape = np.random.default_rng(seed).integers(1, 300, 2).tolist()
        assert_decodes(quantised_patchwork(format, name, ["fp16", "bf16"][seed % 2], shape, device.xp, seed), format)
    for shape in [(0, 0), (0, 70), (70, 0), (70, 130)]:
        assert_decodes(quantise(stored(scipy.sparse.csr_array(shape), device.xp), FP8), format)


def test_a_two_four_tile_has_the_order_of_the_fp8_tensor_cores():
    matrix = quantise(pruned_weights(64, 64, "2:4", 0.5, FP16), FP8)
    codes, places = to_codes(matrix, matrix.scales).reshape(64, 32), matrix.indices.reshape(64, 32) % 4
    encoded = encoding.encode(matrix, "tile_2_4")
    assert encoded.tile_bytes == 2560
    registers, metadata = encoded.data[:2048].reshape(4, 32, 4, 4), encoded.data[2048:2560].view(np.uint32)
    for strip, first_row in enumerate(encoded.data[2560:2576].view(np.uint32)):
        for lane, i in np.ndindex(32, 4):
            own = codes[first_row + lane // 4 + 8 * (i % 2), 16 * (i // 2) + 4 * (lane % 4) :][:4]
            assert registers[strip, lane, i].tolist() == np.where(own, own, 0x80).tolist()
            named = places[first_row + lane // 4 + 8 * (lane % 2), 16 * (lane % 4 // 2) :][:16]
            assert (metadata[32 * strip + lane] >> 2 * np.arange(16) & 3).tolist() == named.tolist()
    assert encoded.data[encoded.scales_start :][:256].tobytes() == matrix.scales.values.tobytes()


def assert_holds_the_weights(format, precision, options, layout, device):
    matrix = quantised_patchwork(format, "fp8", precision, (150, 232), device.xp, seed=10)
    op, dense, panel = operator_of(matrix, format, device, **options), matrix.to_scipy().toarray(), options["panel"]
    for start in range(0, 232, panel):
        columns = np.eye(232, panel, -start)
        assert_rounds_from(op(laid_out(device, columns, layout, op.dtype)), dense @ columns)


@each_format
@pytest.mark.parametrize(
    ("precision", "options", "layout"),
    [
        ("fp16", {"panel": 64, "resident": 8, "bulk": True, "split": 3, "k_warps": 2}, "column"),
        pytest.param("bf16", {"panel": 32, "row_warps": 2, "split": 0, "stages": 3}, "row", marks=slow),
    ],
)
def test_the_kernels_multiply_by_exactly_the_dequantised_weights(format, precision, options, layout, device):
    assert_holds_the_weights(format, precision, options, layout, device)


@slow
@each_format
def test_a_gpu_without_instructions_for_e4m3(format):
    device = Emulator(hardware=replace(LIKE_H100, arch=80))
    assert_holds_the_weights(format, "fp16", {"panel": 64, "resident": 8}, "column", device)


@slow
@each_format
def test_a_checkpoints_scales_may_be_any_numbers(format, device):
    scales = np.random.default_rng(0).uniform(-0.01, 0.01, 150) * (np.arange(150) != 7)
    matrix = with_scales(quantised_patchwork(format, "fp8", "bf16", (150, 64), device.xp), scales)
    op = operator_of(matrix, format, device, panel=64, resident=8)
    assert_rounds_from(op(laid_out(device, np.eye(64), "column", op.dtype)), matrix.to_scipy().toarray())
    decoded = op._product.encoding.decode()
    np.testing.assert_array_equal(to_host(decoded.scales.values), to_host(matrix.scales.values))
    np.testing.assert_array_equal(decoded.to_scipy().data, matrix.to_scipy().data)


@each_format
@pytest.mark.parametrize("name", [pytest.param("fp8", marks=slow), "fp8-dynamic"])
def test_the_checks_of_a_search_pass_it_and_fail_a_wrong_scale(format, name, device):
    bench = bench_for(quantised_patchwork(format, name, xp=device.xp), Problem(5, "column"), device)
    plan, matrix = TilesPlan(format, quantize=name, bulk=device.hardware.arch == 90), bench.operation.matrix
    assert bench.trial(plan).measurement.verified
    product, scales = bench.workload.prepare(plan), to_host(matrix.scales.values).copy()
    scales[77] *= 1.125
    product.encoding = encoding.encode(with_scales(matrix, scales), format)
    assert not bench.measure(product).verified


@slow
@each_format
@pytest.mark.parametrize("layout", ["row", "column"])
def test_a_token_that_is_not_finite_becomes_nan_and_spoils_no_other(format, layout, device):
    matrix = quantised_patchwork(format, "fp8-dynamic", "bf16", (150, 232), device.xp)
    matrix = with_scales(matrix, np.full(150, 2.0**-8))
    op = operator_of(matrix, format, device, panel=32, split=2)  # At another width, sums of 14 bits could serve.
    b = (np.random.default_rng(0).standard_normal((232, 32)) * 3.0 ** np.arange(32)).astype(op.dtype).astype(np.float32)
    b[:, 2], b[5, 3], b[231, 17] = 0, np.inf, np.nan
    result = to_host(op(laid_out(device, b, layout, op.dtype))).astype(np.float64)
    finite, a, rounded = np.isfinite(b).all(axis=0), matrix.to_scipy(), rounded_tokens(b)
    assert np.isnan(result[:, ~finite]).all()
    assert (abs(result - a @ rounded) <= 2**-8 * abs(a @ rounded) + 1e-5 * (abs(a) @ abs(rounded)))[:, finite].all()
    assert not result[:, 2].any()


@slow
@each_format
def test_a_sum_of_codes_that_overflows_is_computed_again(format, device):
    matrix = quantise(stored(scipy.sparse.csr_array([[0.5, 0, 0, 0.25], [0, 1, 0, 0]]), device.xp, "bf16"), FP8)
    op = operator_of(matrix, format, device)
    result = op(laid_out(device, np.full((4, 1), 2.0**126), "column", op.dtype))
    assert_rounds_from(result, np.array([[0.75], [1]]) * 2.0**126)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision", "format", "options"),
    [
        ("fp8", "fp16", "tile_bitmap", {"panel": 64, "row_warps": 4, "k_warps": 2, "resident": 8, "warpgroup": True}),
        ("fp8-dynamic", "bf16", "tile_2_4", {"panel": 64, "resident": 8, "split": 2, "cluster": True}),
        ("fp8", "bf16", "tile_bitmap", {"expand": True}),
        ("fp8", "fp16", "tile_2_4", {"expand": True}),
    ],
)
def test_the_wide_plans(name, precision, format, options):
    gpu, columns = open_device("cuda"), options.get("panel", 256)
    bench = bench_for(quantised_patchwork(format, name, precision, xp=gpu.xp), Problem(columns, "column"), gpu)
    assert bench.trial(TilesPlan(format, quantize=name, bulk=True, **options)).measurement.verified


@pytest.mark.parametrize(("pattern", "format", "nbytes"), [("2:4", "tile_2_4", 0.628), ("random", "tile_bitmap", 0.73)])
def test_the_bytes_per_weight(pattern, format, nbytes):
    matrix = quantise(pruned_weights(512, 2048, pattern, 0.5, FP16), FP8)
    assert encoding.encode(matrix, format).data.nbytes / 2**20 == pytest.approx(nbytes, abs=0.002)


@slow
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (70, 131)], ids=str)
def test_rounded_tokens_with_odd_shapes_an_unaligned_b_and_all_factors(shape, device):
    dense = np.random.default_rng(0).integers(-2, 3, shape).astype(float)
    op = operator_of(quantise(stored(scipy.sparse.csr_array(dense), device.xp), FP8_DYNAMIC), "tile_bitmap", device)
    b, old = np.random.default_rng(1).choice([-4.0, 0, 1, 2], (shape[1] + 1, 11)), np.ones((shape[0], 11))
    out, bias = laid_out(device, old, "row"), laid_out(device, np.arange(shape[0]), "row")
    op(laid_out(device, b, "column")[1:], out=out, bias=bias, alpha=-0.5, beta=2)
    wanted = -0.5 * dense @ b[1:] + np.arange(shape[0])[:, None] + 2 * old
    np.testing.assert_allclose(to_host(out), wanted, atol=1e-4)
