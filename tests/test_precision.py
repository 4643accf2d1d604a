import ml_dtypes
import numpy as np
import pytest

import gsparse
from gsparse.core.precision import BF16, FP16, FP32, PRECISIONS
from gsparse.core.xp import to_host

EVERY_16_BITS = np.arange(2**16, dtype=np.uint16)


def assert_same_numbers(actual, expected):
    """Tells the two zeros apart, but not one NaN from another."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
def test_pack_rounds_as_ml_dtypes_does(precision, device):
    # Every upper half of a float, with lower halves on and beside the ties of bf16 and of fp16.
    lower_halves = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (EVERY_16_BITS.astype(np.uint32)[:, None] << 16 | lower_halves).view(np.float32)
    if not device.emulated:
        values[(values.view(np.uint32) & 0x7F80_0000) == 0] = 0  # CuPy's kernels flush subnormal floats
    with np.errstate(over="ignore", invalid="ignore"):
        stored = to_host(precision.pack(device.xp.asarray(values)))
        assert stored.dtype == precision.storage
        assert_same_numbers(stored.view(precision.dtype), values.astype(precision.dtype))


@pytest.mark.parametrize("precision", [FP16, BF16], ids=str)
def test_unpack_is_exact_for_every_16_bit_number(precision, device):
    with np.errstate(invalid="ignore"):
        values = to_host(precision.unpack(device.xp.asarray(EVERY_16_BITS.view(precision.storage))))
        assert values.dtype == np.float32
        assert_same_numbers(values, EVERY_16_BITS.view(precision.dtype))


def test_roundoff_is_half_the_spacing_at_one():
    assert [precision.roundoff for precision in PRECISIONS.values()] == [2**-11, 2**-8, 2**-24, 2**-53]


@pytest.mark.parametrize("precision", [FP16, BF16, FP32], ids=str)
def test_only_a_finite_value_that_would_become_infinite_is_refused(precision):
    largest = float(ml_dtypes.finfo(precision.dtype).max)
    stored = precision.pack_checked(np.array([largest * (1 + precision.roundoff / 2), -np.inf, np.nan]), "B")
    np.testing.assert_array_equal(precision.unpack(stored), [largest, -np.inf, np.nan])
    with pytest.raises(gsparse.Error, match=f"B holds -.* which overflows {precision}"):
        precision.pack_checked(np.array([1, -largest * (1 + 2 * precision.roundoff)]), "B")
