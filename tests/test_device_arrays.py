"""Calls with arrays that lie on the device, which an operator uses in place."""

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.api.calls import overlap_range
from gsparse.core.precision import PRECISIONS
from gsparse.runtime import arrays
from gsparse.runtime.device import View
from gsparse.runtime.devices import open_device
from tests.matrix_cases import integers, scattered
from tests.products import WIDTHS, assert_multiplies, assert_rounds_from, on_device, untuned


class StandIn(np.ndarray):
    """Host memory that takes the path of a GPU's arrays, so that the emulator covers that path too."""


class StandInLibrary(arrays.NumPy):
    device_name, gpu = "emulator", 0

    def of(self, array):
        return self if isinstance(array, StandIn) else None

    def put(self, values, dtype=np.float16):
        return np.array(values).astype(dtype).view(StandIn)

    def get(self, array):
        return np.asarray(array)


class CuPyLibrary:
    device_name = "cuda"

    def put(self, values, dtype=np.float16):
        return on_device(open_device("cuda"), values, dtype)

    def get(self, array):
        return array


class TorchLibrary:
    device_name = "cuda"

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")

    def put(self, values, dtype=np.float16):
        return self.torch.tensor(np.array(values)).to("cuda", getattr(self.torch, np.dtype(dtype).name))

    def get(self, array):
        return arrays.host_array(array.cpu(), "the result")


@pytest.fixture(
    params=[StandInLibrary, *(pytest.param(each, marks=pytest.mark.gpu) for each in (CuPyLibrary, TorchLibrary))]
)
def library(request, monkeypatch):
    library = request.param()
    if isinstance(library, StandInLibrary):
        for module in ("runtime.arrays", "api.operator", "api.calls"):
            monkeypatch.setattr(f"gsparse.{module}.gpu_library_of", library.of)
        monkeypatch.setattr(open_device("emulator"), "index", 0, raising=False)
    return library


A, B = scattered(40, 40, 0.2), integers((40, 24))


@pytest.fixture
def op(library):
    return untuned(A, library.device_name)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_result_has_bs_library_and_type(library, precision):
    op = untuned(A, library.device_name, precision=precision)
    for values in (integers((40, WIDTHS[precision])), integers(40)):
        b = library.put(values, op.dtype)
        c = op @ b
        assert (type(c), c.dtype) == (type(b), b.dtype)
        assert_rounds_from(library.get(c), A @ values)


def test_transposed_operands_as_in_a_linear_layer(library, op):
    activations, outputs, bias = library.put(B.T.copy()), library.put(np.full((24, 40), np.nan)), integers(40)
    op(activations.T, out=outputs.T, bias=library.put(bias))
    assert_rounds_from(library.get(outputs), B.T @ A.T + bias)


def test_a_vector_that_is_a_column_of_a_matrix(library, op):
    out, expected = library.put(B), B.copy()
    op(library.put(B)[:, 5], out=out[:, 2])
    expected[:, 2] = A @ B[:, 5]
    assert_rounds_from(library.get(out), expected)


def test_out_may_be_b_itself(library, op):
    b = library.put(B)
    assert op(b, out=b, alpha=2, beta=-1) is b
    assert_rounds_from(library.get(b), 2 * A @ B - B)


def test_bias_may_be_strided_or_a_part_of_out(library, op):
    assert_rounds_from(library.get(op(library.put(B), bias=library.put(B)[:, 3])), A @ B + B[:, 3:4])
    out = library.put(B)
    op(library.put(B), out=out, bias=out.reshape(-1)[:40])
    assert_rounds_from(library.get(out), A @ B + B.reshape(-1, 1)[:40])


@pytest.mark.parametrize(("rows", "cols", "columns"), [(0, 0, 3), (5, 0, 3), (5, 4, 0)])
def test_empty_operands_neither_overlap_nor_count_as_broadcast(library, rows, cols, columns):
    op = untuned(scipy.sparse.csr_array((rows, cols)), library.device_name)
    out = library.put(np.ones((rows, columns)))
    op(library.put(np.ones((cols, columns))), out=out, bias=library.put(np.full(rows, 3.0)))
    assert_rounds_from(library.get(out), np.full((rows, columns), 3))


def test_arrays_of_a_known_signature_may_still_overlap_or_be_unaligned(library, op):
    memory = library.put(np.zeros(3 * B.size))
    for b_start, out_start in (0, 2 * B.size), (0, 48), (48, 0), (1, 2 * B.size), (0, 2 * B.size - 1):
        b, out = (memory[start : start + B.size].reshape(B.shape) for start in (b_start, out_start))
        b[...] = library.put(B)
        assert_rounds_from(library.get(op(b, out=out)), A @ B)


def test_arrays_of_a_known_signature_meet_values_that_moved_the_matrix(library):
    matrix = scipy.sparse.csr_array(scattered(64, 64, 0.5))
    op = untuned(matrix * 0.0, library.device_name, "tile_bitmap")  # Zeros take no room in this format.
    b = integers((64, 24))
    assert not library.get(op @ library.put(b)).any()
    op.update_values(matrix.data)
    assert_rounds_from(library.get(op @ library.put(b)), matrix @ b)


def test_mistakes_name_their_cause(library, op):
    b = library.put(B)
    op(b, out=library.put(B), bias=library.put(B[:, 0]))
    mistakes = {
        "B has type .*float32.*fp16": lambda: op @ library.put(B, np.float32),
        "out has type": lambda: op(b, out=library.put(B, np.float32)),
        "bias has type": lambda: op(b, bias=library.put(B[:, 0], np.float64)),
        "out must be of B's library": lambda: op(b, out=B.astype(np.float16)),
        "bias must be of B's library": lambda: op(b, bias=B[:, 0]),
        "out must have shape": lambda: op(b, out=b[1:]),
        "out is on a GPU, but B is not": lambda: op(B, out=b),
        "B must have shape": lambda: op @ b[1:],
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(gsparse.Error, match=cause):
            mistake()


@pytest.mark.parametrize("library", [StandInLibrary], indirect=True)
def test_an_address_inside_an_element_is_refused_before_it_can_fault(op):
    crooked = np.zeros(81, np.uint8)[1:].view(np.float16).view(StandIn)
    with pytest.raises(gsparse.Error, match="not a multiple of its elements' size"):
        op @ crooked


def test_views_overlap_only_if_their_spans_meet():
    block = View(1000, rows=4, columns=3, row_stride=10, column_stride=1)  # It spans bytes 1000 to 1066.
    assert overlap_range(block, View(0, 1, 1, 1, 1), itemsize=2) == range(-1, 66)
    assert overlap_range(block, View(0, 2, 1, -10, 1), itemsize=2) == range(-1, 86)
    assert not overlap_range(block, View(0, 0, 3, 0, 0), itemsize=2)


@pytest.mark.gpu
def test_an_emulated_operator_refuses_a_gpus_array():
    with pytest.raises(gsparse.Error, match="the operator is on emulator"):
        untuned(A, "emulator") @ CuPyLibrary().put(B)


@pytest.mark.gpu
def test_a_matrix_that_lies_on_the_gpu():
    import cupyx.scipy.sparse

    gpu, dense = open_device("cuda"), A.toarray()
    for matrix in (on_device(gpu, dense), cupyx.scipy.sparse.csr_matrix(A), TorchLibrary().put(dense)):
        assert_multiplies(untuned(matrix, "cuda"), A, gpu)
    assert_multiplies(untuned(on_device(gpu, dense), "emulator"), A, open_device("emulator"))
