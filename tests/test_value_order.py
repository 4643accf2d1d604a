"""New values for a matrix that was not given as sorted CSR."""

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse as sp

import gsparse
from gsparse.matrices.convert import to_exact_csr
from gsparse.matrices.given_order import given_order
from tests.given_forms import FORMS, drawn
from tests.matrix_cases import with_dense_tiles
from tests.products import assert_multiplies, untuned

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def compiled(matrix, device_name):
    return untuned(matrix, device_name, precision="fp32")


def assert_holds(op, dense):
    np.testing.assert_array_equal(np.stack([op @ column for column in np.eye(op.shape[1])], axis=1), dense)


@pytest.mark.parametrize("form", FORMS)
def test_a_bare_vector_is_refused_and_each_named_order_is_followed(form, device_name):
    (values, matrix, dense), op = drawn(form, 1), compiled(drawn(form, 0)[1], device_name)
    for bare in (values.ravel(), sp.csr_array(dense).data):
        with pytest.raises(gsparse.Error, match='ambiguous: pass order="given"'):
            op.update_values(bare)
    assert_holds(op, drawn(form, 0)[2])
    for factor, given in enumerate([values, 2 * values.ravel(), (3 * values).tolist()], start=1):
        op.update_values(given, order="given")
        assert_holds(op, factor * dense)
    op.update_values(-sp.csr_array(dense).data, order="csr")
    assert_holds(op, -dense)
    op.update_values(matrix)
    assert_holds(op, dense)


@pytest.mark.parametrize("form", ["coo", "duplicates", "bsr", "dia"])
def test_the_transpose_takes_values_in_the_same_given_order(form, device_name):
    (values, _, dense), op = drawn(form, 1), compiled(drawn(form, 0)[1], device_name)
    with pytest.raises(gsparse.Error, match="ambiguous"):
        op.T.update_values(values.ravel())
    op.T.update_values(values, order="given")
    assert_holds(op, dense)
    assert_holds(op.T, dense.T)


def test_the_transpose_of_csr_is_given_as_csc_and_that_of_csc_as_csr(device_name):
    values, by_column, dense = drawn("csc", 1)
    by_row = by_column.tocsr()
    op = compiled(2 * by_row, device_name)
    with pytest.raises(gsparse.Error, match="ambiguous"):
        op.T.update_values(by_row.T.data)
    op.T.update_values(by_row.T.data, order="given")
    assert_holds(op, dense)
    op = compiled(2 * by_column, device_name)
    op.T.update_values(values)
    assert_holds(op, dense)


@pytest.mark.parametrize("convert", [sp.csr_matrix, sp.coo_array, sp.lil_array, np.asfortranarray])
@pytest.mark.parametrize("order", [None, "given", "csr"])
def test_an_order_that_equals_sorted_csr_needs_no_name(convert, order, device_name):
    dense = drawn("coo", 0)[2]
    op = compiled(convert(dense), device_name)
    op.update_values(2 * sp.csr_array(dense).data, order=order)
    assert_holds(op, 2 * dense)


@pytest.mark.parametrize("form", ["csc", "dia", "bsr"])
def test_a_diagonal_has_one_order_in_every_format(form, device_name):
    op = compiled(sp.eye_array(3, format=form), device_name)
    op.T.update_values([1, 2, 3])
    assert_holds(op, np.diag([1, 2, 3]))


def test_nothing_is_kept_for_sorted_csr_or_a_dense_array():
    dense = drawn("coo", 0)[2]
    orders = [given_order(A, to_exact_csr(A)) for A in (sp.csr_array(dense), sp.coo_array(dense), dense)]
    assert orders == ["csr", "csr", None]


def reloaded(op, tmp_path):
    op.save(tmp_path / "a.safetensors")
    return gsparse.load(tmp_path / "a.safetensors", device="emulator")


@pytest.mark.parametrize("form", FORMS)
def test_a_loaded_operator_still_refuses_a_bare_vector(form, tmp_path):
    (values, matrix, dense), op = drawn(form, 1), compiled(drawn(form, 0)[1], "emulator")
    op = reloaded(reloaded(op, tmp_path), tmp_path)
    with pytest.raises(gsparse.Error, match="ambiguous"):
        op.update_values(values.ravel())
    if form.endswith("csc"):
        op.update_values(values, order="given")
        assert_holds(op, dense)
    else:
        with pytest.raises(gsparse.Error, match="does not keep the order"):
            op.update_values(values, order="given")
    op.update_values(-matrix)
    assert_holds(op, -dense)


@pytest.mark.parametrize("convert", [sp.csr_array, np.asarray])
def test_a_loaded_operator_of_sorted_csr_takes_a_bare_vector(convert, tmp_path):
    dense = drawn("coo", 0)[2]
    op = reloaded(compiled(convert(dense), "emulator"), tmp_path)
    for factor, order in enumerate([None, "given"], start=2):
        op.update_values(factor * sp.csr_array(dense).data, order=order)
        assert_holds(op, factor * dense)


def test_a_file_that_names_no_order_has_no_given_one(tmp_path):
    path = tmp_path / "a.safetensors"
    metadata = {"format": "gsparse.operator", "version": "1", "shape": "[2, 2]", "precision": "fp64", "columns": "1"}
    safetensors.numpy.save_file({"bitmap": np.uint8([[1], [2]]), "values": np.ones(2)}, path, metadata)
    op = gsparse.load(path, device="emulator")
    with pytest.raises(gsparse.Error, match="does not keep the order"):
        op.update_values([2, 3], order="given")
    op.update_values([2, 3])
    assert_holds(op, np.diag([2, 3]))


def test_the_given_order_is_a_copy(device_name):
    values, matrix, dense = drawn("coo", 0)
    op = compiled(matrix, device_name)
    matrix.sum_duplicates()
    matrix.row[:] = 0
    op.update_values(2 * values, order="given")
    assert_holds(op, 2 * dense)


def test_duplicates_are_summed_before_they_are_rounded(device_name):
    op = untuned(sp.coo_array(([1, 1, 1], ([0, 0, 0], [0, 0, 0]))), device_name)
    op.update_values([1e6, 3, -1e6], order="given")
    assert_holds(op, [[3]])
    with pytest.raises(gsparse.Error, match="overflows fp16"):
        op.update_values([4e4, 4e4, 0], order="given")


def test_a_zero_on_a_diagonal_is_no_entry_and_must_stay_zero(device_name):
    op = compiled(sp.dia_array(([[1, 0, 3], [9, 4, 5]], [0, 1]), (3, 3)), device_name)
    op.update_values([[2, 0, 6], [7, 8, 1]], order="given")
    with pytest.raises(gsparse.Error, match="no entry"):
        op.update_values(np.ones((2, 3)), order="given")
    assert_holds(op, [[2, 8, 0], [0, 0, 1], [0, 0, 6]])


@pytest.mark.parametrize("strategy", ["banded", "segmented", "split", "tile_bitmap", "tile_block", "activations"])
def test_a_matrix_must_have_the_same_pattern(strategy, device_name, device):
    matrix = sp.csr_array(with_dense_tiles())
    matrix.data[::3] = 0
    op = untuned(matrix, device_name, strategy)
    for other in (matrix[::-1], matrix[:-1], sp.csr_array(matrix.toarray())):
        with pytest.raises(gsparse.Error, match="another pattern"):
            op.update_values(other)
    op.update_values(-matrix.tocsc())
    assert_multiplies(op, -matrix, device)


@pytest.mark.parametrize("order", ["coo", True, np.arange(2)])
def test_an_unknown_order_is_refused(order):
    with pytest.raises(gsparse.Error, match="unknown order"):
        compiled(np.eye(2), "emulator").update_values([1, 2], order=order)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["csc", "duplicates", "unsorted csr", "dia"])
def test_cupy_matrices_and_values_have_a_given_order(form):
    import cupy
    import cupyx.scipy.sparse

    def on_gpu(A):
        if A.format == "coo":
            parts = cupy.asarray(A.data), (cupy.asarray(A.row), cupy.asarray(A.col))
        else:
            parts = tuple(map(cupy.asarray, (A.data, A.offsets) if form == "dia" else (A.data, A.indices, A.indptr)))
        return getattr(cupyx.scipy.sparse, f"{A.format}_matrix")(parts, shape=A.shape)

    (values, matrix, dense), op = drawn(form, 1), compiled(on_gpu(drawn(form, 0)[1]), "cuda")
    with pytest.raises(gsparse.Error, match="ambiguous"):
        op.update_values(cupy.asarray(values.ravel()))
    op.update_values(cupy.asarray(2 * values), order="given")
    assert_holds(op, 2 * dense)
    op.update_values(on_gpu(matrix))
    assert_holds(op, dense)
