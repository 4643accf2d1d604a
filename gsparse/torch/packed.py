"""A layer's weights in the neutral form of saved files: a row-major bitmap, and the values that it marks."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from gsparse.errors import InputError
from gsparse.matrices.csr import Csr
from gsparse.precision import Precision
from gsparse.torch.bridge import array_of, host_tensor, precision_of
from gsparse.xp import Array, owners_of, to_host


@dataclass(frozen=True, eq=False)
class Packed:
    """On the host, in arrays that nobody changes."""

    shape: tuple[int, int]
    bitmap: np.ndarray  # rows x ceil(cols / 8); bit c % 8 of byte c // 8 marks column c
    values: np.ndarray  # in the storage type
    precision: Precision

    @classmethod
    def from_csr(cls, matrix: Csr) -> "Packed":
        xp, (rows, cols) = matrix.xp, matrix.shape
        row_bytes = -(-cols // 8)
        mask = xp.zeros(rows * row_bytes * 8, np.uint8)
        if matrix.nnz:
            mask[owners_of(matrix.indptr) * (row_bytes * 8) + matrix.indices] = 1
        bitmap = to_host(xp.packbits(mask, bitorder="little")).reshape(rows, row_bytes)
        return cls(matrix.shape, bitmap, to_host(matrix.values), matrix.precision)

    @classmethod
    def from_tensors(cls, shape: tuple[int, int], bitmap: Tensor, values: Tensor) -> "Packed":
        """A checked copy of what a file or a state_dict holds."""
        (rows, cols), precision = shape, precision_of(values.dtype)
        if bitmap.dtype != torch.uint8 or bitmap.shape != (rows, -(-cols // 8)):
            raise InputError(f"the bitmap is not that of {rows} x {cols} weights")
        bits = array_of(bitmap.cpu()).copy()
        if values.shape != (int(np.bitwise_count(bits).sum()),) or (cols % 8 and (bits[:, -1] >> cols % 8).any()):
            raise InputError("the bitmap does not match the values")
        return cls(shape, bits, array_of(values.cpu()).copy(), precision)

    @property
    def nbytes(self) -> int:
        return self.bitmap.nbytes + self.values.nbytes

    def to_csr(self, xp: ModuleType) -> Csr:
        positions, row_bits = self._positions(xp), 8 * self.bitmap.shape[1]
        indptr = xp.searchsorted(positions, xp.arange(self.shape[0] + 1) * row_bits).astype(np.int64)
        return Csr(self.shape, indptr, (positions % row_bits).astype(np.int32), xp.asarray(self.values), self.precision)

    def to_dense(self) -> Tensor:
        dense = np.zeros(8 * self.bitmap.size, self.values.dtype)
        dense[self._positions(np)] = self.values
        return host_tensor(dense, self.precision).view(self.shape[0], -1)[:, : self.shape[1]]

    def converted(self, dtype: torch.dtype) -> "Packed":
        """With its values rounded as `Tensor.to` rounds them."""
        values = host_tensor(self.values, self.precision).to(dtype)
        precision = precision_of(dtype)
        return Packed(self.shape, self.bitmap, array_of(values), precision)

    def _positions(self, xp: ModuleType) -> Array:
        return xp.flatnonzero(xp.unpackbits(xp.asarray(self.bitmap).ravel(), bitorder="little").view(bool))
