"""Each format's encoder and its inverse."""

import numpy as np
import pytest
import scipy.sparse

from gsparse.core.precision import FP16
from gsparse.core.xp import counts_to_offsets, to_host
from gsparse.matrices.pruning import pruned_weights
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.tiles import encoding
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.structure import balanced_strips, rows_of
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import LIKE_H100
from tests.matrix_cases import with_mask
from tests.ops.spmm.tiles.cases import patchwork, stored
from tests.planning import shortlist

each_format = pytest.mark.parametrize("format", FORMATS)


def with_any_bits(pattern, xp, precision="fp16", seed=0):
    """Return a matrix of arbitrary bit patterns, among them both zeros, infinities and NaN."""
    random, matrix = np.random.default_rng(seed), stored(pattern, xp, precision)
    special = random.choice([0x0000, 0x8000, 0x7C00, 0x7F80, 0xFFFF], matrix.nnz)
    bits = np.where(random.random(matrix.nnz) < 0.2, special, random.integers(2**16, size=matrix.nnz))
    return matrix.with_values(xp.asarray(bits.astype(np.uint16).view(matrix.precision.storage)))


def assert_decodes(matrix, format):
    decoded, matrix = encoding.encode(matrix, format).decode().moved_to(np), matrix.moved_to(np)
    assert (decoded.shape, decoded.precision) == (matrix.shape, matrix.precision)
    np.testing.assert_array_equal(decoded.indptr, matrix.indptr, strict=True)
    np.testing.assert_array_equal(decoded.indices, matrix.indices, strict=True)
    assert decoded.values.dtype == matrix.values.dtype
    bits = matrix.values.view(np.uint16)
    np.testing.assert_array_equal(decoded.values.view(np.uint16), np.where(bits == 0x8000, 0, bits))  # -0 becomes 0


@each_format
def test_decoding_restores_every_bit_of_tiles_from_empty_to_full(format, device):
    for seed in range(11):
        rows, cols = np.random.default_rng(seed).integers(1, 260, 2).tolist()
        precision = "bf16" if seed % 2 else "fp16"
        assert_decodes(with_any_bits(patchwork(format, rows, cols, seed), device.xp, precision, seed), format)


@each_format
@pytest.mark.parametrize("shape", [(0, 0), (0, 70), (70, 0), (1, 1), (70, 130)], ids=str)
def test_decoding_a_matrix_without_entries(format, shape, device):
    assert_decodes(stored(scipy.sparse.csr_array(shape), device.xp), format)


@each_format
def test_decoding_a_matrix_of_explicit_zeros_alone(format, device):
    matrix = patchwork(format, 70, 130)
    matrix.data[:] = 0
    assert matrix.nnz > 0
    assert_decodes(stored(matrix, device.xp), format)


@each_format
def test_decoding_two_weights_at_every_distance_down_a_column(format, device):
    mask = np.zeros((64, 64 * 64), bool)
    mask[0, ::64] = mask[np.arange(64), np.arange(64) * 64] = True
    mask[np.arange(64), np.arange(64) * 64 + 3] = True  # and a lone one at every distance from the top
    assert_decodes(stored(with_mask(mask), device.xp), format)


@each_format
@pytest.mark.parametrize("slab_weights", [1, 2 * 64 * 192])
def test_slabs_leave_no_trace_even_if_one_is_empty(format, slab_weights, device, monkeypatch):
    mask = patchwork(format, 300, 150).toarray() != 0
    mask[128:256] = False
    matrix = with_any_bits(with_mask(mask), device.xp)
    whole = encoding.encode(matrix, format)
    monkeypatch.setattr(encoding, "SLAB_WEIGHTS", slab_weights)
    np.testing.assert_array_equal(to_host(encoding.encode(matrix, format).data), to_host(whole.data))
    assert_decodes(matrix, format)


@each_format
@pytest.mark.gpu
def test_cupy_and_numpy_encode_the_same_bytes(format):
    matrix = with_any_bits(patchwork(format), np)
    on_gpu = encoding.encode(matrix.moved_to(open_device("cuda").xp), format)
    np.testing.assert_array_equal(on_gpu.data.get(), encoding.encode(matrix, format).data)


@pytest.mark.parametrize("pattern", ["random", "magnitude"])
@pytest.mark.parametrize(("sparsity", "most_bytes"), [(0.5, 1.3), (0.7, 0.8), (0.9, 0.35)])
def test_bytes_per_weight_of_any_format_that_auto_may_pick(pattern, sparsity, most_bytes):
    matrix = pruned_weights(2048, 2048, pattern, sparsity, FP16)
    names = {plan.name for plan in shortlist(matrix, Problem(8, "column"), LIKE_H100)}
    assert max(encoding.encode(matrix, name).data.nbytes for name in names) <= most_bytes * 2048**2


@pytest.mark.parametrize("rows", [0, 1, 64, 300, 4096])
def test_every_row_lies_in_one_tile(rows):
    strips = balanced_strips(counts_to_offsets(np.random.default_rng(0).integers(100, size=rows)))
    np.testing.assert_array_equal(np.sort(rows_of(strips)), np.arange(max(-(-rows // 64), 1) * 64))


def test_rows_of_tiles_are_about_equally_full_under_a_magnitude_mask():
    matrix = pruned_weights(4096, 512, "magnitude", 0.9, FP16)
    in_order, balanced = (
        matrix.row_lengths[rows].reshape(-1, 64).sum(axis=1) / (matrix.nnz / 64)
        for rows in (np.arange(4096), rows_of(balanced_strips(matrix.indptr)))
    )
    assert in_order.max() > 1.5
    assert balanced.max() < 1.05
