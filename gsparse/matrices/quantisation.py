"""Rounds weights to small integers times a scale, which a group of neighbours in a row shares."""

import re
from dataclasses import replace
from typing import cast

import ml_dtypes
import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.core.xp import Array, copy_into, expand_offsets, namespace
from gsparse.matrices.csr import USUAL_GROUP, Csr, Quantisation, Scales

ENTRY_BYTES, GROUP_BYTES = 48, 32  # The temporary arrays take this much for each entry and group of a slab.
MOST_WEIGHTS = 2**32  # Zeros count too, since every group has a scale.
LARGE, LEAST_DENSITY = 2**24, 0.01  # In a sparser matrix, the bitmap and scales alone take more bytes than its CSR.


def parse_quantisation(name: object) -> Quantisation:
    """Return the quantisation with a name such as int8 or int4-g32, or raise InputError."""
    match = re.fullmatch(r"int([48])(?:-g([0-9]{1,9}))?", name) if isinstance(name, str) else None
    if not match:
        raise InputError(f"unknown quantisation {name!r}; choose int8 or int4, or add a group size, as in int4-g32")
    group = int(match[2] or USUAL_GROUP)
    if group != 32 and (group == 0 or group % 64):
        raise InputError(f"groups of {group} do not fit tiles of 64 columns; choose 32 or a multiple of 64")
    return Quantisation(int(match[1]), group)


def quantise(matrix: Csr, quantisation: Quantisation) -> Csr:
    """Round each value to the nearest multiple of its group's scale, which is chosen to just span the group."""
    rows, cols = matrix.shape
    if rows * cols > MOST_WEIGHTS:
        raise InputError(f"a quantised matrix has at most 2^32 weights with zeros counted, and this is {rows} x {cols}")
    values = matrix.xp.empty(matrix.nnz, matrix.precision.storage)
    scales = matrix.xp.empty(quantisation.scales_shape(matrix.shape), matrix.precision.storage)
    for slab_rows, entries, slab in matrix.slabs(ENTRY_BYTES + GROUP_BYTES * scales.size / max(matrix.nnz + rows, 1)):
        slab_values, slab_scales = _quantise_slab(slab, quantisation)
        copy_into(values[entries], slab_values)
        copy_into(scales[slab_rows], slab_scales)
    return replace(matrix, values=values, scales=Scales(quantisation, scales))


def _quantise_slab(matrix: Csr, quantisation: Quantisation) -> tuple[Array, Array]:
    """Return the quantised values and their scales."""
    xp, precision = matrix.xp, matrix.precision
    values, groups = precision.unpack(matrix.values), _entry_groups(matrix, quantisation)
    if not xp.isfinite(values).all():
        raise InputError(f"an infinity or NaN cannot be quantised to {quantisation}")
    peaks = xp.zeros(quantisation.scales_shape(matrix.shape), values.dtype)
    if matrix.nnz:
        xp.maximum.at(peaks.ravel(), groups, abs(values))
    scales = _choose_scales(peaks, quantisation, precision)
    steps = precision.unpack(scales).ravel()[groups]
    return precision.pack(nearest_integers(values, steps, quantisation) * steps), scales


def check_density(matrix: Csr) -> None:
    """Refuse a large matrix that is too sparse to quantise, since quantised formats spend memory on zeros too."""
    rows, cols = matrix.shape
    weights = -(-rows // 64) * -(-cols // 64) * 64**2
    if weights > LARGE and matrix.nnz < LEAST_DENSITY * weights:
        raise InputError(
            f"{rows} x {cols} with {matrix.nnz:,} entries is too sparse to quantise, and smaller as it is: "
            f"past 2^24 weights in whole tiles of 64 x 64, at least {LEAST_DENSITY:.0%} must be entries"
        )


def dequantise(pattern: Csr, integers: Array, scales: Scales) -> Csr:
    """Return the matrix whose values are `integers` times their scales, at the entries of `pattern`."""
    return replace(pattern, values=pattern.precision.pack(integers * _entry_scales(pattern, scales)), scales=scales)


def to_integers(matrix: Csr, scales: Scales) -> Array:
    """Invert `dequantise`. This is exact, because even bf16 rounds 127 times a scale by less than half the scale."""
    return nearest_integers(matrix.precision.unpack(matrix.values), _entry_scales(matrix, scales), scales.quantisation)


def with_unit_scales(matrix: Csr) -> Csr:
    """Return a quantised matrix with all scales set to 1, so that its encoders keep small whole numbers exactly."""
    scales = cast(Scales, matrix.scales)
    ones = matrix.precision.pack(matrix.xp.ones(scales.values.shape, np.float32))
    return replace(matrix, scales=replace(scales, values=ones))


def pack_integers(matrix: Csr, scales: Scales) -> Array:
    """Return the integers as files hold them: int8, or two's-complement nibbles with the first in the low bits."""
    integers = to_integers(matrix, scales)
    if scales.quantisation.bits == 8:
        return integers
    nibbles = matrix.xp.zeros(matrix.nnz + matrix.nnz % 2, np.uint8)
    nibbles[: matrix.nnz] = integers.view(np.uint8) & 15
    return nibbles[::2] | nibbles[1::2] << 4


def unpack_integers(saved: Array, count: int, quantisation: Quantisation) -> Array:
    """Return the `count` int8 values that `pack_integers` packed."""
    if quantisation.bits == 8:
        return saved
    return namespace(saved).stack([saved << 4, saved], axis=1).ravel()[:count].view(np.int8) >> 4


def check_saved(saved: np.ndarray, count: int, scales: Scales, shape: tuple[int, int], precision: Precision) -> None:
    """Refuse packed integers and scales that `quantise` cannot have made for `count` entries of such a matrix."""
    quantisation = scales.quantisation
    dtype, length = (np.int8, count) if quantisation.bits == 8 else (np.uint8, -(-count // 2))
    if (saved.dtype, saved.shape) != (dtype, (length,)):
        raise InputError(f"the values are not {count} integers of {quantisation}")
    if (unpack_integers(saved, count, quantisation) < -quantisation.largest).any():
        raise InputError(f"an integer of {quantisation} is below -{quantisation.largest}")
    if (scales.values.dtype, scales.values.shape) != (precision.storage, quantisation.scales_shape(shape)):
        raise InputError(f"the scales are not those of {shape[0]} x {shape[1]} weights in {quantisation}")
    if (scales.values.view(f"u{precision.itemsize}") > _largest_scale(quantisation, precision)).any():
        raise InputError(f"a scale is negative, or so large that its weights overflow {precision}")


def relative_error(original: Csr, rounded: Csr) -> float:
    """Return the Frobenius norm of the difference, as a share of the original's norm."""
    before, after = (each.precision.unpack(each.values).astype(np.float64) for each in (original, rounded))
    return (float(((after - before) ** 2).sum()) / (float((before**2).sum()) or 1)) ** 0.5


def _choose_scales(peaks: Array, quantisation: Quantisation, precision: Precision) -> Array:
    """Return the nearest scale for each group's largest weight, rounded up where it is so tiny that it would clip."""
    bits = precision.pack(peaks / quantisation.largest).view(f"u{precision.itemsize}")
    with np.errstate(over="ignore"):
        bits += precision.unpack(bits.view(precision.storage)) * (quantisation.largest + 0.5) < peaks
    return namespace(bits).minimum(bits, _largest_scale(quantisation, precision)).view(precision.storage)


def _largest_scale(quantisation: Quantisation, precision: Precision) -> np.unsignedinteger:
    """Return the bits of the largest scale whose multiples do not overflow."""
    limit = np.array([float(ml_dtypes.finfo(precision.dtype).max) / quantisation.largest])
    return (precision.pack(limit).view(f"u{precision.itemsize}") - 1)[0]


def nearest_integers(values: Array, steps: Array, quantisation: Quantisation) -> Array:
    """Return `values / steps`, rounded and clipped to the quantisation's range."""
    integers = namespace(values).rint(values / (steps + (steps == 0)))
    return integers.clip(-quantisation.largest, quantisation.largest).astype(np.int8)


def _entry_scales(matrix: Csr, scales: Scales) -> Array:
    return matrix.precision.unpack(scales.values).ravel()[_entry_groups(matrix, scales.quantisation)]


def _entry_groups(matrix: Csr, quantisation: Quantisation) -> Array:
    groups = expand_offsets(matrix.indptr)
    groups *= quantisation.scales_shape(matrix.shape)[1]
    groups += matrix.indices // quantisation.group
    return groups
