"""An operator as a LinearOperator of SciPy and CuPy, and `gsparse.cg`."""

import sys
import types

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import linalg

import gsparse
from gsparse.api.linear_map import LinearMap
from gsparse.ops.cg.iteration import STEPS, source_of
from gsparse.runtime.nvcc import compile_cubin
from tests.matrix_cases import integers, scattered

A, X = scattered(30, 30, 0.3), integers((30, 4))
DENSE, SHIFT = A.toarray(), scipy.sparse.diags_array(np.arange(30.0))


def compiled(matrix, device, **options):
    return gsparse.compile(matrix, device=device, effort="none", strategy="warp_total", **options)


@pytest.fixture(scope="module")
def op(device_name):
    return compiled(A, device_name)


def test_scipy_takes_it_as_it_is_and_multiplies_a_block_in_one_call(op, monkeypatch):
    assert linalg.aslinearoperator(op) is op
    assert vars(LinearMap)["ndim"] == 2  # SciPy 1.18 reads it, and no longer has it in its class.
    calls, call = [], type(op).__call__
    monkeypatch.setattr(type(op), "__call__", lambda self, B: calls.append(B.shape) or call(self, B))
    assert_array_equal(op.matmat(X), A @ X)
    assert_array_equal(op.rmatmat(X), A.T @ X)
    assert calls == [X.shape] * 2


def test_cupys_class_becomes_a_base_once_its_solvers_are_imported(monkeypatch):
    solvers = types.SimpleNamespace(LinearOperator=type("LinearOperator", (), {"matmat": None}))
    monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse.linalg", solvers)
    op = compiled(A, "emulator")
    assert isinstance(op, gsparse.Operator)
    for each, matrix in (op, A), (op.T, A.T), (2 * op, 2 * A):
        assert isinstance(each, solvers.LinearOperator)
        assert_array_equal(each.matmat(X), matrix @ X)


@pytest.mark.parametrize(
    "combine",
    [
        lambda A, S: 2 * A,
        lambda A, S: A * np.float32(0.5),
        lambda A, S: (1 - 2j) * A,
        lambda A, S: -A / 4,
        lambda A, S: A + A.T,
        lambda A, S: A - S,
        lambda A, S: S - A,
        lambda A, S: A.T @ A,
        lambda A, S: A @ S,
        lambda A, S: S @ (1j * A),
    ],
)
def test_combinations_and_their_transposes(op, combine):
    combined, expected = combine(op, linalg.aslinearoperator(SHIFT)), combine(DENSE, SHIFT.toarray())
    assert (combined.shape, combined.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(combined @ X, expected @ X)
    assert_array_equal(combined.T @ X, expected.T @ X)
    assert_array_equal(combined.H @ X[:, 0], expected.conj().T @ X[:, 0])


def test_powers_sparse_terms_and_left_factors(op):
    assert_array_equal(op**2 @ X, A @ (A @ X))
    assert_array_equal(op**0 @ X, X)
    assert_array_equal((op - SHIFT) @ X, (A - SHIFT) @ X)
    assert_array_equal(X.T @ op, X.T @ A)
    assert_array_equal(X[:, 0].tolist() @ op, X[:, 0] @ A)
    assert_array_equal(op.dot(X), A @ X)


def test_a_tensor_as_the_left_factor(op):
    torch = pytest.importorskip("torch")
    assert (torch.tensor(X.T) @ op).tolist() == (X.T @ A).tolist()


@pytest.mark.parametrize("k", [0, 2, -29, 40])
def test_the_diagonals(op, k):
    assert_array_equal(op.diagonal(k), A.diagonal(k), strict=True)


def test_mistakes_in_combinations(op):
    other = linalg.aslinearoperator(np.ones((2, 3)))
    for mistake in lambda: op + other, lambda: op @ other, lambda: X @ op, lambda: op**-1, lambda: op.diagonal(0.5):
        with pytest.raises(gsparse.Error):
            mistake()


def test_scipys_solvers_on_a_complex_matrix(device_name):
    matrix, b = scipy.sparse.csr_array(A + 1j * A.T + 60 * scipy.sparse.eye_array(30)), X[:, 0] + 1j
    op = compiled(matrix, device_name)
    for x, *_ in (
        linalg.gmres(op, b, rtol=1e-10),
        linalg.bicg(op, b, rtol=1e-10),
        linalg.lsqr(op, b, atol=0, btol=1e-10),
    ):
        assert_allclose(matrix @ x, b, atol=1e-7)


@pytest.mark.gpu
def test_cupys_solvers_need_no_wrapper():
    import cupy
    from cupyx.scipy.sparse import linalg as solvers

    op = compiled(A + A.T, "cuda")
    assert solvers.aslinearoperator(op) is op
    expected = np.linalg.eigvalsh(DENSE + DENSE.T)[-2:]
    assert_allclose(np.sort(solvers.eigsh(op, 2, which="LA")[0].get()), expected)
    assert_array_equal((cupy.asarray(X.T) @ (2 * op)).get(), 2 * X.T @ (A + A.T))


# ---- Conjugate gradients


def definite(size, dtype=np.float64):
    """Return a tridiagonal matrix whose rows differ in scale, so that Jacobi's preconditioner helps."""
    off = -1 + 0.5j if np.dtype(dtype).kind == "c" else -1.0
    line = scipy.sparse.diags_array([np.conj(off), 4.0, off], offsets=[-1, 0, 1], shape=(size, size))
    scales = scipy.sparse.diags_array(np.random.default_rng(0).uniform(1, 3, size))
    return scipy.sparse.csr_array(scales @ line @ scales).astype(dtype)


def residual(matrix, x, b):
    return np.linalg.norm(b - matrix.astype(complex) @ x) / np.linalg.norm(b)


SYSTEM, RIGHT = definite(1100), np.random.default_rng(1).standard_normal(1100)


@pytest.fixture(scope="module")
def system(device_name):
    return gsparse.compile(SYSTEM, device=device_name, effort="none", strategy="thread_total")


@pytest.mark.parametrize("M", [None, "jacobi"])
@pytest.mark.parametrize("iterations", [1, 7])
def test_each_iterate_is_scipys(system, M, iterations):
    inverse, x0 = M and scipy.sparse.diags_array(1 / SYSTEM.diagonal()), np.ones(1100)
    x, status = gsparse.cg(system, RIGHT, x0, maxiter=iterations, M=M)
    assert status == iterations
    assert_allclose(x, linalg.cg(SYSTEM, RIGHT, x0, maxiter=iterations, M=inverse)[0], atol=1e-12)
    assert (x0 == 1).all()


def test_it_stops_where_scipy_does(system):
    x, status = gsparse.cg(system, RIGHT, rtol=1e-3)
    assert status == 0
    assert_allclose(x, linalg.cg(SYSTEM, RIGHT, rtol=1e-3)[0], atol=1e-12)


@pytest.mark.parametrize(("a_type", "rtol"), [(np.complex128, 1e-12), (np.float32, 1e-6)])
def test_complex_systems(a_type, rtol, device_name):
    matrix, b = definite(50, a_type), RIGHT[:50] + 1j * RIGHT[50:100]
    x, status = gsparse.cg(compiled(matrix, device_name), b, rtol=rtol, M="jacobi")
    assert (status, x.dtype) == (0, np.result_type(a_type, 1j))
    assert residual(matrix, x, b) < 1.1 * rtol


def test_a_tolerance_that_the_precision_cannot_reach_is_no_success(device_name):
    matrix = definite(50, np.float32)
    x, status = gsparse.cg(compiled(matrix, device_name), RIGHT[:50], rtol=1e-12)
    assert 0 < status < 500
    assert residual(matrix, x, RIGHT[:50]) < 1e-6


@pytest.mark.parametrize("matrix", [[[0.0, 1], [1, 0]], [[0.0, 0], [0, 1]], [[np.nan, 0], [0, 1]]])
def test_a_breakdown_is_no_success(matrix, device_name):
    x, status = gsparse.cg(compiled(np.array(matrix), device_name), [1, 0])
    assert status > 0
    assert np.isfinite(x).all()


def test_a_tolerance_in_float32_does_not_overflow(system):
    assert gsparse.cg(system, 1e20 * RIGHT, rtol=np.float32(1e-5), maxiter=1)[1] == 1


@pytest.mark.gpu
def test_b_on_another_device_than_the_operator_is_refused():
    with pytest.raises(gsparse.Error, match="but the operator is on emulator"):
        gsparse.cg(compiled(definite(50), "emulator"), pytest.importorskip("cupy").ones(50))


def test_a_right_side_of_zeros_and_an_empty_system(system, device_name):
    x, status = gsparse.cg(system, np.zeros((1100, 1)), np.ones(1100))
    assert (x.shape, x.any(), status) == ((1100,), False, 0)
    x, status = gsparse.cg(compiled(np.zeros((0, 0)), device_name), [])
    assert (x.shape, status) == ((0,), 0)


@pytest.mark.parametrize(
    "library", ["torch", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cuda", "cupy"))]
)
def test_x_is_in_the_library_of_b(library):
    module = pytest.importorskip("cupy" if library == "cupy" else "torch")
    b = module.asarray(RIGHT[:50], **{"device": "cuda"} if library == "cuda" else {})
    x, status = gsparse.cg(compiled(definite(50), "emulator" if library == "torch" else "cuda"), b, M="jacobi")
    assert (type(x), x.device, status) == (type(b), b.device, 0)
    assert residual(definite(50), np.array(x.tolist()), RIGHT[:50]) <= 1e-5
    assert b.tolist() == RIGHT[:50].tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"A": SYSTEM}, "an operator from gsparse.compile"),
        ({"b": RIGHT[1:]}, r"b must have shape \(1100,\)"),
        ({"b": RIGHT * np.nan}, "infinity or NaN"),
        ({"b": RIGHT * 1e-170}, "underflow"),
        ({"x0": 1j * RIGHT}, "x0 must be a dense array of real numbers"),
        ({"rtol": -1}, "rtol must be"),
        ({"maxiter": 0}, "maxiter must be"),
        ({"M": SYSTEM}, "M must be"),
    ],
)
def test_mistakes_in_a_solve(system, mistake, message):
    with pytest.raises(gsparse.Error, match=message):
        gsparse.cg(**{"A": system, "b": RIGHT} | mistake)


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("real", "arch"), [("float", 75), ("double", 90)])
def test_nvcc_compiles_each_step(step, real, arch):
    assert compile_cubin(source_of(step, real), arch).spill_bytes == 0


@pytest.mark.parametrize("scale", [1e-36, 1e-44, 1e-50])
def test_a_right_side_that_fp32_would_round_away_is_refused(scale):
    op = gsparse.compile(np.eye(4, dtype=np.float32), device="emulator")
    with pytest.raises(gsparse.Error, match="underflow in fp32"):
        gsparse.cg(op, np.full(4, scale))
    assert gsparse.cg(op, np.zeros(4))[1] == gsparse.cg(op, np.full(4, 1e-25))[1] == 0
