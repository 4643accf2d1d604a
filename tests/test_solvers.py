"""An Operator as solvers use it: its transpose, as a LinearOperator, and in the examples."""

import gc
import importlib
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import gsparse
from gsparse.core.xp import to_host
from gsparse.matrices.generators import stencil27
from tests.matrix_cases import awkward, integers, scattered, thinned_to_2_4
from tests.products import assert_multiplies, untuned

ROOT = Path(__file__).parents[1]


def with_values(matrix, values):
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def compiled(matrix, device_name, **options):
    return gsparse.compile(matrix, device=device_name, effort="none", **options)


@pytest.mark.parametrize("seed", range(4))
def test_the_transpose_multiplies(seed, device, device_name):
    matrix = awkward(seed)
    op = compiled(matrix, device_name, columns=8)
    assert (op.T.shape, op.T.dtype) == (matrix.shape[::-1], op.dtype)
    assert op.T is op.T
    assert op.T.T is op
    assert_multiplies(op.T, matrix.T, device, 8)


def test_the_transpose_keeps_a_strategy_only_if_that_can_serve_it(device, device_name):
    matrix = thinned_to_2_4(scattered(64, 64, 0.9))
    assert untuned(matrix, device_name, "warp_total").T.plan.name == "warp_total"
    op = compiled(matrix, device_name, columns=24, precision="fp16", strategy="tile_2_4")
    assert op.T.plan.name != "tile_2_4"
    assert_multiplies(op.T, matrix.T, device)


def test_new_values_for_either_reach_both(device, device_name):
    matrix = scipy.sparse.csr_array(scattered(30, 50, 0.2))
    op = compiled(matrix, device_name, columns=8)
    transpose = op.T
    for seed in (1, 2):
        matrix = with_values(matrix, integers(matrix.nnz, seed))
        op.update_values(matrix.data)
        assert_multiplies(transpose, matrix.T, device, 8)
    flipped = with_values(matrix.T.tocsr(), integers(matrix.nnz, 3))
    transpose.update_values(flipped.data, order="csr")
    assert_multiplies(transpose, flipped, device, 8)
    assert_multiplies(op, flipped.T, device, 8)


def test_a_transpose_outlives_its_operator_and_does_not_keep_it(tmp_path):
    matrix = scattered(9, 5, 0.5)
    compiled(matrix, "emulator").save(tmp_path / "a.safetensors")
    op = gsparse.load(tmp_path / "a.safetensors", device="emulator")
    transpose, op = op.T, weakref.ref(op)
    assert op() is None
    np.testing.assert_array_equal(transpose.T @ np.ones(5), matrix @ np.ones(5))


@pytest.mark.parametrize("options", [{"strategy": {"activations": {"threshold": 0.5}}}, {"quantize": "int4"}])
def test_a_transpose_behaves_alike_whether_or_not_its_operator_was_collected(options, device_name):
    weights, values, B = np.random.default_rng(0).standard_normal((3, 64, 64)).astype(np.float16)

    results = []
    for collected in (False, True):
        op = compiled(weights, device_name, columns=8, **options)
        transpose, plan, before = op.T, op.plan, op @ B[:, :8]
        if collected:
            del op
        transpose.update_values(values.ravel())
        results.append([transpose @ B[:, :8], transpose.T @ B[:, :8]])
        assert transpose.T.plan == plan
        assert transpose.T.T is transpose
        assert not np.array_equal(results[-1][1], before)
    np.testing.assert_array_equal(*results)


def test_an_operator_and_its_transpose_are_freed_without_a_collection():
    gc.disable()
    try:
        transpose = compiled(scattered(9, 5, 0.5), "emulator").T
        transpose.update_values(scattered(9, 5, 0.5).T)
        memory = [weakref.ref(each._product) for each in (transpose, transpose.T)]
        del transpose
        assert [each() for each in memory] == [None, None]
    finally:
        gc.enable()


def test_the_librarys_solvers_take_an_operator(device, device_name):
    xp = device.xp
    linalg = scipy.sparse.linalg if xp is np else importlib.import_module("cupyx.scipy.sparse.linalg")
    square, tall = stencil27(5), scattered(40, 6, 0.5)
    x, failed = linalg.cg(
        compiled(square, device_name, precision="fp64"), xp.asarray(square @ np.ones(125)), rtol=1e-12
    )
    assert not failed
    np.testing.assert_allclose(to_host(x), 1)
    op = compiled(tall, device_name, precision="fp64")
    np.testing.assert_allclose(to_host(linalg.lsmr(op, xp.asarray(tall @ np.ones(6)), atol=1e-12, btol=1e-12)[0]), 1)
    np.testing.assert_array_equal(to_host(linalg.aslinearoperator(op).H @ xp.ones((40, 2))), tall.T @ np.ones((40, 2)))


def run_example(name, argument, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(argument)])
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.filterwarnings("ignore:.*no GPU")
def test_the_example_of_conjugate_gradients_solves_its_system(monkeypatch):
    found = run_example("conjugate_gradients.py", 6, monkeypatch)
    np.testing.assert_allclose(stencil27(6) @ to_host(found["x"]), 1, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*no GPU")
def test_the_example_of_pagerank_finds_the_stationary_distribution(monkeypatch, tmp_path):
    links = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    np.save(tmp_path / "links.npy", links)
    rank = run_example("pagerank.py", tmp_path / "links.npy", monkeypatch)["rank"]
    links[3] = 1  # a node without links leads anywhere
    steps = 0.85 * links / links.sum(axis=1, keepdims=True) + 0.15 / 4
    np.testing.assert_allclose([*rank @ steps, rank.sum()], [*rank, 1])


@pytest.mark.parametrize(("name", "cause"), [(None, "python examples/pagerank.py"), ("bibd_9_5.mtx", "must be square")])
def test_the_example_of_pagerank_names_a_mistake(name, cause, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pagerank.py", *([str(ROOT / "matrix_example" / name)] if name else [])])
    with pytest.raises(SystemExit, match=cause):
        runpy.run_path(str(ROOT / "examples" / "pagerank.py"))
