import ctypes
import itertools

import numpy as np
import pytest

from gsparse.core.errors import InputError
from gsparse.core.precision import PRECISIONS
from gsparse.runtime.cublas import WORKSPACE_BYTES, accepts, column_major_problem, gemm, leading_dimension
from gsparse.runtime.device import View

SHAPES = [(5, 3, 7), (5, 1, 7), (1, 3, 7), (5, 3, 1), (1, 1, 7), (1, 1, 1)]  # M, N, K
ORDERS = list(itertools.product("CF", repeat=3))


def padded(values, order, padding):
    return np.asarray(np.pad(values, (0, padding)), order=order)


def view_without(padding, array):
    return View.of(array)._replace(rows=array.shape[0] - padding, columns=array.shape[1] - padding)


def as_blas_reads(operand, rows, columns):
    stored_rows, stored_columns = (columns, rows) if operand.transposed else (rows, columns)
    assert operand.leading >= stored_rows
    memory = (ctypes.c_double * ((stored_columns - 1) * operand.leading + stored_rows)).from_address(operand.pointer)
    stored = np.ndarray((stored_rows, stored_columns), np.float64, memory, strides=(8, 8 * operand.leading))
    return stored.T if operand.transposed else stored


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_every_mix_of_layouts_becomes_one_column_major_product(m, n, k, padding):
    rng = np.random.default_rng(0)
    for orders in ORDERS:
        values = rng.random((m, k)), rng.random((k, n)), np.full((m, n), np.nan)
        a, b, c = (padded(array, order, padding) for array, order in zip(values, orders, strict=True))
        problem = column_major_problem(*(view_without(padding, array) for array in (a, b, c)))

        assert not problem.out.transposed
        left = as_blas_reads(problem.left, problem.m, problem.k)
        right = as_blas_reads(problem.right, problem.k, problem.n)
        as_blas_reads(problem.out, problem.m, problem.n)[...] = left @ right
        np.testing.assert_allclose(c, a @ b)


@pytest.mark.parametrize("unused", [-3, 0, 1, 2**40])
def test_the_stride_of_an_axis_of_length_one_is_ignored(unused):
    column, strided_column = View(0, 5, 1, 1, unused), View(0, 5, 1, 3, unused)
    assert (leading_dimension(column, "column"), leading_dimension(column, "row")) == (5, 1)
    assert (leading_dimension(strided_column, "column"), leading_dimension(strided_column, "row")) == (None, 3)
    assert accepts(View(0, 1, 1, unused, unused))


def test_an_empty_view_still_has_a_legal_leading_dimension():
    assert [leading_dimension(View(0, 5, 0, 0, 0), layout) for layout in ("column", "row")] == [5, 1]


@pytest.mark.parametrize("strides", [(8, 2), (0, 1), (1, 0), (1, 1), (-4, 1), (2**31, 1)])
def test_strided_broadcast_overlapping_reversed_and_huge_views_are_refused(strides):
    view, plain = View(0, 4, 4, *strides), View(0, 4, 4, 4, 1)
    assert not accepts(view)
    for operands in ((view, plain, plain), (plain, view, plain), (plain, plain, view)):
        with pytest.raises(InputError, match="row-major or column-major"):
            column_major_problem(*operands)


def test_shapes_must_agree():
    with pytest.raises(InputError, match="2 x 3 by 4 x 5 into 2 x 5"):
        column_major_problem(View(0, 2, 3, 3, 1), View(0, 4, 5, 5, 1), View(0, 2, 5, 5, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
def test_gemm_scales_and_accumulates_in_every_mix_of_layouts(precision):
    import cupy

    rng, workspace = np.random.default_rng(0), cupy.empty(WORKSPACE_BYTES, cupy.uint8)
    stream = cupy.cuda.get_current_stream().ptr
    for (m, n, k), orders in itertools.product(SHAPES[:3], ORDERS):
        a, b, c = (rng.integers(-3, 4, shape).astype(float) for shape in ((m, k), (k, n), (m, n)))
        hosts = [padded(precision.pack(x), order, 2) for x, order in zip((a, b, c), orders, strict=True)]
        arrays = [cupy.asarray(host, order=order) for host, order in zip(hosts, orders, strict=True)]
        views = [view_without(2, array) for array in arrays]
        gemm(*views, precision.name, stream, workspace.data.ptr, workspace.nbytes, alpha=2, beta=-1)
        result = precision.unpack(arrays[2].get(order=orders[2]))
        np.testing.assert_array_equal(result, np.pad(2 * a @ b - c, (0, 2)), f"{m, n, k} {orders}")
