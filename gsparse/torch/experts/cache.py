"""ExpertCache. See docs/experts.md."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError, OutOfMemoryError
from gsparse.matrices.limits import Between
from gsparse.ops.experts import predictor
from gsparse.ops.experts.directory import Policy
from gsparse.torch import bridge, text
from gsparse.torch.experts.finding import PROJECTIONS, Geometry, expert_layers, geometry_of, routing_of
from gsparse.torch.experts.layer import CachedExperts
from gsparse.torch.experts.slots import Gate, Slots, slots_in
from gsparse.torch.experts.store import Compression, Store

POLICIES = ("predictor", "lru")
SIZES = Between(0.0, 2**63)


class Statistics(NamedTuple):
    hits: int = 0  # experts that a call found in the cache
    misses: int = 0  # and those that it waited for
    bytes_moved: int = 0  # for misses and guesses


class ExpertCache:
    """Moves a model's experts to host memory, in place, and serves them through a cache where the model runs.

    `size` is the cache's bytes, or up to 1 a share of the experts' dense bytes. `sparsity`, such as 0.5 or "2:4",
    prunes each expert by magnitude, and `quantize`, such as "int8", rounds it; either stores it compressed.
    The model keeps the cache as `model.expert_cache`.
    """

    def __init__(
        self,
        model: nn.Module,
        size: float,
        *,
        policy: str = "predictor",
        sparsity: float | str | None = None,
        quantize: str | None = None,
    ) -> None:
        layers = expert_layers(model)
        geometry, dtype = geometry_of(layers), _dtype_of(layers)
        size, compression = _bytes_for(size, geometry, dtype), Compression.checked(sparsity, quantize, dtype)
        check_policy(policy)
        weights = [[getattr(layer, key) for layer in layers.values()] for key in PROJECTIONS]
        # One expert shows how large all will be, at least, before the long work on the rest.
        _slots_for(size, geometry, _stores_of([[each[0][:1]] for each in weights], compression))
        self._set_up(geometry, _stores_of(weights, compression), compression, size, policy)
        for name, layer in self._replacements(layers).items():
            model.set_submodule(name, layer)
        self._serve(model)

    def _set_up(
        self, geometry: Geometry, stores: list[Store], compression: Compression | None, size: int, policy: str
    ) -> None:
        self._geometry, self._stores, self._compression = geometry, stores, compression
        self._size, self._count = size, _slots_for(size, geometry, stores)
        self._lock = threading.Lock()
        self._predict_with(predictor.unfitted(geometry.layers, geometry.experts) if policy == "predictor" else None)

    def _serve(self, model: nn.Module) -> None:
        model.expert_cache = self
        model.register_load_state_dict_pre_hook(_refuse_experts)

    def _predict_with(self, weights: np.ndarray | None) -> None:
        with self._lock:
            self._predictor = weights
            self._empty()

    def _empty(self) -> None:
        """Where all experts fit, a predictor only costs time."""
        weights = None if self._count == self._geometry.layers * self._geometry.experts else self._predictor
        self._policy = Policy("lru") if weights is None else Policy.predicting(weights)
        self._slots: Slots | None = None

    def _replacements(self, layers: dict[str, nn.Module]) -> dict[str, CachedExperts]:
        return {name: CachedExperts(layer, self, index) for index, (name, layer) in enumerate(layers.items())}

    def fit(self, model: nn.Module, calibration: Tensor) -> None:
        """Teaches the predictor from what `model` chooses for a batch of tokens, and empties the cache."""
        if getattr(model, "expert_cache", None) is not self:
            raise InputError("fit takes the model whose experts this cache holds, and then its tokens")
        if self._predictor is None:
            raise InputError('the policy "lru" has nothing to fit')
        if not isinstance(calibration, Tensor) or calibration.numel() < 2:
            raise InputError("calibration must be a tensor of at least two tokens, of shape (batch, length)")
        if not hasattr(model, "get_input_embeddings"):
            raise InputError("fit needs a language model of transformers, which takes tokens")
        text.check_tokens(calibration, model, "calibration")
        layers = [module for module in model.modules() if isinstance(module, CachedExperts)]
        texts = calibration.to(model.device).split(1)
        runs = (partial(model.base_model, each, use_cache=False) for each in texts)
        chosen = torch.cat([routing_of(layers, self._geometry.experts, 1, run)[0] for run in runs])
        self._predict_with(predictor.fitted(chosen.numpy()))

    def resize(self, size: float) -> None:
        """Empties the cache, and gives it another size."""
        size = _bytes_for(size, self._geometry, self._stores[0].dtype)
        with self._lock:
            self._size, self._count = size, _slots_for(size, self._geometry, self._stores)
            self._empty()

    def statistics(self) -> Statistics:
        """Since the cache was last empty. This waits for the GPU."""
        if self._slots is None:
            return Statistics()
        state = self._slots.state()
        hits, misses, guesses = (int(state[name]) for name in ("hits", "misses", "guesses"))
        return Statistics(hits, misses, (misses + guesses) * _expert_bytes(self._stores))

    def _follow(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Serves the model's `to`, `half` and the like. The slots go if it moves, and the next call makes new ones."""
        with self._lock:
            dtype, place = self._stores[0].dtype, self._slots.place if self._slots else torch.device("cpu")
            target = fn(torch.empty(0, dtype=dtype, device=place))
            if target.dtype != dtype:
                stores = [store.converted(target.dtype, self._compression) for store in self._stores]
                self._stores, self._count = stores, _slots_for(self._size, self._geometry, stores)
                self._empty()
            elif target.device != place:
                self._slots = None

    def _outputs(self, layer: int, x: Tensor, chosen: Tensor, gate: Gate) -> Tensor:
        with self._lock:  # or another thread could give a slot away between this one's launches
            if self._slots is None:
                self._slots = self._slots_in(x.device)
            if self._slots.place != x.device:
                raise InputError(f"the input is on {x.device}, but the cache of experts is on {self._slots.place}")
            return self._slots.outputs(layer, x, chosen, gate)

    def _slots_in(self, place: torch.device) -> Slots:
        try:
            return slots_in(place, self._stores, self._count, self._policy)
        except torch.OutOfMemoryError:
            wanted = self._count * _expert_bytes(self._stores)
            raise OutOfMemoryError(f"{place} has no room for a cache of {wanted:,} bytes: resize it") from None

    def __repr__(self) -> str:
        experts, each = self._geometry.layers * self._geometry.experts, _expert_bytes(self._stores)
        return f"<ExpertCache for {self._count} of {experts} experts of {each:,} bytes, policy {self._policy.name}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_slots": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def check_policy(policy: Any) -> None:
    if not isinstance(policy, str) or policy not in POLICIES:
        raise InputError(f"unknown policy {policy!r}; choose {' or '.join(POLICIES)}")


def _refuse_experts(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before torch loads the rest, which would leave one model's routers with another's experts."""
    layers = (name for name, layer in model.named_modules() if isinstance(layer, CachedExperts))
    if any(f"{prefix}{name}.{key}" in state_dict for name in layers for key in PROJECTIONS):
        raise InputError("cached experts cannot be loaded from a state_dict: load it before you make the ExpertCache")


def _dtype_of(layers: dict[str, nn.Module]) -> torch.dtype:
    weights = {f"{name}.{key}": getattr(layer, key) for name, layer in layers.items() for key in PROJECTIONS}
    dtype = next(iter(weights.values())).dtype
    for name, weight in weights.items():
        if type(weight) is not nn.Parameter or weight.is_meta or weight.dtype != dtype:
            raise InputError(f"{name} cannot be cached: it is not a plain parameter with values of {dtype}")
    return bridge.DTYPES[bridge.precision_of(dtype)]


def _stores_of(weights: list[list[Tensor]], compression: Compression | None) -> list[Store]:
    """A GPU, if there is one, compresses the experts one at a time."""
    if compression is None:
        return [Store.dense(layers) for layers in weights]
    place = weights[0][0].device if weights[0][0].is_cuda else bridge.place_chosen("auto")
    with bridge.preparing(place):
        return [
            Store.compressed([compression.encoded(compression.applied(w, place)) for w in each] for each in layers)
            for layers in weights
        ]


def _bytes_for(size: Any, geometry: Geometry, dtype: torch.dtype) -> int:
    size = SIZES.checked("size", size)
    dense = geometry.layers * geometry.experts * sum(map(math.prod, geometry.shapes)) * dtype.itemsize
    return round(size * dense if size <= 1 else size)


def _expert_bytes(stores: Sequence[Store]) -> int:
    return sum(store.nbytes for store in stores)


def _slots_for(size: int, geometry: Geometry, stores: Sequence[Store]) -> int:
    each = _expert_bytes(stores)
    if size < geometry.chosen * each:
        raise InputError(
            f"a cache of {size:,} bytes is too small for one token's experts: "
            f"a layer's {geometry.chosen} take {geometry.chosen * each:,} bytes"
        )
    return min(size // each, geometry.layers * geometry.experts)
