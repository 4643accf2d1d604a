"""Edges at which other sparse kernels are known to fail. fp16 is the precision that every strategy serves."""

import numpy as np
import pytest
import scipy.sparse

import gsparse
from tests import matrix_cases
from tests.matrix_cases import integers, scattered, with_row_lengths
from tests.products import (
    CUDA_CORE_STRATEGIES,
    STRATEGIES,
    TENSOR_CORE_STRATEGIES,
    assert_multiplies,
    assert_rounds_from,
    on_device,
    on_host,
    suited,
    untuned,
)


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture
def compiled(strategy, device_name):
    def matrix_and_operator(matrix):
        matrix = suited(matrix, strategy)
        return matrix, untuned(matrix, device_name, strategy)

    return matrix_and_operator


@pytest.fixture
def check(compiled, device):
    def check_matrix(matrix):
        matrix, op = compiled(matrix)
        assert_multiplies(op, matrix, device)

    return check_matrix


def test_shapes_off_the_tile_size(check):
    for rows, cols in [(1, 1), (1, 67), (67, 1), (15, 17), (65, 63), (129, 257)]:
        check(scattered(rows, cols, 0.6, seed=2))


def test_any_column_count(compiled, device):
    matrix, op = compiled(scattered(19, 45, 0.3))
    for columns in (0, 1, 3, 7, 8, 9, 24, 33, 64, 129):
        assert_multiplies(op, matrix, device, columns)


def test_no_nonzeros(check):
    check(scipy.sparse.csr_array((37, 21)))


def test_a_zero_dimension(compiled, device):
    for shape in [(0, 5), (5, 0), (0, 0)]:
        matrix, op = compiled(scipy.sparse.csr_array(shape))
        assert_multiplies(op, matrix, device)
        assert_multiplies(op, matrix, device, columns=0)
        assert_rounds_from(op @ on_device(device, np.ones(shape[1])), np.zeros(shape[0]))


def test_empty_rows_are_written_as_zeros(check):
    check(with_row_lengths([0, 0, 5, 0, 64, *[0] * 140, 1, 32, 0, 0], 80))


def test_one_row_holds_a_third_of_all_nonzeros(check):
    check(with_row_lengths([*[60] * 90, 6000, *[60] * 110], 6100))


def test_tiles_far_denser_than_the_mean(check):
    check(matrix_cases.with_dense_tiles())


def test_a_full_matrix(check):
    check(scattered(70, 130, 1.0))


def test_columns_around_the_limit_of_16_bit_indices(check):
    for cols in (65_535, 65_536, 65_538):
        check(matrix_cases.with_entries_in_last_columns(cols))


# Each takes the shape of a buffer for a view of r x c, and that view of the buffer.
VIEWS = {
    "transposed": (lambda r, c: (c, r), lambda buffer: buffer.T),
    "padded_rows": (lambda r, c: (r + 2, c + 16), lambda buffer: buffer[1:-1, 8:-8]),
    "odd_pitch": (lambda r, c: (r, c + 1), lambda buffer: buffer[:, :-1]),
    "unaligned": (lambda r, c: (r, c + 8), lambda buffer: buffer[:, 1:-7]),
    "strided": (lambda r, c: (2 * r, 3 * c), lambda buffer: buffer[::2, ::3]),
    "reversed": (lambda r, c: (r, c), lambda buffer: buffer[::-1, ::-1]),
}


def buffer_holding(values, view_name):
    buffer_shape, view = VIEWS[view_name]
    buffer = np.full(buffer_shape(*values.shape), np.nan)
    view(buffer)[...] = values
    return buffer


def test_strided_transposed_or_unaligned_b(compiled, device):
    matrix, op = compiled(scattered(37, 72, 0.3))
    B = integers((72, 24))
    for name, (_, view) in VIEWS.items():
        assert_rounds_from(op @ view(on_device(device, buffer_holding(B, name))), matrix @ B)


def test_strided_transposed_or_unaligned_out_is_written_and_nothing_around_it(compiled, device):
    matrix, op = compiled(scattered(37, 72, 0.3))
    B, old = integers((72, 24)), integers((37, 24), seed=1)
    for name, (_, view) in VIEWS.items():
        buffer = on_device(device, buffer_holding(old, name))
        op(on_device(device, B), out=view(buffer), beta=2)
        assert_rounds_from(buffer, buffer_holding(matrix @ B + 2 * old, name))


def test_b_broadcast_from_one_row(compiled, device):
    matrix, op = compiled(scattered(37, 72, 0.3))
    row = integers((1, 24))
    B = device.xp.broadcast_to(on_device(device, row), (72, 24))
    assert_rounds_from(op @ B, matrix @ row.repeat(72, axis=0))


def test_nan_already_in_out_is_not_read_for_split_rows(check):
    check(matrix_cases.with_split_rows())


def test_unsorted_and_duplicate_indices_and_the_callers_matrix_left_untouched(strategy, device_name, device):
    arrays = np.array([1.0, 2, 3, -1, 2, 2]), np.array([9, 0, 9, 4, 1, 4], np.int32), np.array([0, 3, 3, 6], np.int32)
    matrix = scipy.sparse.csr_array(tuple(array.copy() for array in arrays), shape=(3, 10))
    op = untuned(matrix, device_name, strategy)
    for now, before in zip((matrix.data, matrix.indices, matrix.indptr), arrays, strict=True):
        np.testing.assert_array_equal(now, before, strict=True)
    matrix.data[:] = 0  # nor does the operator depend on it afterwards
    assert_multiplies(op, scipy.sparse.csr_array(arrays, shape=(3, 10)), device)


def b_with_infinities(cols):
    """In the first and last rows, which padding is likeliest to point at."""
    B = integers((cols, 24))
    B[0, 0] = B[-1, 5] = np.inf
    return B


def test_an_infinity_in_b_reaches_only_the_rows_that_use_it(compiled, device):
    matrix, op = compiled(with_row_lengths([0, 1, 2, 3, 5, 33, 70, 0, 7] * 5, 70))
    B = b_with_infinities(70)
    assert 0 < np.isinf(matrix @ B)[:, 0].sum() < 45
    assert_rounds_from(op @ on_device(device, B), matrix @ B)


@pytest.mark.parametrize("strategy", CUDA_CORE_STRATEGIES)
def test_infinity_and_nan_in_a_stay_in_their_rows(compiled, device):
    matrix = scattered(64, 64, 0.5)
    matrix.data[[0, 500]] = np.inf, np.nan
    matrix, op = compiled(matrix)
    assert_multiplies(op, matrix, device)


@pytest.mark.parametrize("strategy", TENSOR_CORE_STRATEGIES)
def test_on_tensor_cores_infinity_and_nan_in_a_spoil_their_own_rows_alone(strategy, device_name, device):
    matrix = suited(scattered(64, 64, 0.5), strategy)
    matrix.data[[0, 500]] = np.inf, np.nan
    B = integers((64, 24))
    result, exact = on_host(untuned(matrix, device_name, strategy) @ on_device(device, B)), matrix @ B
    finite = np.isfinite(exact)
    assert (~finite).sum() == 2 * 24
    np.testing.assert_array_equal(np.isfinite(result), finite)
    np.testing.assert_array_equal(result[finite], exact[finite])


@pytest.mark.parametrize("strategy", TENSOR_CORE_STRATEGIES)
def test_tensor_cores_refuse_wider_precisions(strategy):
    matrix = suited(scattered(32, 64, 0.5), strategy)
    for precision in ("fp32", "fp64"):
        with pytest.raises(gsparse.Error, match=r"fp16|16-bit"):
            untuned(matrix, "emulator", strategy, precision)


def test_2_4_refuses_three_nonzeros_in_a_group_of_four():
    with pytest.raises(gsparse.Error, match=r"2:4|two|four"):
        untuned(np.array([[1, 0, 0, 1, 1, 1, 0, 1]]), "emulator", "tile_2_4")
