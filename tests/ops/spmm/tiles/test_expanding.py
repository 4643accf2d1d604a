"""For very wide B, the tiles are written out dense and cuBLAS multiplies."""

from dataclasses import replace

import numpy as np
import pytest

from gsparse.core.precision import PRECISIONS
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.program import Operands
from gsparse.ops.spmm.tiles.encoding import encode
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.launch import build_program
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.runtime.device import View, address_of
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import LIKE_H100, Emulator
from tests.matrix_cases import integers, with_random_values
from tests.ops.spmm.tiles.cases import assert_product, assert_scaled_product, laid_out, operator_of, patchwork, stored
from tests.products import assert_rounds_from, assert_within_rounding

each_format = pytest.mark.parametrize("format", FORMATS)


def expand(plan, matrix, c, bias=None, beta=0.0, precision="fp16", hardware=LIKE_H100):
    """Run the first step of the expand path on the emulator, and return the dense matrix with its padding."""
    b, c = View(0, matrix.shape[1], c.shape[1], c.shape[1], 1), View.of(c)
    encoding = encode(stored(matrix, precision=precision), plan.name)
    program = build_program(plan, encoding, b, c, hardware, False).load(Emulator(seed=1, hardware=hardware))
    rows, cols = (-(-side // 64) * 64 for side in matrix.shape)
    scratch = np.full(program.scratch_with_beta.nbytes // 2, np.nan, PRECISIONS[precision].dtype)
    dense = scratch[: rows * cols].reshape(rows, cols)
    assert dense.nbytes <= program.scratch.nbytes
    program.steps[0](Operands(0, c.pointer, 0 if bias is None else address_of(bias), address_of(dense), 0, 3, beta), 0)
    return dense


@each_format
@pytest.mark.parametrize(("precision", "options"), [("fp16", {"bulk": True}), ("bf16", {"undo": 4})])
def test_the_dense_matrix_is_exact_and_c_is_left_alone(format, precision, options):
    matrix = with_random_values(patchwork(format, 150, 401), PRECISIONS[precision].dtype, seed=0)
    c = np.ones((150, 3), np.float16)
    dense = expand(TilesPlan(format, expand=True, **options), matrix, c, precision=precision)
    assert_rounds_from(dense[:150, :401], matrix.toarray())
    assert (c == 1).all()


@pytest.mark.parametrize(
    ("format", "quantize", "limit"), [("tile_bitmap", "", 512), ("tile_2_4", "", 1280), ("tile_2_4", "int4-g64", 768)]
)
def test_a_plan_for_narrow_b_expands_from_its_formats_limit(format, quantize, limit):
    plan, gpu = TilesPlan(format, bulk=True, quantize=quantize), replace(LIKE_H100, emulated=False)
    views = [Problem(columns, "column").view(4096) for columns in (limit - 1, limit)]
    sources = [plan.sources((4096, 4096), PRECISIONS["fp16"], view, view, gpu)[0] for view in views]
    assert ["a dense matrix for cuBLAS" in source for source in sources] == [False, True]


def test_full_delta_tiles_expand_on_a_gpu_with_little_shared_memory():
    matrix, hardware = patchwork("tile_delta", 128, 448), replace(LIKE_H100, arch=86, shared_bytes=101_376)
    dense = expand(TilesPlan("tile_delta", expand=True), matrix, np.ones((128, 3), np.float16), hardware=hardware)
    assert_rounds_from(dense, matrix.toarray())


@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize("beta", [0, 2])
def test_with_a_bias_c_is_made_ready_for_cublas_to_add_to(layout, beta):
    plan, old, bias = TilesPlan("tile_bitmap", bulk=True, expand=True), integers((150, 300)), integers(150, seed=1)
    c = laid_out(Emulator(), old if beta else np.nan * old, layout)
    expand(plan, patchwork(plan.name, 150, 401), c, bias.astype(np.float16), beta)
    assert_rounds_from(c, bias[:, None] + beta * old)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize(("columns", "layout"), [(256, "column"), (600, "row")])
def test_products_with_and_without_a_bias(format, columns, layout):
    gpu, matrix = open_device("cuda"), patchwork(format)
    op = operator_of(TilesPlan(format, bulk=True, expand=True), matrix, gpu)
    assert_product(op, matrix, gpu, columns, (layout, layout))
    for biased in (False, True):
        assert_scaled_product(op, matrix, gpu, columns, (layout, layout), biased)


@pytest.mark.gpu
def test_bf16_through_the_portable_copies_with_b_and_c_in_different_layouts():
    gpu, matrix = open_device("cuda"), patchwork("tile_delta", 299, 451)
    op = operator_of(TilesPlan("tile_delta", undo=4, expand=True), matrix, gpu, "bf16")
    B, out = integers((451, 256)), laid_out(gpu, np.full((299, 256), np.nan), "column", op.dtype)
    op(laid_out(gpu, B, "row", op.dtype), out=out)
    assert_within_rounding(out, matrix @ B, abs(matrix) @ abs(B), terms=451)


@pytest.mark.gpu
def test_a_plan_for_narrow_b_expands_in_a_captured_graph():
    gpu, matrix = open_device("cuda"), patchwork("tile_bitmap")
    op = operator_of(TilesPlan("tile_bitmap", bulk=True), matrix, gpu)
    B = integers((456, 600))
    device_b, out = laid_out(gpu, B, "column"), laid_out(gpu, np.zeros((300, 600)), "column")
    op(device_b, out=out)
    out.fill(np.nan)
    gpu.synchronize(0)

    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(gpu.xp.cuda.runtime.streamCaptureModeGlobal)
        op(device_b, out=out)
        op(device_b, out=out, beta=-2)
        graph = stream.end_capture()
        graph.launch(stream)
    stream.synchronize()
    assert_rounds_from(out, -(matrix @ B))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["column", "row"])
def test_two_of_four_takes_wide_b_without_expanding(layout):
    gpu, matrix = open_device("cuda"), patchwork("tile_2_4")
    assert_product(operator_of(TilesPlan("tile_2_4", bulk=True), matrix, gpu), matrix, gpu, 1100, (layout, layout))


@pytest.mark.gpu
def test_a_plan_that_expands_serves_narrow_b_too():
    gpu, matrix = open_device("cuda"), patchwork("tile_bitmap")
    assert_product(operator_of(TilesPlan("tile_bitmap", bulk=True, expand=True), matrix, gpu), matrix, gpu, 5)
