import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from gsparse.core.errors import InputError
from gsparse.core.precision import BF16, FP16, FP32, FP64, PRECISIONS
from gsparse.matrices import convert
from gsparse.matrices.convert import to_csr

DENSE = np.array([[0, 2, 0, 0, 0, -1], [0, 0, 0, 0, 0, 0], [3, 0, 0, 4, 0, 0], [0, 0, 0, 0, 5, 0]], np.float32)


def dense_of(csr):
    return csr.to_scipy().toarray()


def entries(values, rows, cols, shape=(2, 2)):
    return scipy.sparse.coo_array((values, (rows, cols)), shape=shape)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_every_scipy_format(layout, precision):
    csr = to_csr(scipy.sparse.csr_matrix(DENSE).asformat(layout), precision)
    assert np.array_equal(dense_of(csr), DENSE)
    assert (csr.indptr.dtype, csr.indices.dtype, csr.values.dtype) == (np.int64, np.int32, precision.storage)


def test_blocks_keep_their_zeros():
    csr = to_csr(scipy.sparse.bsr_array(DENSE, blocksize=(2, 3)), FP32)
    assert np.array_equal(dense_of(csr), DENSE)
    assert csr.nnz == 24


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f4", np.longdouble, np.int8, np.int64, bool])
def test_dense_arrays_of_any_real_type(dtype, precision):
    array = DENSE.astype(dtype)
    csr = to_csr(array.T, precision)
    assert np.array_equal(dense_of(csr), array.T.astype(float))
    assert csr.nnz == 5


def test_nested_lists_and_masked_arrays():
    assert np.array_equal(dense_of(to_csr(DENSE.tolist(), FP32)), DENSE)
    assert to_csr(np.ma.masked_less(DENSE, 3), FP32).values.tolist() == [3, 4, 5]


def test_slabs_join_up(monkeypatch):
    monkeypatch.setattr(convert, "_SLAB_ELEMENTS", 18)
    assert np.array_equal(dense_of(to_csr(DENSE, FP32)), DENSE)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 3)])
@pytest.mark.parametrize("make", [np.zeros, scipy.sparse.csr_array])
def test_no_nonzeros(make, shape):
    csr = to_csr(make(shape), BF16)
    assert (csr.shape, csr.nnz, csr.indptr.tolist()) == (shape, 0, [0] * (shape[0] + 1))


def test_the_pattern_does_not_depend_on_the_precision():
    csr = to_csr(np.array([[1e-30, -0.0, np.nan, np.inf]], ml_dtypes.bfloat16), FP16)
    assert csr.indices.tolist() == [0, 2, 3]
    np.testing.assert_array_equal(csr.values, [0, np.nan, np.inf])


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 3), st.integers(0, 4))))
def test_entries_are_sorted_and_summed_and_zeros_stay(triples):
    values, rows, cols = np.array(triples, int).reshape(-1, 3).T
    expected = np.zeros((4, 5))
    np.add.at(expected, (rows, cols), values)
    csr = to_csr(entries(values, rows, cols, (4, 5)), FP32)
    assert np.array_equal(dense_of(csr), expected)
    assert csr.indices.tolist() == [col for _, col in sorted(set(zip(rows, cols, strict=True)))]


@pytest.mark.parametrize(
    ("values", "total"), [(np.int8([100, 100, 100]), 300), (np.ones(3, bool), 3), (np.float32([1e8, 1, -1e8]), 1)]
)
def test_duplicates_are_summed_in_float64(values, total):
    assert to_csr(entries(values, [0] * 3, [1] * 3), FP32).values.tolist() == [total]


@pytest.mark.parametrize("indices", [[0, 1, 2], [2, 0, 2]])
def test_the_callers_arrays_are_neither_changed_nor_shared(indices):
    A = scipy.sparse.csr_array((np.float32([1, 2, 3]), np.int32(indices), np.int32([0, 3])), shape=(1, 3))
    csr = to_csr(A, FP32)
    assert (A.data.tolist(), A.indices.tolist(), A.indptr.tolist()) == ([1, 2, 3], indices, [0, 3])
    assert not np.shares_memory(csr.values, A.data)
    assert not np.shares_memory(csr.indices, A.indices)


@pytest.mark.parametrize(
    ("A", "precision", "cause"),
    [
        (DENSE * 1j, FP32, "complex"),
        (scipy.sparse.csr_array(DENSE * 1j), FP32, "complex"),
        (DENSE[0], FP32, "2 dimensions"),
        (scipy.sparse.coo_array(DENSE[0]), FP32, "2 dimensions"),
        ([[1, 2], [3]], FP32, "rectangular"),
        ([["1"]], FP32, "real numbers"),
        ("a.mtx", FP32, "got str"),
        (None, FP32, "got NoneType"),
        ([[70000]], FP16, "70000, which overflows fp16"),
        ([[1e39]], BF16, "overflows bf16"),
        (entries([6e4, 6e4], [0, 0], [0, 0]), FP16, "overflows fp16"),
        (entries([1e308, 1e308], [0, 0], [0, 0]), FP64, "overflows fp64"),
        (scipy.sparse.coo_array((2**31, 1)), FP32, "rows are past the limit"),
        (np.broadcast_to(0.0, (1, 2**31)), FP32, "columns are past the limit"),
    ],
)
def test_refusals(A, precision, cause):
    with pytest.raises(InputError, match=cause):
        to_csr(A, precision)


@pytest.mark.parametrize(
    ("layout", "array", "position", "value"),
    [
        ("csr", "indices", 0, 6),
        ("csr", "indices", 0, -1),
        ("csc", "indices", 0, 4),
        ("csr", "indptr", 1, 4),
        ("csr", "indptr", 0, 1),
        ("csr", "indptr", -1, 99),
        ("coo", "row", 0, 4),
    ],
)
def test_malformed_indices(layout, array, position, value):
    A = scipy.sparse.csr_array(DENSE).asformat(layout)
    getattr(A, array)[position] = value
    with pytest.raises(InputError, match=r"out of range|offsets"):
        to_csr(A, FP32)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64"])
@pytest.mark.parametrize("layout", ["strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"])
def test_torch_tensors(torch, layout, dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    tensor = torch.tensor(DENSE, dtype=getattr(torch, dtype), requires_grad=dtype == "float32").T
    if layout != "strided":
        tensor = tensor.to_sparse(layout=getattr(torch, layout), blocksize=(3, 2) if "_bs" in layout else None)
    csr = to_csr(tensor.to(device), BF16)
    assert np.array_equal(dense_of(csr), DENSE.T)
    assert (csr.xp is not np) == (device == "cuda" and layout == "strided")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_duplicates_are_summed_in_float64(torch):
    tensor = torch.sparse_coo_tensor([[0, 0], [1, 1]], [256, 1], (1, 2), dtype=torch.bfloat16)
    assert to_csr(tensor, FP32).values.tolist() == [257]


def test_torch_tensors_without_real_values_are_refused(torch):
    for tensor in (torch.ones(2, 2, dtype=torch.cfloat), torch.ones(2, 2, device="meta"), torch.ones(2, 2, 2)):
        with pytest.raises(InputError):
            to_csr(tensor, FP32)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
def test_a_dense_cupy_array_stays_on_the_gpu(precision):
    cupy = pytest.importorskip("cupy")
    csr = to_csr(cupy.asarray(DENSE).T, precision)
    assert csr.xp is cupy
    assert np.array_equal(dense_of(csr), DENSE.T)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_cupy_sparse_matrices(layout):
    sparse = pytest.importorskip("cupyx.scipy.sparse")
    A = sparse.csr_matrix(scipy.sparse.csr_matrix(DENSE)).asformat(layout)
    assert np.array_equal(dense_of(to_csr(A, FP32)), DENSE)


def test_imports_stay_light(request):
    script = "import sys, gsparse.matrices.sources, gsparse.matrices.pruning; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=request.config.rootpath).split()
    assert not {"cupy", "hydra", "pandas", "requests", "torch"} & set(loaded)
