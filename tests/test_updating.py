"""New values for an operator."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.sparse import csr_array

import gsparse
from gsparse.api import saving
from gsparse.core.precision import PRECISIONS
from gsparse.runtime.device import address_of
from gsparse.runtime.devices import open_device
from tests.matrix_cases import integers, scattered, with_dense_tiles
from tests.products import STRATEGIES, WIDTHS, assert_multiplies, assert_rounds_from, on_device, suited, untuned

A = scattered(40, 40, 0.2)


def with_values(matrix, values):
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def values_with_zeros(count, share, seed):
    return np.where(np.random.default_rng(seed).random(count) < share, 0, integers(count, seed))


def address(op):
    return address_of(op._product.encoding.data)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_takes_new_values_in_place_and_saves_them(strategy, device_name, device, tmp_path):
    matrix, path = suited(with_dense_tiles(), strategy), tmp_path / "operator.safetensors"
    op = untuned(matrix, device_name, strategy)
    assert_multiplies(op, matrix, device)
    before = op.plan, op.nbytes, address(op)
    for seed, zeros in enumerate([0, 0.5, 1, 0], start=1):
        values = values_with_zeros(matrix.nnz, zeros, seed)
        op.update_values(values)
        assert (op.plan, op.nbytes, address(op)) == before
        assert_multiplies(op, with_values(matrix, values), device)
        op.save(path)
        saved = saving.read(path).matrix
        np.testing.assert_equal([saved.indptr, saved.indices, saved.values], [matrix.indptr, matrix.indices, values])


@pytest.mark.parametrize("strategy", ["banded", "split", "tile_bitmap", "tile_delta", "tile_block"])
def test_a_loaded_operator_takes_values_where_it_had_zeros(strategy, device_name, device, tmp_path):
    matrix, path = with_dense_tiles(), tmp_path / "operator.safetensors"
    zeroed = with_values(matrix, values_with_zeros(matrix.nnz, 0.99, seed=1))
    untuned(zeroed, device_name, strategy).save(path)
    op = gsparse.load(path, device=device_name)
    assert_multiplies(op, zeroed, device)
    op.update_values(matrix.data)
    assert_multiplies(op, matrix, device)


def test_updates_compile_nothing_and_arrange_the_pattern_once(device_name, device):
    op = untuned(A, device_name)
    assert_multiplies(op, A, device)
    plan_type = type(op._product.plan)
    with (
        mock.patch.object(plan_type, "encoder", autospec=True, side_effect=plan_type.encoder) as encoder,
        mock.patch.object(type(device), "launcher", side_effect=AssertionError),
    ):
        for seed in (1, 2, 3):
            op.update_values(integers(A.nnz, seed))
            assert_multiplies(op, with_values(A, integers(A.nnz, seed)), device)
    assert encoder.call_count == 1


@pytest.mark.parametrize("precision", PRECISIONS)
def test_values_of_any_real_type_are_converted_and_not_kept(precision, device_name, device):
    op = untuned(A, device_name, precision=precision)
    for seed, dtype in enumerate([np.int8, ">f4", *(each.dtype for each in PRECISIONS.values())], start=1):
        values = integers(A.nnz, seed)
        for given in (values.astype(dtype), np.repeat(-values, 2).astype(dtype)[::2]):
            expected = with_values(A, given.astype(np.float64))
            op.update_values(given)
            given[...] = 0
            assert_multiplies(op, expected, device, WIDTHS[precision])
    op.update_values(A.data.tolist())
    assert_multiplies(op, A, device, WIDTHS[precision])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_values_from_torch_may_be_a_parameter(precision, device_name, device):
    torch = pytest.importorskip("torch")
    op = untuned(A, device_name, precision=precision)
    places = ["cpu", "cuda"] if device_name == "cuda" and torch.cuda.is_available() else ["cpu"]
    for seed, dtype in enumerate([torch.float16, torch.bfloat16, torch.float32], start=1):
        for sign, place in zip((1, -1), places, strict=False):
            values = sign * integers(A.nnz, seed)
            op.update_values(torch.nn.Parameter(torch.tensor(values).to(place, dtype)))
            assert_multiplies(op, with_values(A, values), device, WIDTHS[precision])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_values_from_the_devices_own_library(precision, device_name, device):
    op = untuned(A, device_name, precision=precision)
    for seed, dtype in enumerate([np.int32, *(each.dtype for each in PRECISIONS.values())], start=1):
        op.update_values(on_device(device, integers(A.nnz, seed), dtype))
        assert_multiplies(op, with_values(A, integers(A.nnz, seed)), device, WIDTHS[precision])


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.ones(A.nnz - 1), rf"shape \({A.nnz},\)"),
        (np.ones((A.nnz, 1)), "shape"),
        (A.T, "another pattern"),
        (None, "shape"),
        (2.0, "shape"),
        (np.ones(A.nnz, complex), "real numbers"),
        (["1"] * A.nnz, "real numbers"),
        ([[1], [1, 2]], "rectangular"),
        (np.append(np.ones(A.nnz - 1), 1e6), "overflows fp16"),
    ],
)
def test_bad_values_change_nothing(values, reason, device_name, device):
    op = untuned(A, device_name)
    with pytest.raises(gsparse.Error, match=reason):
        op.update_values(values)
    assert_multiplies(op, A, device)


@pytest.mark.parametrize("strategy", ["banded", "split", "tile_bitmap"])
@pytest.mark.parametrize("shape", [(0, 0), (5, 7)])
def test_a_matrix_without_entries_takes_no_values(shape, strategy, device_name, device):
    op = untuned(csr_array(shape), device_name, strategy)
    op.update_values([])
    assert_multiplies(op, csr_array(shape), device)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["banded", "split", "tile_bitmap"])
def test_a_captured_graph_sees_new_values_but_cannot_hold_an_update(strategy):
    cupy = pytest.importorskip("cupy")
    matrix, B = with_dense_tiles(), integers((270, 24))
    op, b, stream = untuned(matrix, "cuda", strategy), cupy.asarray(B, np.float16), cupy.cuda.Stream(non_blocking=True)
    c = op @ b
    cupy.cuda.runtime.deviceSynchronize()
    with stream:
        stream.begin_capture()
        op(b, out=c)
        with pytest.raises(gsparse.Error, match="captured"):
            op.update_values(matrix.data)
        graph = stream.end_capture()
    values = values_with_zeros(matrix.nnz, 0.3, seed=1)
    op.update_values(values)
    graph.launch(stream)
    stream.synchronize()
    assert_rounds_from(c, with_values(matrix, values) @ B)


def test_the_manuals_examples_run(monkeypatch, tmp_path):
    root, names = Path(__file__).parents[1], {}
    (tmp_path / "matrix_example").symlink_to(root / "matrix_example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gsparse.api.compiling.open_device", lambda name: open_device("emulator"))
    first, *others = re.findall(r"```python\n(.*?)```", (root / "docs/guide/spmm.md").read_text("utf-8"), re.DOTALL)
    exec(first + next(example for example in others if "update_values" in example), names)
    assert names["op"] @ np.ones((216, 8)) == pytest.approx(2 * names["C"])
