"""Runs projections that share an input as one product, without a change to the code that calls them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.torch.dense import is_linear, weight_of
from gsparse.torch.linear import bias_from

# The merged layer's name, and those of its members in their parent.
GROUPS = {
    "merged_qkv": ("q_proj", "k_proj", "v_proj"),
    "merged_gate_up": ("gate_proj", "up_proj"),
}
CROSS_ATTENTION = ("cross", "encoder_attn")  # there the query has an input of its own


class Group(NamedTuple):
    name: str  # the merged layer's full name
    members: tuple[str, ...]


def groups_in(model: nn.Module) -> Iterator[Group]:
    for path, parent in model.named_modules():
        if any(word in path.rpartition(".")[2] for word in CROSS_ATTENTION):
            continue
        prefix = f"{path}." if path else ""
        for name, members in GROUPS.items():
            layers = [getattr(parent, member, None) for member in members]
            if all(map(is_linear, layers)) and len(set(map(_kind, layers))) == 1 and not hasattr(parent, name):
                yield Group(prefix + name, tuple(prefix + member for member in members))


def _kind(layer: Any) -> tuple:
    weight = weight_of(layer)
    return weight.shape[1], weight.dtype, weight.device, layer.bias is not None and (layer.bias.requires_grad,)


def stacked(layers: Sequence[nn.Module]) -> tuple[Tensor, nn.Parameter | None]:
    """The weights and bias of the one layer that does the work of all."""
    first = layers[0]
    if len(layers) == 1:
        return weight_of(first), first.bias
    weight = torch.cat([weight_of(layer) for layer in layers])
    if first.bias is None:
        return weight, None
    return weight, bias_from(*(layer.bias for layer in layers))


def install(model: nn.Module, group: Group, layer: nn.Module) -> None:
    """Puts `layer` beside the group's members, and in place of each a module that takes its share of the result."""
    members = [model.get_submodule(name) for name in group.members]
    parent, _, name = group.name.rpartition(".")
    model.get_submodule(parent).add_module(name, layer)
    shared = _SharedResult(layer, len(members))
    bounds = pairwise(accumulate((len(weight_of(member)) for member in members), initial=0))
    for index, (name, member, (start, stop)) in enumerate(zip(group.members, members, bounds, strict=True)):
        model.set_submodule(name, Projection(shared, index, start, stop).train(member.training))


class _SharedResult:
    """The first member to see an input multiplies; the others take their shares, and the last lets go of it."""

    def __init__(self, layer: nn.Module, members: int) -> None:
        self.layer, self.members = layer, tuple(range(members))
        self.pending: tuple | None = None  # replaced whole, so that threads at worst multiply again

    def result_for(self, x: Tensor, member: int) -> Tensor:
        pending, stamp = self.pending, _stamp(x)
        if pending is None or pending[0] is not x or pending[1] != stamp or member not in pending[3]:
            pending = x, stamp, self.layer(x), self.members
        waiting = tuple([other for other in pending[3] if other != member])
        self.pending = (x, stamp, pending[2], waiting) if waiting else None
        return pending[2]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "pending": None}


def _stamp(x: Tensor) -> tuple[int, bool]:
    """Differs once `x` was changed in place, wherever torch counts such changes."""
    counted = not torch.compiler.is_compiling() and not x.is_inference()
    return x._version if counted else 0, torch.is_grad_enabled()


class Projection(nn.Module):
    """Some of the outputs of a merged layer."""

    def __init__(self, shared: _SharedResult, index: int, start: int, stop: int) -> None:
        super().__init__()
        self._shared, self._index, self._start = shared, index, start
        self.in_features, self.out_features = shared.layer.in_features, stop - start

    @property
    def weight(self) -> Tensor:
        return self._shared.layer.weight.narrow(0, self._start, self.out_features)

    @property
    def bias(self) -> Tensor | None:
        bias = self._shared.layer.bias
        return None if bias is None else bias.narrow(0, self._start, self.out_features)

    def forward(self, input: Tensor) -> Tensor:
        return self._shared.result_for(input, self._index).narrow(-1, self._start, self.out_features)

    def extra_repr(self) -> str:
        return f"outputs {self._start} to {self._start + self.out_features - 1} of the merged layer"
