"""Decodes the sparse and quantised weights of compressed-tensors, and FP8 weights with block scales.

A weight is given as its parts: the NumPy arrays of one layer, under names such as `weight_packed` and `bitmask`.
Nothing here reads a file or needs torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from gsparse.core.errors import InputError
from gsparse.matrices.limits import check_declared_size

BITMASK_PARTS = frozenset({"compressed", "bitmask", "shape", "row_offsets"})
PARTS = BITMASK_PARTS | {
    *("weight", "weight_packed", "weight_shape"),
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
}
_WORD_BITS = 32
_USUAL_BLOCK = 128
_SLAB_ELEMENTS = 2**22
_NEEDS_CONFIG = "put the checkpoint's config.json beside the file"

Parts = Mapping[str, np.ndarray]
Config = Mapping[str, Any]  # This is a checkpoint's `quantization_config`, or empty if that is unknown.


@dataclass(frozen=True)
class QuantisedWeight:
    """Element (i, j) is `(codes[i, j] - zero_points[g]) * scales[g]`, where g is `(row_groups[i], col_groups[j])`."""

    codes: np.ndarray  # These are integers or FP8, in the weight's shape.
    bits: int
    scales: np.ndarray  # These are floats in two dimensions.
    zero_points: np.ndarray | None  # These have the shape of `scales`.
    row_groups: np.ndarray
    col_groups: np.ndarray

    def dequantised(self) -> np.ndarray:
        """Return the weight in float32, which is exact for 16-bit scales, or in float64 if the scales are float64."""
        dtype = np.float64 if self.scales.dtype == np.float64 else np.float32
        weight: np.ndarray = self.codes.astype(dtype)
        step = max(_SLAB_ELEMENTS // max(weight.shape[1], 1), 1)
        for start in range(0, len(weight), step):
            slab, groups = weight[start : start + step], self.row_groups[start : start + step]
            if self.zero_points is not None:
                slab -= self.zero_points[groups].astype(dtype)[:, self.col_groups]
            try:
                with np.errstate(over="raise", invalid="ignore"):
                    slab *= self.scales[groups].astype(dtype)[:, self.col_groups]
            except FloatingPointError:
                raise InputError(f"its codes times its scales overflow {weight.dtype}") from None
        return weight


def holds_codes(dtype: np.dtype) -> bool:
    """Return whether a weight of this type is quantised. A float of 16 bits or more is not, even beside a scale."""
    return dtype.kind in "iu" or dtype.itemsize == 1


def decode(parts: Parts, config: Config) -> np.ndarray | QuantisedWeight:
    """Return the dense weight, or its codes and scales if it is quantised."""
    if unknown := sorted(parts.keys() - PARTS):
        raise InputError(f"it is quantised in a format that is not supported, with a tensor {unknown[0]!r}")
    if "weight_packed" in parts:
        shape = _shape(_part(parts, "weight_shape"))
        codes, packing = _unpack_codes(parts["weight_packed"], shape, config)
    else:
        codes, packing = _expand_bitmask(parts) if parts.keys() & BITMASK_PARTS else _part(parts, "weight"), None
        check_declared_size(codes.shape)
        if not holds_codes(codes.dtype) or not any(name.startswith("weight_") for name in parts):
            return codes
        if codes.dtype.itemsize > 1 or (codes.dtype == np.uint8 and "weight_zero_point" not in parts):
            raise InputError(f"its codes are packed into {codes.dtype} in a format that is not supported")

    scales = _scales(parts, len(codes))
    row_groups, col_groups = _groups(codes.shape, scales.shape, parts.get("weight_g_idx"), config)
    zero_points = _zero_points(parts, scales.shape, packing, config)
    return QuantisedWeight(codes, packing.bits if packing else 8, scales, zero_points, row_groups, col_groups)


def _part(parts: Parts, name: str) -> np.ndarray:
    if name not in parts:
        raise InputError(f"its tensor {name!r} is missing")
    return parts[name]


def _shape(stored: np.ndarray) -> tuple[int, ...]:
    if stored.dtype.kind not in "iu":
        raise InputError(f"its shape is stored as {stored.dtype}, not as integers")
    check_declared_size(shape := tuple(stored.ravel()[:8].tolist()))
    return shape


def _schemes(config: Config) -> list[Config]:
    """Return the config's quantisation schemes. It assigns them by a layer's class, so here the shapes must tell."""
    groups = (config.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, Mapping) and group.get("weights")]


def _expand_bitmask(parts: Parts) -> np.ndarray:
    """Decode sparse-bitmask and sparse-24-bitmask: a bit for each element, and the values where it is set."""
    (rows, cols), bitmask = _shape(_part(parts, "shape")), _part(parts, "bitmask")
    values = _part(parts, "compressed").ravel()
    if bitmask.dtype != np.uint8 or bitmask.shape != (rows, -(-cols // 8)):
        raise InputError(f"a bitmask of {bitmask.dtype} and shape {bitmask.shape} does not fit {rows} x {cols}")
    mask = np.unpackbits(bitmask, axis=1, count=cols, bitorder="little").view(bool)
    if (marked := np.count_nonzero(mask)) != len(values):
        raise InputError(f"its bitmask marks {marked} elements, but it has {len(values)} values")
    if "row_offsets" in parts:
        lengths = mask.sum(axis=1)
        if not np.array_equal(parts["row_offsets"].ravel()[:rows], lengths.cumsum() - lengths):
            raise InputError("its row offsets do not match its bitmask")
    dense = np.zeros((rows, cols), values.dtype)
    dense[mask] = values
    return dense


@dataclass(frozen=True)
class _Packing:
    """The format pack-quantized: codes plus 2^(bits - 1), in 32-bit words from the lowest bit up."""

    bits: int
    straddles: bool  # If this is set, a code may span two words. Older versions pad each word instead.

    def first_bits(self, count: int) -> np.ndarray:
        if self.straddles:
            return np.arange(count) * self.bits
        word, place = np.divmod(np.arange(count), _WORD_BITS // self.bits)
        return word * _WORD_BITS + place * self.bits

    def words(self, count: int) -> int:
        return -(-count * self.bits // _WORD_BITS) if self.straddles else -(-count // (_WORD_BITS // self.bits))

    def fits(self, packed: np.ndarray, count: int) -> bool:
        """Return whether each row has the words for `count` codes, and no bit set outside of them."""
        if packed.shape[1] != self.words(count):
            return False
        stray = np.unpackbits(np.bitwise_or.reduce(packed, axis=0).view(np.uint8), bitorder="little")
        stray[self.first_bits(count)[:, None] + np.arange(self.bits)] = 0
        return not stray.any()

    def unpack(self, packed: np.ndarray, count: int) -> np.ndarray:
        octets = np.ascontiguousarray(packed).view(np.uint8)
        first, shift = np.divmod(self.first_bits(count), 8)
        fields = octets.take(first, axis=1) >> shift.astype(np.uint8)
        if 8 % self.bits:  # A code may end in the next byte.
            fields |= octets.take(first + 1, axis=1, mode="clip") << (8 - shift).astype(np.uint8)
        return ((fields & (2**self.bits - 1)) - np.uint8(2 ** (self.bits - 1))).view(np.int8)


def _unpack_codes(packed: np.ndarray, shape: tuple[int, ...], config: Config) -> tuple[np.ndarray, _Packing]:
    rows, cols = shape
    if packed.dtype != np.int32 or packed.ndim != 2 or len(packed) != rows or not packed.size:
        raise InputError(f"a weight_packed of {packed.dtype} and shape {packed.shape} does not fit {rows} x {cols}")
    widths = [bits for bits in range(1, 9) if not _schemes(config) or bits in _settings(config, "num_bits")]
    packings = [_Packing(bits, straddles=True) for bits in widths]
    packings += [_Packing(bits, straddles=False) for bits in widths if _WORD_BITS % bits and cols * bits > _WORD_BITS]
    fitting = [packing for packing in packings if packing.fits(packed, cols)]
    if not fitting:
        raise InputError(f"its {packed.shape[1]} words a row do not hold {cols} codes of {_either(widths)} bits")
    if len(fitting) > 1:
        widths = sorted({packing.bits for packing in fitting})
        raise InputError(f"its codes of {_either(widths)} bits could be packed in several ways; {_NEEDS_CONFIG}")
    return fitting[0].unpack(packed, cols), fitting[0]


def _settings(config: Config, key: str) -> list[Any]:
    return [scheme[key] for scheme in _schemes(config) if scheme.get(key) is not None]


def _either(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers)) or "1 to 8"


def _scales(parts: Parts, rows: int) -> np.ndarray:
    """Return the scales in two dimensions. Despite its name, `weight_scale_inv` multiplies the codes too."""
    if "weight_scale" in parts and "weight_scale_inv" in parts:
        raise InputError("it has both a weight_scale and a weight_scale_inv")
    scales = parts["weight_scale_inv"] if "weight_scale_inv" in parts else _part(parts, "weight_scale")
    if scales.dtype == np.uint8:  # Microscaling formats store a biased exponent.
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    if scales.dtype.kind in "biuc":
        raise InputError(f"its scales are {scales.dtype}, not real floats")
    if scales.size == 1 or scales.shape == (rows,):
        return scales.reshape(-1, 1)
    if scales.ndim != 2 or not scales.size:
        raise InputError(f"scales of shape {scales.shape} do not fit its {rows} rows")
    return scales


def _zero_points(parts: Parts, shape: tuple[int, ...], packing: _Packing | None, config: Config) -> np.ndarray | None:
    symmetries = _settings(config, "symmetric")
    if "weight_zero_point" not in parts and (any(symmetries) or len(symmetries) < max(len(_schemes(config)), 1)):
        return None
    points = _part(parts, "weight_zero_point")
    if packing and points.dtype == np.int32 and points.shape == (packing.words(shape[0]), shape[1]):
        return packing.unpack(points.T, shape[0]).T  # They are packed down the columns.
    if points.shape != shape and not (points.size == shape[0] and shape[1] == 1):
        raise InputError(f"zero points of shape {points.shape} do not fit scales of shape {shape}")
    return points.reshape(shape)


def _groups(
    shape: tuple[int, ...], counts: tuple[int, ...], g_idx: np.ndarray | None, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of the scales for each row of the weight, and their column for each column."""
    height, width = _block_shape(shape, counts, config)
    col_groups = np.arange(shape[1]) // width
    if g_idx is not None and not (g_idx == -1).all():  # -1 means that the columns were not reordered.
        if g_idx.dtype.kind not in "iu" or g_idx.shape != shape[1:] or g_idx.min() < 0 or g_idx.max() >= counts[1]:
            raise InputError(f"its weight_g_idx must give one of {counts[1]} groups for each of {shape[1]} columns")
        col_groups = g_idx
    return np.arange(shape[0]) // height, col_groups


def _block_shape(shape: tuple[int, ...], counts: tuple[int, ...], config: Config) -> tuple[int, ...]:
    """Return the shape of a block that shares a scale. The last blocks may be smaller, so division may not tell."""

    def fits(block: Any) -> bool:
        return all(side > 0 and -(-size // side) == n for size, side, n in zip(shape, block, counts, strict=True))

    even = tuple(max(size // count, 1) for size, count in zip(shape, counts, strict=True))
    if all(count in (1, size) for size, count in zip(shape, counts, strict=True)):
        return even
    declared = [*_settings(config, "block_structure"), *((1, size) for size in _settings(config, "group_size"))]
    declared += filter(None, [config.get("weight_block_size")])
    if len(fitting := {tuple(block) for block in declared if fits(block)}) == 1:
        return fitting.pop()
    if not declared:
        # Groups within a row always divide it. Blocks need not, and their sides are powers of two.
        rounded_up = tuple(
            side if count == 1 else 1 << (-(-size // count) - 1).bit_length()
            for size, count, side in zip(shape, counts, even, strict=True)
        )
        if fits(even) and (counts[0] == shape[0] or even == rounded_up or not fits(rounded_up)):
            return even
        for usual in (_USUAL_BLOCK, _USUAL_BLOCK), (1, _USUAL_BLOCK):
            if fits(usual):
                return usual
    advice = "they do not match config.json" if declared else _NEEDS_CONFIG
    raise InputError(f"scales of shape {counts} do not tell the blocks of a {shape[0]} x {shape[1]} weight; {advice}")
