"""A layer's weights in the neutral form of saved files: a row-major bitmap, and the values that it marks."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.core.xp import Array, expand_offsets, to_host
from gsparse.matrices.csr import Csr, Scales
from gsparse.matrices.quantisation import check_saved, dequantise, pack_integers, parse_quantisation, unpack_integers
from gsparse.torch.bridge import array_of, host_tensor, precision_of


@dataclass(frozen=True, eq=False)
class Packed:
    """On the host, in arrays that nobody changes."""

    shape: tuple[int, int]
    bitmap: np.ndarray  # rows x ceil(cols / 8); bit c % 8 of byte c // 8 marks column c
    values: np.ndarray  # in the storage type; or with `scales`, integers as files hold them
    precision: Precision
    scales: Scales | None = None

    @classmethod
    def from_csr(cls, matrix: Csr) -> "Packed":
        xp, (rows, cols) = matrix.xp, matrix.shape
        row_bytes = -(-cols // 8)
        mask = xp.zeros(rows * row_bytes * 8, np.uint8)
        if matrix.nnz:
            mask[expand_offsets(matrix.indptr) * (row_bytes * 8) + matrix.indices] = 1
        bitmap = to_host(xp.packbits(mask, bitorder="little")).reshape(rows, row_bytes)
        if not matrix.scales:
            return cls(matrix.shape, bitmap, to_host(matrix.values), matrix.precision)
        scales = replace(matrix.scales, values=to_host(matrix.scales.values))
        return cls(matrix.shape, bitmap, to_host(pack_integers(matrix, matrix.scales)), matrix.precision, scales)

    @classmethod
    def from_tensors(cls, shape: tuple[int, int], tensors: dict[str, Tensor], quantize: str | None) -> "Packed":
        """A checked copy of what a file or a state_dict holds."""
        (rows, cols), bitmap, values = shape, tensors["bitmap"], tensors["values"]
        if ("scales" in tensors) != (quantize is not None):
            raise InputError("the weights must have scales if they are quantised, and none otherwise")
        precision = precision_of(tensors.get("scales", values).dtype)
        if bitmap.dtype != torch.uint8 or bitmap.shape != (rows, -(-cols // 8)):
            raise InputError(f"the bitmap is not that of {rows} x {cols} weights")
        bits = array_of(bitmap.cpu()).copy()
        count, scales = int(np.bitwise_count(bits).sum()), None
        if (quantize is None and values.shape != (count,)) or (cols % 8 and (bits[:, -1] >> cols % 8).any()):
            raise InputError("the bitmap does not match the values")
        if quantize is not None:
            scales = Scales(parse_quantisation(quantize), array_of(tensors["scales"].cpu()).copy())
            if values.dtype not in (torch.int8, torch.uint8):
                raise InputError(f"the values of quantised weights are integers, not {values.dtype}")
            check_saved(array_of(values.cpu()), count, scales, shape, precision)
        return cls(shape, bits, array_of(values.cpu()).copy(), precision, scales)

    def tensors(self) -> dict[str, Tensor]:
        """They share this memory."""
        bitmap = torch.from_numpy(self.bitmap)
        if not self.scales:
            return {"bitmap": bitmap, "values": host_tensor(self.values, self.precision)}
        scales = host_tensor(self.scales.values, self.precision)
        return {"bitmap": bitmap, "values": torch.from_numpy(self.values), "scales": scales}

    @cached_property
    def nnz(self) -> int:
        return int(np.bitwise_count(self.bitmap).sum())

    @property
    def nbytes(self) -> int:
        return self.bitmap.nbytes + self.values.nbytes + (self.scales.values.nbytes if self.scales else 0)

    def to_csr(self, xp: ModuleType) -> Csr:
        positions, row_bits = self._positions(xp), 8 * self.bitmap.shape[1]
        indptr = xp.searchsorted(positions, xp.arange(self.shape[0] + 1) * row_bits).astype(np.int64)
        matrix = Csr(self.shape, indptr, (positions % row_bits).astype(np.int32), self._items(xp), self.precision)
        if not self.scales:
            return matrix
        return dequantise(matrix, matrix.values, replace(self.scales, values=xp.asarray(self.scales.values)))

    def row_range(self, start: int, stop: int) -> "Packed":
        rows = self.to_csr(np).row_range(start, stop)
        if self.scales:
            rows = replace(rows, scales=replace(self.scales, values=self.scales.values[start:stop]))
        return Packed.from_csr(rows)

    def to_dense(self) -> Tensor:
        (rows, cols), items = self.shape, self._items(np)
        dense = np.zeros(8 * self.bitmap.size, items.dtype)
        dense[self._positions(np)] = items
        if not self.scales:
            return host_tensor(dense, self.precision).view(rows, -1)[:, :cols]
        steps = self.tensors()["scales"].repeat_interleave(min(self.scales.quantisation.group, cols), dim=1)
        return torch.from_numpy(dense).view(rows, -1)[:, :cols] * steps[:, :cols]

    def converted(self, dtype: torch.dtype) -> "Packed":
        """With its values, or if it has them its scales, rounded as `Tensor.to` rounds them."""
        precision = precision_of(dtype)
        rounded = array_of(self.tensors()["scales" if self.scales else "values"].to(dtype))
        if not self.scales:
            return Packed(self.shape, self.bitmap, rounded, precision)
        scales = replace(self.scales, values=rounded)
        check_saved(self.values, self.nnz, scales, self.shape, precision)
        return Packed(self.shape, self.bitmap, self.values, precision, scales)

    def _items(self, xp: ModuleType) -> Array:
        """One for each entry."""
        values = xp.asarray(self.values)
        return unpack_integers(values, self.nnz, self.scales.quantisation) if self.scales else values

    def _positions(self, xp: ModuleType) -> Array:
        return xp.flatnonzero(xp.unpackbits(xp.asarray(self.bitmap).ravel(), bitorder="little").view(bool))
