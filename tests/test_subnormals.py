"""Subnormals of float32 survive, though the GPU's atomic for floats and CuPy's own kernels flush them to zero."""

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.core.xp import to_host
from tests.ops.spgemm.operands import PANEL, TINY, TINY_BY_ROWS, analysed, with_lengths

# Small whole multiples of these add exactly. They are subnormal, normal with sums that cancel to subnormal, and on
# both sides of the size from which the GPU's atomic is used.
UNITS = [2.0**-149, 2.0**-128, 2.0**-102]
ATOMIC = {"thread": "nonzeros(32) BITMAP", "atomics": True}


@pytest.mark.parametrize("plan", [TINY, TINY_BY_ROWS, PANEL], ids=["evenly", "by rows", "panel"])
def test_long_rows_of_a_sparse_product(plan, device):
    rng = np.random.default_rng(0)
    a, b = with_lengths([1, 5, 30], 30, rng), with_lengths([100] * 30, 900, rng)
    for unit in UNITS:
        offsets, columns, values = map(to_host, analysed(device, plan, a * np.float32(unit), b).fill()[1:])
        c = scipy.sparse.csr_array((values.astype(np.float64), columns, offsets), (3, 900))
        np.testing.assert_array_equal(c.toarray() / unit, (a @ b).toarray())


def test_a_plan_that_adds_with_atomics(device_name):
    rng = np.random.default_rng(0)
    A, B = with_lengths([3000, 5, 900], 3000, rng), rng.integers(-3, 4, (3000, 3))
    op = gsparse.compile(A, columns=3, strategy=ATOMIC, device=device_name, effort="none")
    np.testing.assert_array_equal((op @ (B * UNITS)).astype(np.float64) / UNITS, A @ B)


def test_zeros_leave_a_subnormal_sum_alone(device_name):
    A = scipy.sparse.csr_array(np.ones((1, 3000), np.float32))
    B = np.zeros((3000, 2), np.float32)
    B[0, 0], B[:, 1] = 2.0**-140, 1
    op = gsparse.compile(A, columns=2, strategy=ATOMIC, device=device_name, effort="none")
    assert (op @ B).tolist() == [[2.0**-140, 3000]]


def test_a_dense_matrix_keeps_its_subnormals_in_each_precision(device, device_name):
    for given, precision in [(np.float32, None), (np.float32, "fp64"), (np.float64, "fp32"), (np.float64, "bf16")]:
        A = device.xp.asarray(np.array([[2.0**-130, -0.0]], given))
        op = gsparse.compile(A, precision=precision, device=device_name, effort="none")
        assert (op @ [2.0**10, np.inf]).astype(np.float64).tolist() == [2.0**-120]


@pytest.mark.gpu
@pytest.mark.parametrize("other", [np.float32, np.float64])
def test_subnormal_duplicates_on_a_gpu_are_summed(other):
    import cupy
    import cupyx.scipy.sparse

    values, zeros = cupy.asarray(np.float32([2.0**-140] * 2)), cupy.zeros(2, np.int32)
    A = cupyx.scipy.sparse.coo_matrix((values, (zeros, zeros)), (1, 1))
    B = cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(np.ones((1, 1), other)))
    assert gsparse.spgemm(A, B).data.get().tolist() == [2.0**-139]
