"""`compile` without a precision rounds nothing."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

import gsparse
from gsparse.matrices.generators import stencil27


def compiled(A, **options):
    return gsparse.compile(A, device="emulator", **options)


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        *((each, each) for each in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)),
        *((each, np.float64) for each in (bool, np.int8, np.uint64, np.longdouble, ">f8")),
        (ml_dtypes.float8_e4m3fn, np.float32),
    ],
)
def test_an_array_keeps_its_floating_type(given, taken):
    assert compiled(np.eye(2).astype(given)).dtype == taken


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "int32", "bool"])
def test_a_tensor_keeps_its_floating_type(name):
    torch = pytest.importorskip("torch")
    dense = torch.eye(2).to(getattr(torch, name))
    assert {compiled(A).dtype.name for A in (dense, dense.to_sparse())} == {name if "float" in name else "float64"}


@pytest.mark.parametrize("value", [0.1, 2**24 + 1, 2**60])
@pytest.mark.parametrize("convert", [list, np.array, sp.coo_array, sp.lil_matrix])
def test_no_value_is_rounded(convert, value):
    assert (compiled(convert([[value]])) @ [1]).tolist() == [value]


@pytest.mark.parametrize("convert", [np.array, sp.csr_array, "tensor"])
def test_an_integer_that_fp64_rounds_needs_a_precision(convert):
    A = (pytest.importorskip("torch").tensor if convert == "tensor" else convert)([[2**53 + 1]])
    with pytest.raises(gsparse.Error, match="int64 values that fp64 rounds"):
        compiled(A)
    assert (compiled(A, precision="fp64") @ [1]).tolist() == [2**53]


def test_quantised_weights_follow_a_type_of_16_bits_and_refuse_others():
    assert compiled(np.ones((16, 16), np.float16), quantize="int8").dtype == np.float16
    with pytest.raises(gsparse.Error, match="need the precision fp16 or bf16, not fp64"):
        compiled(np.ones((16, 16)), quantize="int8")


def test_a_solver_reaches_the_residual_that_it_reports():
    A, b = stencil27(4).astype(np.float64) / 3, np.random.default_rng(0).standard_normal(64)
    x, failed = scipy.sparse.linalg.cg(compiled(A), b, rtol=1e-12)
    assert not failed
    assert np.linalg.norm(A @ x - b) <= 2e-12 * np.linalg.norm(b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cupy_keeps_its_floating_type(dtype):
    import cupy
    import cupyx.scipy.sparse

    dense = cupy.eye(4, dtype=dtype)
    for A in (dense, cupyx.scipy.sparse.csr_matrix(dense)):
        assert gsparse.compile(A, device="cuda", effort="none").dtype == dtype
