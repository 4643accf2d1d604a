"""SparseMatrix and the custom ops of its tuned products. Each op is the gradient of its partner in a pair."""

from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gsparse.api.compiling import check_effort
from gsparse.core.errors import InputError
from gsparse.matrices.convert import to_csr
from gsparse.matrices.given_order import GivenOrder, check_order, given_order
from gsparse.torch import bridge
from gsparse.torch.graphs import convolution
from gsparse.torch.graphs.calls import REDUCTIONS, Graph
from gsparse.torch.graphs.edges import Edges, are_learnt, edges_of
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
    _is_transposed = False
    _is_fixed = True  # Its products are tuned.
    _SETTINGS: tuple[str, ...] = ("_given_shape",)  # The transpose has the same.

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

    @staticmethod
    @torch._disable_dynamo
    def from_edge_index(
        edge_index: Tensor,
        values: Tensor | None = None,
        size: int | tuple[int, int] | None = None,
        *,
        fixed: bool = False,
    ) -> "SparseMatrix":
        """Return the graph whose messages go from the nodes in `edge_index[0]` to those in `edge_index[1]`.

        `size` is the number of nodes, or the pair (sources, targets). With it, a graph on a GPU is built without
        waiting for that GPU. `fixed` tunes the sum and the mean, which pays only if the graph serves many steps.
        """
        return EdgeListMatrix(edges_of(edge_index, values, size), fixed)

    def _hold(self, held: Any) -> None:
        """Keep plain copies of what `forward` reads, since torch.compile cannot look into the matrix."""
        super()._hold(held)
        self._nnz, self._place, self._is_reordered = held.matrix.nnz, held.place, held.order is not None

    @property
    def nnz(self) -> int:
        return self._nnz

    @property
    def indices(self) -> Tensor:
        """A copy of the row of each entry, and below it the column, in the order of `values`."""
        indices = self._held.edges.indices.long()
        return indices.flip(0) if self._is_transposed else indices

    @property
    def edge_index(self) -> Tensor:
        """The indices as PyTorch Geometric lists them: each entry's column, and below it the row."""
        return self.indices.flip(0)

    @property
    def values(self) -> Tensor:
        """A read-only copy of the entries in the order "csr": row by row, with rising columns."""
        matrix = self._held.matrix
        with torch.inference_mode(False):  # In inference mode, torch would not count the writes.
            values = bridge.host_tensor(matrix.values, matrix.precision).to(self._held.place, copy=True)
            return values.as_subclass(ReadOnlyValues)

    @property
    @torch._disable_dynamo
    def T(self) -> Self:
        """The transpose. It shares this matrix's memory and kernels, and lists the entries in the same order."""
        transpose = type(self).__new__(type(self))
        Holder.__init__(transpose)
        for name in self._SETTINGS:
            setattr(transpose, name, getattr(self, name))
        transpose.shape, transpose._is_transposed = self.shape[::-1], not self._is_transposed
        transpose._hold(self._held)
        for name, child in self.named_children():
            transpose.add_module(name, child.T)
        return transpose

    def forward(
        self, x: Tensor, values: Tensor | None = None, *, order: str | None = None, reduce: str = "sum"
    ) -> Tensor:
        """Return A x, for x of shape (K,), (K, N) or (K, heads, N). Each row may take a mean, max or min instead.

        `values` stands in for A's own, and gets gradients too. It may have a column for each head. Its `order` is
        "given", that of the values or edges which A was given with, or "csr", that of `self.values`. Where the two
        differ, it must be named.
        """
        self._check_order(order)
        if reduce not in REDUCTIONS:
            raise InputError(f"unknown reduce {reduce!r}; choose from {', '.join(REDUCTIONS)}")
        if not isinstance(x, Tensor) or not (values is None or isinstance(values, Tensor)):
            raise InputError("a SparseMatrix takes tensors; gsparse.compile serves other arrays")
        if type(values) is ReadOnlyValues:  # Its guard would slow every step of the call.
            values = values.as_subclass(Tensor)
        if x.ndim == 1:
            return self.forward(x[:, None], values, order=order, reduce=reduce)[:, 0]
        x, values = self._cast_input(x), self._values_of_call(values, order)
        if x.ndim == 2:
            return self._reduce(x, values, reduce)
        self._graph.check_features("x", x, self.shape[1])
        if values is not None and values.ndim == 2:
            return self._cast_result(self._graph.aggregate(x, values, reduce))
        return self._reduce(x.flatten(1), values, reduce).unflatten(1, x.shape[1:])

    def __matmul__(self, x: Tensor) -> Tensor:
        return self(x)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
    ) -> Tensor:
        """Return activation(A x weight' + bias), a layer of a graph convolutional network.

        `weight` and `bias` are those of an nn.Linear, and `activation` is "relu" or None.
        """
        convolution.check_operands(x, weight, bias, activation, self.shape[1])
        relu, tuned = activation == "relu", self._with_own_values
        if tuned is None or not convolution.can_fuse(tuned, x, weight, bias):
            return convolution.convolve(self, x, weight, bias, relu)
        is_after = convolution.is_cheaper_after(x, weight.shape[0], on_tie=True)  # Only then is the epilogue fused.
        return convolution.FusedConvolution.apply(x, weight, bias, relu, is_after, tuned)

    def sddmm(self, left: Tensor, right: Tensor, *, order: str | None = None) -> Tensor:
        """Return the dot product of left[i] and right[j] for each entry (i, j), and for each head if there are any."""
        self._check_own_order(order)
        return self._graph.sddmm(self._cast_input(left), self._cast_input(right))

    def edge_softmax(self, scores: Tensor, *, order: str | None = None) -> Tensor:
        """Return the softmax of scores of shape (nnz,) or (nnz, heads) over the entries of each row."""
        self._check_own_order(order)
        return self._graph.softmax(scores)

    def attention(
        self,
        x: Tensor,
        source_scores: Tensor,
        target_scores: Tensor,
        *,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
    ) -> Tensor:
        """Pass the messages of a graph attention network. The matrix's values play no part.

        Row i sums x[j] over its entries (i, j), weighted by softmax(leaky_relu(source_scores[j] + target_scores[i])).
        """
        return self._graph.attention(self._cast_input(x), source_scores, target_scores, negative_slope, dropout)

    def extra_repr(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, {self._nnz} entries"

    @property
    def _graph(self) -> Graph:
        return Graph(
            self._handle, self._is_transposed, self.shape[0], self.shape[1], self._nnz, self._place, self._dtype
        )

    @property
    def _with_own_values(self) -> "SparseMatrix | None":
        """The matrix whose tuned encoding holds this graph's values, if there is one."""
        return self

    def _cast_input(self, x: Tensor) -> Tensor:
        return super()._cast_input(x) if isinstance(x, Tensor) else x

    def _check_order(self, order: str | None) -> None:
        check_order(order)

    def _check_own_order(self, order: str | None) -> None:
        self._check_order(order)
        if self._is_reordered and order != "csr":
            raise InputError(
                'A was not given as sorted CSR, and this call lists the entries as `indices` does: pass order="csr", '
                "or build the matrix with from_edge_index, which keeps the edges' order"
            )

    def _values_of_call(self, values: Tensor | None, order: str | None) -> Tensor | None:
        """Return a call's values in the order of `indices`."""
        if values is None:
            return None
        values = self._cast_input(values)
        if order != "csr" and values.ndim > 1 and values.shape == self._given_shape:
            values = values.flatten()
        if order == "csr" or not self._is_reordered:
            return values
        arguments = self._handle, self._nnz, order == "given"
        if values.ndim == 2 and values.shape[1]:
            return torch.stack([in_csr_order(head, *arguments) for head in values.unbind(1)], 1)
        return in_csr_order(values, *arguments)

    def _reduce(self, x: Tensor, values: Tensor | None, reduce: str) -> Tensor:
        if reduce == "sum" and self._is_tuned_for(x):
            return self._cast_result(self._multiply(x, values))
        if reduce == "mean" and self._is_tuned_for(x) and x.dtype != torch.float16:  # There, the sum could overflow.
            return self._cast_result(self._graph.divide_by_degrees(self._multiply(x, values)))
        return self._cast_result(self._graph.aggregate(x, values, reduce))

    def _is_tuned_for(self, x: Tensor) -> bool:
        return True

    def _multiply(self, x: Tensor, values: Tensor | None) -> Tensor:
        if needs_dispatcher(x, values):
            return spmm(x, self._handle, values, self.shape[0], self._is_transposed)
        return self._held.multiply(x, values, self._is_transposed)


class EdgeListMatrix(SparseMatrix):
    """What `from_edge_index` returns. It keeps the edges as listed, and takes features of any floating type."""

    _is_reordered = False
    _is_encoded = False  # Whether `_tuned` holds the graph's own values, and not ones.
    _SETTINGS = "_is_fixed", "_is_encoded"
    _tuned: SparseMatrix  # Only a fixed graph has this.

    def __init__(self, edges: Edges, fixed: bool) -> None:
        Holder.__init__(self)
        self.shape, self._is_fixed = edges.shape, bool(fixed)
        self._hold(edges)
        if not fixed:
            return
        values = torch.ones(self._nnz, device="cpu")
        if edges.values is not None and edges.values.ndim == 1 and not are_learnt(edges.values):
            # The tuned encoding holds a copy, so the other calls must see no later change either.
            edges.values, self._is_encoded = edges.values.clone(), True
            values = edges.values.double()
        entries = scipy.sparse.coo_array((values.numpy(force=True), edges.indices.numpy(force=True)), edges.shape)
        self._tuned = SparseMatrix(entries, dtype=edges.dtype, device=edges.place)

    def _hold(self, held: Edges) -> None:
        """The handle is no buffer here, since it lies on the CPU wherever the edges are."""
        self._held, self._handle, self._nnz, self._place, self._dtype = (
            held,
            held.handle,
            held.count,
            held.place,
            held.dtype,
        )
        self._has_values = held.values is not None

    @property
    def values(self) -> Tensor:
        """A copy of the values in the edges' order. It is read-only, unless gradients flow through it."""
        own = self._held.values
        if own is not None and own.requires_grad:
            return own.to(self._place, self._dtype, copy=True)
        with torch.inference_mode(False):
            values = torch.ones(self._nnz, device=self._place) if own is None else own
            return values.to(self._place, self._dtype, copy=True).as_subclass(ReadOnlyValues)

    @property
    def _graph(self) -> Graph:
        return Graph(self._handle, self._is_transposed, self.shape[0], self.shape[1], self._nnz, self._place, None)

    @property
    def _with_own_values(self) -> SparseMatrix | None:
        return self._tuned if self._is_fixed and (self._is_encoded or not self._has_values) else None

    def _cast_input(self, x: Tensor) -> Tensor:
        return x

    def _cast_result(self, y: Tensor) -> Tensor:
        return y

    def _check_order(self, order: str | None) -> None:
        check_order(order)
        if order == "csr":
            raise InputError("a graph from an edge_index takes values in the order of its edges: leave `order` out")

    def _values_of_call(self, values: Tensor | None, order: str | None) -> Tensor | None:
        own = self._held.values
        return own.to(self._place) if values is None and own is not None else values

    def _is_tuned_for(self, x: Tensor) -> bool:
        return self._is_fixed and x.dtype == self._dtype

    def _multiply(self, x: Tensor, values: Tensor | None) -> Tensor:
        if values is None or (self._is_encoded and values is self._held.values):
            return self._tuned._multiply(x, None)
        return self._tuned._multiply(x, self._tuned._values_of_call(values.to(x.dtype), "given"))
