"""What stands in a model in place of a layer's experts."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.torch.experts.finding import PROJECTIONS
from gsparse.torch.holder import is_watched

if TYPE_CHECKING:
    from gsparse.torch.experts.cache import ExpertCache


class _ForInference(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return run(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise InputError("cached experts have no gradients: they are for inference")


class CachedExperts(nn.Module):
    def __init__(self, original: nn.Module, cache: "ExpertCache", index: int) -> None:
        super().__init__()
        self._cache, self._index, self.training = cache, index, original.training
        self._gating = copy.copy(original)  # for its activation, which each architecture may define in its own way
        self._gating._parameters = {}

    @torch._disable_dynamo
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if is_watched(hidden_states, top_k_weights):
            return _ForInference.apply(self._mixed, *inputs)
        return self._mixed(*inputs)

    def _mixed(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        store, kind = self._cache._stores[1], x.device.type
        if torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self._mixed(x.to(store.dtype), chosen, weights).to(x.dtype)
        if x.dtype != store.dtype:
            raise InputError(f"the input is {x.dtype}, but the experts are {store.dtype}")
        if not (
            x.ndim == chosen.ndim == 2 and x.shape == (len(chosen), store.shape[0]) and weights.shape == chosen.shape
        ):
            raise InputError(f"experts take tokens x {store.shape[0]} inputs, and tokens x k choices and weights")
        if chosen.is_floating_point() or chosen.device != x.device:
            raise InputError(f"the choices of experts must be integers on {x.device}")
        if chosen.numel() == 0:
            return torch.zeros_like(x)
        y = self._cache._outputs(self._index, x, chosen.long().contiguous(), self._gating._apply_gate)
        return (y.unflatten(0, chosen.shape) * weights.unsqueeze(2)).sum(1).to(x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cache._follow(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As the original layer would, so that a model without a cache can load it."""
        for name, store in zip(PROJECTIONS, self._cache._stores, strict=True):
            destination[prefix + name] = store.weights(self._index)
