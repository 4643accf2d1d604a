"""An Operator as solvers use it: its transpose, as a LinearOperator, and in the examples."""

import csv
import gc
import importlib
import os
import runpy
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import gsparse
from gsparse.core.xp import to_host
from gsparse.evaluation import solving
from gsparse.matrices.generators import stencil27
from tests.matrix_cases import awkward, integers, scattered, thinned_to_2_4
from tests.products import assert_multiplies, untuned
from tests.test_docs import table_in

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


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="a time needs an idle machine: run it without -n")
@pytest.mark.parametrize("into_out", [False, True])
@pytest.mark.parametrize("longest_row", [27, 8000])  # a split row needs scratch memory
def test_a_call_with_cupy_arrays_costs_the_host_at_most_15_microseconds(longest_row, into_out):
    import cupy

    matrix = stencil27(20).tolil()
    matrix[0, :longest_row] = 1
    op = compiled(matrix, "cuda", precision="fp64")
    x, y = cupy.ones((2, 20**3))
    options = {"out": y, "alpha": -1.0, "beta": 1.0} if into_out else {}

    def microseconds():
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for _ in range(100):
            op(x, **options)
        return (time.perf_counter() - start) * 1e4

    typical = np.median([microseconds() for _ in range(51)])
    print(f"{typical:.1f} us a call")
    assert typical <= 15


@pytest.mark.gpu
def test_the_experiment_solves_with_both_matrices_in_as_many_iterations(tmp_path):
    solving.main(["--sides", "8", "--results", str(tmp_path)])
    cupy, ours = csv.DictReader((tmp_path / "solver.csv").read_text().splitlines())
    assert (cupy["status"], ours["status"], ours["contender"]) == ("verified", "verified", "gsparse")
    assert abs(int(cupy["iterations"]) - int(ours["iterations"])) <= 2


def test_the_experiment_gives_no_time_on_the_emulator(tmp_path, capsys):
    with pytest.raises(SystemExit):
        solving.main(["--device", "emulator", "--results", str(tmp_path)])
    assert "only on a GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_published_times_are_the_measured_ones():
    rows = list(csv.DictReader((ROOT / "results" / "h100" / "solver.csv").read_text().splitlines()))
    assert {row["status"] for row in rows} == {"verified"}
    expected = [
        [cupy["side"], *(row[column] for column in ("iterations", "solve_ms", "host_us") for row in (cupy, ours))]
        for cupy, ours in zip(rows[::2], rows[1::2], strict=True)
    ]
    header = ["side", "iterations, CuPy", "gsparse", "solve in ms, CuPy", "gsparse", "host us for `A @ x`, CuPy"]
    assert table_in("docs/library.md", [*header, "gsparse"]) == expected
