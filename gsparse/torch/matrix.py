"""SparseMatrix and its custom ops. The ops come in two pairs, and each is the gradient of its partner."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsparse.api.compiling import check_effort
from gsparse.core.errors import InputError
from gsparse.matrices.convert import to_csr
from gsparse.matrices.given_order import GivenOrder, check_order, given_order
from gsparse.torch import bridge
from gsparse.torch.holder import Holder, ReadOnlyValues, keep_alive, needs_dispatcher, resolve_handle
from gsparse.torch.products import create_products


@torch.library.custom_op("gsparse::spmm", mutates_args=())
def spmm(x: Tensor, handle: Tensor, values: Tensor | None, rows: int, transpose: bool) -> Tensor:
    """Return A x, or A' x if `transpose` is set. The result has `rows` rows."""
    return resolve_handle(handle).multiply(x, values, transpose)


@torch.library.custom_op("gsparse::sddmm", mutates_args=())
def sddmm(left: Tensor, right: Tensor, handle: Tensor, entries: int) -> Tensor:
    """Return the elements of left right' at A's entries."""
    return resolve_handle(handle).sample(left, right)


spmm.register_fake(lambda x, handle, values, rows, transpose: x.new_empty((rows, x.shape[1])))
sddmm.register_fake(lambda left, right, handle, entries: left.new_empty(entries))


def _setup_spmm(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, handle, values, _, ctx.transpose = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(x if values is not None and values.requires_grad else None, handle, values)
    keep_alive(ctx, handle)


def _spmm_backward(ctx: Any, gradient: Tensor) -> tuple:
    (x, handle, values), of_x, of_values = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_x = spmm(gradient, handle, values, ctx.rows, not ctx.transpose)
    if ctx.needs_input_grad[2]:
        of_values = sddmm(*((x, gradient) if ctx.transpose else (gradient, x)), handle, values.shape[0])
    return of_x, None, of_values, None, None


def _setup_sddmm(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    keep_alive(ctx, inputs[2])


def _sddmm_backward(ctx: Any, gradient: Tensor) -> tuple:
    left, right, handle = ctx.saved_tensors
    of_left = spmm(right, handle, gradient, left.shape[0], False) if ctx.needs_input_grad[0] else None
    of_right = spmm(left, handle, gradient, right.shape[0], True) if ctx.needs_input_grad[1] else None
    return of_left, of_right, None, None


spmm.register_autograd(_spmm_backward, setup_context=_setup_spmm)
sddmm.register_autograd(_sddmm_backward, setup_context=_setup_sddmm)


@torch.library.custom_op("gsparse::in_csr_order", mutates_args=())
def in_csr_order(values: Tensor, handle: Tensor, entries: int, is_named: bool) -> Tensor:
    """Reorder values to sorted CSR. The op refuses an unnamed order itself, so compiled code raises the same error."""
    return resolve_handle(handle).in_csr_order(values, is_named)


@torch.library.custom_op("gsparse::in_given_order", mutates_args=())
def in_given_order(values: Tensor, handle: Tensor, count: int) -> Tensor:
    """Reorder values from sorted CSR to the order in which A was given."""
    return resolve_handle(handle).in_given_order(values)


in_csr_order.register_fake(lambda values, handle, entries, is_named: values.new_empty(entries))
in_given_order.register_fake(lambda values, handle, count: values.new_empty(count))


def _setup_reordering(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.length = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])
    keep_alive(ctx, inputs[1])


in_csr_order.register_autograd(
    lambda ctx, gradient: (in_given_order(gradient, *ctx.saved_tensors, ctx.length), None, None, None),
    setup_context=_setup_reordering,
)
in_given_order.register_autograd(
    lambda ctx, gradient: (in_csr_order(gradient, *ctx.saved_tensors, ctx.length, True), None, None),
    setup_context=_setup_reordering,
)


class SparseMatrix(Holder):
    """A sparse matrix with a fixed pattern, whose product `A @ x` is differentiable.

    A is anything that `gsparse.compile` takes, and `effort` is as there. A tensor gives its own floating-point type and
    device; anything else has torch's default type on the CPU, unless `dtype` and `device` say otherwise.
    """

    _given_shape: tuple[int, ...] | None = None  # A module that release 0.1 pickled lacks this attribute.

    def __init__(
        self, A: Any, *, dtype: torch.dtype | None = None, device: Any = None, effort: str = "default"
    ) -> None:
        super().__init__()
        check_effort(effort)
        is_tensor = isinstance(A, Tensor)
        if is_tensor and A.requires_grad:
            raise InputError("no gradient would reach A: detach it, and pass its values to each call as `values`")
        own_type = A.dtype if is_tensor and A.is_floating_point() else torch.get_default_dtype()
        precision = bridge.precision_of(dtype or own_type)
        place = bridge.parse_place((A.device if is_tensor else "cpu") if device is None else device)
        with bridge.cupy_scope(A.device) if is_tensor else nullcontext():
            matrix = to_csr(A, precision).moved_to(np)
            given = given_order(A, matrix)
        order = given if isinstance(given, GivenOrder) else None
        self.shape = matrix.shape
        self._given_shape = order.shape if order else None
        self._hold(create_products(matrix, place, effort, order if order and not order.is_csr else None))

    def _hold(self, held: Any) -> None:
        """Keep plain copies of what `forward` reads, since torch.compile cannot look into the matrix."""
        super()._hold(held)
        self._nnz, self._is_reordered = held.matrix.nnz, held.order is not None

    @property
    def values(self) -> Tensor:
        """A read-only copy of the entries in the order "csr": row by row, with rising columns."""
        matrix = self._held.matrix
        with torch.inference_mode(False):  # In inference mode, torch would not count the writes.
            values = bridge.host_tensor(matrix.values, matrix.precision).to(self._held.place, copy=True)
            return values.as_subclass(ReadOnlyValues)

    def forward(self, x: Tensor, values: Tensor | None = None, *, order: str | None = None) -> Tensor:
        """Return A x, for x of shape (K, N) or (K,). `values` stands in for A's own, and gets gradients too.

        Its `order` is "given", that of the values or edges which A was given with, or "csr", that of `self.values`.
        Where the two differ, it must be named.
        """
        check_order(order)
        if not isinstance(x, Tensor) or not (values is None or isinstance(values, Tensor)):
            raise InputError("a SparseMatrix takes tensors; gsparse.compile serves other arrays")
        if type(values) is ReadOnlyValues:  # Its guard would slow every step of the call.
            values = values.as_subclass(Tensor)
        if x.ndim == 1:
            return self.forward(x[:, None], values, order=order)[:, 0]
        x, values = self._cast_input(x), None if values is None else self._cast_input(values)
        if values is not None and order != "csr":
            if values.ndim > 1 and values.shape == self._given_shape:
                values = values.flatten()
            if self._is_reordered:
                values = in_csr_order(values, self._handle, self._nnz, order == "given")
        if needs_dispatcher(x, values):
            return self._cast_result(spmm(x, self._handle, values, self.shape[0], False))
        return self._cast_result(self._held.multiply(x, values, False))

    def __matmul__(self, x: Tensor) -> Tensor:
        return self(x)

    def extra_repr(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, {self._nnz} entries"
