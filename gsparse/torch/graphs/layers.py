"""PyTorch Geometric's layers, with their messages passed by a SparseMatrix. Pickles name these classes.

Each one hands a call that it cannot serve to its base class.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from gsparse.core.errors import InputError
from gsparse.torch import bridge
from gsparse.torch.graphs.convolution import convolve, is_cheaper_after
from gsparse.torch.graphs.reuse import graph_for
from gsparse.torch.graphs.scattering import can_scatter, scatter
from gsparse.torch.matrix import EdgeListMatrix, SparseMatrix

REDUCTIONS = {
    pyg.SumAggregation: "sum",
    pyg.MeanAggregation: "mean",
    pyg.MaxAggregation: "max",
    pyg.MinAggregation: "min",
}
LINEAR = "sum", "mean"
STEPS = "propagate", "message", "aggregate", "message_and_aggregate", "edge_update"
HOOKS = tuple(f"_{step}_forward{when}_hooks" for step in STEPS for when in ("_pre", ""))
REPLACEABLE = "message", "aggregate", "update", "edge_update"

Sides = tuple[int, int]  # These are the numbers of sources and of targets.


class GCNConv(pyg.GCNConv):
    _cached_edge_index: tuple[Tensor, Tensor] | None

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        sides = _sides(self, x, x, edge_index, None)
        if sides is None or not (edge_weight is None or _are_weights_for(x, edge_weight)):
            return super().forward(x, _plain(edge_index), _weights(edge_index, edge_weight))
        graph, weights = self._graph(edge_index, edge_weight, sides, x.dtype)
        reduce = REDUCTIONS[type(self.aggr_module)]
        if reduce == "sum" and weights is None and _is_plain(self.lin):
            return graph.convolve(x, self.lin.weight, self.bias)
        if reduce in LINEAR and _is_plain(self.lin):
            return convolve(lambda x: graph(x, weights, reduce=reduce), x, self.lin.weight, self.bias, False)
        out = graph(self.lin(x), weights, reduce=reduce)
        if self.normalize:  # Under autocast, PyG's messages have the wider type of its weights.
            out = out.to(torch.promote_types(out.dtype, x.dtype))
        return out if self.bias is None else out + self.bias

    @torch._disable_dynamo
    def _graph(
        self, edge_index: Any, weights: Tensor | None, sides: Sides, dtype: torch.dtype
    ) -> tuple[SparseMatrix, Tensor | None]:
        """Return the graph, and the weights that the call must pass to it."""
        if not self.normalize:
            if isinstance(edge_index, SparseMatrix) and weights is None:
                return edge_index, None
            return _unweighted(self, edge_index, sides, dtype), weights

        def normalise() -> tuple[Tensor, Tensor]:
            settings = self.improved, self.add_self_loops, self.flow, dtype
            return gcn_norm(_plain(edge_index), _weights(edge_index, weights), sides[0], *settings)

        def build(edges: Tensor, values: Tensor, fixed: bool) -> SparseMatrix:
            return SparseMatrix.from_edge_index(edges, values.detach(), sides, fixed=fixed)

        fixed = _is_fixed(self, edge_index)
        if self.cached and self._cached_edge_index is None:
            self._cached_edge_index = normalise()
        if self._cached_edge_index is not None:
            edges, values = self._cached_edge_index
            graph = graph_for(self, values, sides, True, lambda: build(edges, values, fixed))
            return graph, values if values.requires_grad else None
        if weights is not None or _has_live_values(edge_index):  # Weights may change at any call.
            edges, values = normalise()
            return build(edges, values, False), values
        kind = "normalised", sides, dtype, self.improved, self.add_self_loops
        return _shared(self, edge_index, kind, lambda: build(*normalise(), fixed)), None


class SAGEConv(pyg.SAGEConv):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        if (sides := _sides(self, sources, targets, edge_index, size)) is None:
            return super().forward(x, _plain(edge_index), _size(edge_index, size))
        if self.project:
            sources = self.lin(sources).relu()
        linear, reduce = self.lin_l, REDUCTIONS[type(self.aggr_module)]
        is_plain = _is_plain(linear)
        # With more sources than targets, the dense product would grow by more than the sparse one shrinks.
        if is_plain and reduce in LINEAR and sides[0] <= sides[1] and is_cheaper_after(sources, linear.out_channels):
            out = _aggregate(self, nn.functional.linear(sources, linear.weight), edge_index, sides, reduce)
            out = out if linear.bias is None else out + linear.bias
        else:
            out = _aggregate(self, sources, edge_index, sides, reduce)
            out = nn.functional.linear(out, linear.weight, linear.bias) if is_plain else linear(out)
        if self.root_weight and targets is not None:
            root = self.lin_r
            is_fused = is_plain and _is_plain(root) and root.bias is None
            out = out.addmm_(targets, root.weight.t()) if is_fused else out + root(targets)
        return nn.functional.normalize(out, dim=-1) if self.normalize else out


class GINConv(pyg.GINConv):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        if (sides := _sides(self, sources, targets, edge_index, size)) is None:
            return super().forward(x, _plain(edge_index), _size(edge_index, size))
        out = _aggregate(self, sources, edge_index, sides, REDUCTIONS[type(self.aggr_module)])
        return self.nn(out if targets is None else out + (1 + self.eps) * targets)


class GATConv(pyg.GATConv):
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        sides = _sides(self, sources, targets, edge_index, size)
        needs_edges = return_attention_weights is not None or (edge_attr is not None and self.lin_edge is not None)
        if sides is None or needs_edges or type(self.aggr_module) is not pyg.SumAggregation:
            return super().forward(x, _plain(edge_index), edge_attr, _size(edge_index, size), return_attention_weights)

        by_head, is_shared = (self.heads, self.out_channels), self.lin is not None
        features = (self.lin if is_shared else self.lin_src)(sources).unflatten(1, by_head)
        source_scores = (features * self.att_src).sum(2)
        if targets is None:
            target_scores = source_scores.new_zeros(sides[1], self.heads)
        elif targets is sources and is_shared:
            target_scores = (features * self.att_dst).sum(2)
        else:
            own = (self.lin if is_shared else self.lin_dst)(targets).unflatten(1, by_head)
            target_scores = (own * self.att_dst).sum(2)
        settings = {"negative_slope": self.negative_slope, "dropout": self.dropout if self.training else 0.0}
        out = self._graph(edge_index, sides).attention(features, source_scores, target_scores, **settings)
        out = out.to(source_scores.dtype)  # Under autocast, PyG's messages have the wider type of its weights.
        out = out.flatten(1) if self.concat else out.mean(1)
        if self.res is not None and targets is not None:
            out = out + self.res(targets)
        # The backward pass reads attention's result, which an activation that works in place must not reach.
        return out.clone() if self.bias is None else out + self.bias

    @torch._disable_dynamo
    def _graph(self, edge_index: Any, sides: Sides) -> SparseMatrix:
        def build() -> SparseMatrix:
            edges = _plain(edge_index)
            if self.add_self_loops:
                SparseMatrix.from_edge_index(edges, size=sides)  # A loop outside the graph must not vanish unnoticed.
                edges = add_self_loops(remove_self_loops(edges)[0], num_nodes=min(sides))[0]
            return SparseMatrix.from_edge_index(edges, size=sides)

        if isinstance(edge_index, EdgeListMatrix) and not self.add_self_loops:
            return edge_index
        return _shared(self, edge_index, ("attention", sides, self.add_self_loops), build)


CONVERTED = {kind: own for own in (GCNConv, SAGEConv, GINConv, GATConv) for kind in (own.__base__, own)}


def _sides(layer: Any, sources: Any, targets: Any, edge_index: Any, size: Any) -> Sides | None:
    """Return the graph's size, or None if the call is one for PyG's own code, which also names any mistake in it."""
    if not (_is_ordinary(layer) and _are_features(sources)):
        return None
    if not (targets is None or targets is sources or _are_features(targets)):
        return None
    if type(edge_index) is Tensor and size is None and targets is not None:  # This is the usual call.
        return (sources.shape[0], targets.shape[0]) if _is_dense(edge_index) else None
    if isinstance(edge_index, EdgeIndex):
        size = edge_index.sparse_size()
    elif not isinstance(edge_index, SparseMatrix) and not _is_dense(edge_index):
        return None
    stated = (None, None) if (size := _size(edge_index, size)) is None else size
    sides = sources.shape[0], stated[1] if targets is None else targets.shape[0]
    sides = sides[0], sides[0] if sides[1] is None else sides[1]
    if isinstance(edge_index, SparseMatrix) and edge_index.shape[::-1] != sides:
        raise InputError(
            f"the graph has {edge_index.shape[1]} sources and {edge_index.shape[0]} targets, but the features are "
            f"for {sides[0]} and {sides[1]}: pass `size` to from_edge_index"
        )
    return sides if all(each is None or each == side for each, side in zip(stated, sides, strict=True)) else None


def _is_ordinary(layer: Any) -> bool:
    """Return whether the layer reduces plain messages, and nothing wants to see or change them."""
    own, aggregation = layer.__dict__, layer._modules.get("aggr_module")  # A module finds its children slowly.
    return (
        type(aggregation) in REDUCTIONS
        and layer.flow == "source_to_target"
        and layer.node_dim in (0, -2)
        and not (layer.explain or any(map(own.get, HOOKS)) or _has_hooks(aggregation))
        and not any(map(own.__contains__, REPLACEABLE))
        and (torch.compiler.is_compiling() or not _is_transformed())
    )


def _is_transformed() -> bool:
    """Return whether torch.func, forward-mode differentiation or a trace is at work, which custom ops cannot serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def _is_dense(tensor: Any) -> bool:
    is_plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return is_plain and tensor.ndim == 2 and (tensor.is_cuda or tensor.is_cpu)


def _are_features(x: Any) -> bool:
    return _is_dense(x) and x.dtype in bridge.PRECISIONS


def _are_weights_for(x: Tensor, weights: Tensor) -> bool:
    """Weights of a wider type than the features would widen PyG's result. Autocast chooses types itself."""
    is_wider = torch.promote_types(weights.dtype, x.dtype) != x.dtype and not torch._C._is_any_autocast_enabled()
    return weights.ndim == 1 and weights.is_floating_point() and not is_wider


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _is_plain(linear: nn.Module) -> bool:
    """Return whether a linear layer does no more than multiply and add, in its own type. A lazy one has a hook."""
    is_replaced = type(linear) is not pyg.Linear or "forward" in linear.__dict__
    return not (is_replaced or _has_hooks(linear) or torch._C._is_any_autocast_enabled())


def _aggregate(layer: Any, x: Tensor, edge_index: Any, sides: Sides, reduce: str) -> Tensor:
    if reduce in LINEAR and not _is_fixed(layer, edge_index) and can_scatter(x, edge_index, sides[1]):
        return scatter(x, edge_index, sides[1], reduce)
    return _unweighted(layer, edge_index, sides, x.dtype)(x, reduce=reduce)


@torch._disable_dynamo
def _unweighted(layer: Any, edge_index: Any, sides: Sides, dtype: torch.dtype) -> SparseMatrix:
    fixed = _is_fixed(layer, edge_index)
    if isinstance(edge_index, EdgeListMatrix) and edge_index._held.values is None and edge_index._is_fixed == fixed:
        return edge_index

    def build() -> SparseMatrix:
        graph = SparseMatrix.from_edge_index(_plain(edge_index), size=sides, fixed=fixed)
        return graph.to(dtype) if fixed else graph

    return _shared(layer, edge_index, ("unweighted", sides, fixed and dtype), build)


def _shared(layer: Any, edge_index: Any, kind: Hashable, build: Callable[[], SparseMatrix]) -> SparseMatrix:
    """The edges of a SparseMatrix never change, so what is made of them lasts."""
    return graph_for(
        layer, edge_index, kind, _is_fixed(layer, edge_index) or isinstance(edge_index, SparseMatrix), build
    )


def _is_fixed(layer: Any, edge_index: Any) -> bool:
    if isinstance(edge_index, SparseMatrix):
        return layer._is_fixed or edge_index._is_fixed
    return layer._is_fixed and not _hides_writes(edge_index)


@torch._disable_dynamo
def _hides_writes(edge_index: Tensor) -> bool:
    """torch counts no writes into a tensor that was made in inference mode."""
    return edge_index.is_inference()


def _has_live_values(edge_index: Any) -> bool:
    """Return whether the graph reads the caller's tensor of values, and no copy."""
    return isinstance(edge_index, EdgeListMatrix) and edge_index._held.values is not None and not edge_index._is_encoded


def _plain(edge_index: Any) -> Any:
    return edge_index.edge_index if isinstance(edge_index, SparseMatrix) else edge_index


def _size(edge_index: Any, size: Any) -> Any:
    return edge_index.shape[::-1] if size is None and isinstance(edge_index, SparseMatrix) else size


def _weights(edge_index: Any, weights: Tensor | None) -> Tensor | None:
    """The values of a SparseMatrix serve as GCNConv's `edge_weight`, unless the call has its own."""
    if weights is not None or not isinstance(edge_index, SparseMatrix):
        return weights
    if isinstance(edge_index, EdgeListMatrix):
        return edge_index._values_of_call(None, None)
    return edge_index.values.as_subclass(Tensor)
