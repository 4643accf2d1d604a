"""A SparseMatrix's matrix in one place, with the three products that training needs: A x, A' x and SDDMM."""

import ctypes
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gsparse.core.errors import InputError
from gsparse.core.xp import expand_offsets
from gsparse.matrices.csr import Csr, transpose_csr
from gsparse.matrices.given_order import AMBIGUOUS, NOT_AN_ENTRY, GivenOrder, Scatter
from gsparse.ops import sddmm
from gsparse.ops.spmm.product import Product
from gsparse.runtime.device import Device, View
from gsparse.runtime.memory import Lifetime
from gsparse.torch import bridge, kernels
from gsparse.torch.holder import HandleOwner

WIDEST_TUNING = 256  # Wider operands all share one plan.
SAMPLED_AT_ONCE = 2**22  # The CPU gathers rows of so many elements at once.
KEPT_ADDRESSES = 64  # Torch's allocator gives the encodings of calls the same few addresses again and again.
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Products(HandleOwner):
    """Checks the operands of each product, and reorders values. A subclass does the multiplying."""

    def __init__(self, matrix: Csr, place: torch.device, effort: str, order: GivenOrder | None) -> None:
        super().__init__(place)
        self.order = order  # It is None unless the matrix was given in another order than sorted CSR.
        self.matrix, self.place, self.effort = matrix, place, effort  # The matrix stays on the host.
        self.dtype = bridge.DTYPES[matrix.precision]

    def multiply(self, x: Tensor, values: Tensor | None, transpose: bool) -> Tensor:
        """Return A x or A' x, with `values` in place of A's own."""
        self._check("the dense operand", x, (self.matrix.shape[not transpose], None))
        if values is not None:
            self._check("values", values, (self.matrix.nnz,))
        return self._multiply(x.contiguous(), values, transpose)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the elements of left right' at A's entries."""
        self._check("the left operand", left, (self.matrix.shape[0], None))
        self._check("the right operand", right, (self.matrix.shape[1], left.shape[1]))
        result = left.new_empty(self.matrix.nnz)
        if self.matrix.nnz:
            self._sample(left.contiguous(), right.contiguous(), result)
        return result

    def in_csr_order(self, values: Tensor, is_named: bool) -> Tensor:
        """Move flat values from the given order to that of sorted CSR, and sum duplicates."""
        if not is_named:
            raise InputError(AMBIGUOUS)
        targets, zeros, entries, has_duplicates = self._scatter
        self._check("values", values, (len(targets),))
        if len(zeros):
            if values.is_cuda and torch.cuda.is_current_stream_capturing():
                raise InputError('a graph cannot check that the zeros of A stay zero: pass values with order="csr"')
            if values[zeros].any():
                raise InputError(NOT_AN_ENTRY)
        with self._reading(targets):
            if not has_duplicates:
                return values.new_empty(entries + 1).index_copy_(0, targets, values)[:-1]
            sums = values.new_zeros(entries + 1, dtype=torch.float64).index_add_(0, targets, values.double())
        return sums[:-1].to(self.dtype)

    def in_given_order(self, values: Tensor) -> Tensor:
        """Give each value in the given order that of its entry, or 0. This is the adjoint of `in_csr_order`."""
        with self._reading(self._scatter.targets):
            return torch.nn.functional.pad(values, (0, 1))[self._scatter.targets]

    def _reading(self, indices: Tensor) -> AbstractContextManager:
        """Surround the launches that read one of this object's tensors."""
        return nullcontext()

    @cached_property
    def _scatter(self) -> Scatter:
        assert self.order
        scatter = self.order.scatter
        with bridge.cupy_scope(self.place):
            targets, zeros = (torch.from_numpy(each).to(self.place, torch.int64) for each in scatter[:2])
        return scatter._replace(targets=targets, zeros=zeros)

    def _multiply(self, x: Tensor, values: Tensor | None, transpose: bool) -> Tensor:
        raise NotImplementedError

    def _sample(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        raise NotImplementedError

    def _check(self, role: str, tensor: Tensor, shape: tuple[int | None, ...]) -> None:
        fits = tensor.ndim == len(shape) and all(size in (None, tensor.shape[i]) for i, size in enumerate(shape))
        if not fits or tensor.layout is not torch.strided:
            wanted = str(shape).replace("None", "N")
            raise InputError(f"{role} must be a strided tensor of shape {wanted}, not {tuple(tensor.shape)}")
        if tensor.dtype is not self.dtype or tensor.device != self.place:
            raise InputError(
                f"{role} is {tensor.dtype} on {tensor.device}, but the matrix is {self.dtype} on {self.place}"
            )

    @cached_property
    def _entries(self) -> Tensor:
        """The row of each entry, and below it the column."""
        entries = np.stack([expand_offsets(self.matrix.indptr).astype(np.int32), self.matrix.indices])
        return torch.from_numpy(entries).to(self.place)

    def to(self, place: torch.device, dtype: torch.dtype) -> "Products":
        if (place, dtype) == (self.place, self.dtype):
            return self
        precision = bridge.precision_of(dtype)
        values = bridge.array_of(bridge.host_tensor(self.matrix.values, self.matrix.precision).to(dtype))
        return create_products(replace(self.matrix, values=values, precision=precision), place, self.effort, self.order)

    def __deepcopy__(self, memo: dict) -> "Products":
        return self

    def __reduce__(self) -> tuple:
        matrix, marker = self.matrix, torch.empty(0, dtype=self.dtype, device=self.place)
        return _unpickled, (
            (matrix.shape, matrix.indptr, matrix.indices, matrix.values),
            marker,
            self.effort,
            self.order,
        )


class HostProducts(Products):
    """Multiplies on the CPU, with SciPy and torch."""

    def _multiply(self, x: Tensor, values: Tensor | None, transpose: bool) -> Tensor:
        matrix, widen = self.matrix, self.matrix.precision.unpack
        data = widen(matrix.values if values is None else bridge.array_of(values))
        a = scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
        product = (a.T if transpose else a) @ widen(bridge.array_of(x))
        return torch.from_numpy(product).to(self.dtype).contiguous()

    def _sample(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        step, wide = max(SAMPLED_AT_ONCE // max(left.shape[1], 1), 1), torch.promote_types(self.dtype, torch.float32)
        for (rows, columns), part in zip(self._entries.split(step, 1), result.split(step), strict=True):
            part.copy_((left[rows].to(wide) * right[columns].to(wide)).sum(1))


class KernelProducts(Products):
    """Multiplies with kernels. The first call in each direction and range of widths tunes and encodes."""

    def __init__(self, matrix: Csr, place: torch.device, effort: str, order: GivenOrder | None, device: Device) -> None:
        super().__init__(matrix, place, effort, order)
        self._device, self._lock = device, threading.Lock()
        self._prepared: dict[tuple[bool, int, bool], Any] = {}
        self._samplers: dict[tuple[int, int], sddmm.Sampler] = {}
        self._lifetimes: dict[int, Lifetime] = {}

    def _reading(self, indices: Tensor) -> AbstractContextManager:
        """Let calls in flight and graphs keep the tensor alive."""
        if id(indices) not in self._lifetimes:
            self._lifetimes.setdefault(id(indices), Lifetime(self._device, indices))
        return self._lifetimes[id(indices)].call_on(bridge.stream_of(indices))

    def _multiply(self, x: Tensor, values: Tensor | None, transpose: bool) -> Tensor:
        rows, (cols, width) = self.matrix.shape[transpose], x.shape
        if self.matrix.nnz == 0 or width == 0:
            return x.new_zeros((rows, width))
        key = transpose, (min(width, WIDEST_TUNING) - 1).bit_length(), values is not None
        if key not in self._prepared:
            with self._lock:
                if key not in self._prepared:
                    self._prepared[key] = self._prepare(transpose, min(width, WIDEST_TUNING), values is not None)
        product, blank, slots = self._prepared[key]
        if values is not None:
            # Each call has an encoding of its own, since others may run in other threads, streams or graphs.
            bits = values.view(blank.dtype)
            bits = bits.masked_fill(bits == -1, -2)  # That NaN marks padding in some plans.
            if bits.dtype is torch.int16:  # Tensor-core plans take +0 for no entry, so a zero is stored as -0.
                bits.masked_fill_(bits == 0, -(2**15))
            words = blank.index_copy(0, slots, bits)
            product = product(words.data_ptr())
        y = x.new_empty((rows, width))
        product(
            View(x.data_ptr(), cols, width, width, 1), View(y.data_ptr(), rows, width, width, 1), bridge.stream_of(x)
        )
        return y

    def _prepare(self, transpose: bool, width: int, rewritten: bool) -> tuple[Any, Tensor | None, Tensor | None]:
        """A product. If its values are to be rewritten, a function gives the product at an address instead.

        That comes with the encoding without values, and the place of each of A's entries in it.
        """
        device, place = self._device, self.place
        with bridge.cupy_scope(place):
            matrix = self.matrix.moved_to(device.xp)
            matrix, order = transpose_csr(matrix) if transpose else (matrix, None)
            plan, problem = kernels.tuned_matrix(matrix, width, self.effort, device)
            if not rewritten:
                return kernels.product_of(matrix, plan, problem, device, place), None, None
            product, data, slots = kernels.rewritable_product(matrix, plan, problem, device, place)
            if order is not None:
                slots[order] = slots.copy()
            with torch.inference_mode(False):
                words = data.view(BITS[self.dtype.itemsize])
            places = bridge.tensor_from(slots, torch.int64, place)
            product.lifetime.keep(places)
            return lru_cache(KEPT_ADDRESSES)(partial(_at_address, product)), words, places

    def _sample(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        operands, width = (left.data_ptr(), right.data_ptr()), left.shape[1]
        key = width, sddmm.alignment_of(*operands, width * self.dtype.itemsize)
        if key not in self._samplers:
            precision, stream = self.matrix.precision, bridge.stream_of(left)
            self._samplers[key] = sddmm.sampler(self._device, precision, self.matrix.nnz, *key, stream)
        entries = self._entries
        rows = entries.data_ptr()
        with self._reading(entries):
            self._samplers[key](*operands, rows, rows + 4 * self.matrix.nnz, result.data_ptr(), bridge.stream_of(left))


def _at_address(product: Product, address: int) -> Product:
    """Return the product on a copy of its encoding. It does not own that memory, which torch frees after the call."""
    device, data = product.device, product.encoding.data
    if device.emulated:
        data = np.frombuffer((ctypes.c_uint8 * data.nbytes).from_address(address), np.uint8)
    else:
        memory = device.xp.cuda.UnownedMemory(address, data.nbytes, data, data.device.id)
        data = device.xp.ndarray(data.shape, data.dtype, device.xp.cuda.MemoryPointer(memory, 0))
    encoding = replace(product.encoding, data=data)
    return Product(product.plan, encoding, product.problem, device, lifetime=product.lifetime)


def create_products(matrix: Csr, place: torch.device, effort: str, order: GivenOrder | None) -> Products:
    if device := bridge.device_for(place):
        return KernelProducts(matrix, place, effort, order, device)
    return HostProducts(matrix, place, effort, order)


def _unpickled(fields: tuple, marker: Tensor, effort: str, order: GivenOrder | None = None) -> Products:
    shape, indptr, indices, values = fields
    matrix = Csr(shape, indptr, indices, values, bridge.precision_of(marker.dtype))
    return create_products(matrix, marker.device, effort, order)
