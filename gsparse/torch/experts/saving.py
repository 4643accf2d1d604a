"""A cache's part of a saved model: its settings, its predictor, and the experts in a neutral form."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.ops.experts import predictor
from gsparse.ops.spmm.tiles.encoding import TilesEncoding
from gsparse.ops.spmm.tiles.structure import structure_of
from gsparse.torch import bridge
from gsparse.torch.experts.cache import SIZES, ExpertCache, check_policy
from gsparse.torch.experts.finding import PROJECTIONS, expert_layers, geometry_of
from gsparse.torch.experts.layer import CachedExperts
from gsparse.torch.experts.store import Compression, Store, check_alike
from gsparse.torch.packed import Packed

PREDICTOR = "expert_cache.predictor"

Read = Callable[[str], Tensor]


def contents_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors and metadata; none if the model has no cached experts."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, CachedExperts)}
    if not layers:
        return {}, {}
    cache = getattr(model, "expert_cache", None)
    if not isinstance(cache, ExpertCache) or any(layer._cache is not cache for layer in layers.values()):
        raise InputError("a model with cached experts is saved whole: pass the very one that ExpertCache was given")
    tensors = {} if cache._predictor is None else {PREDICTOR: torch.from_numpy(cache._predictor)}
    for name, layer in layers.items():
        for key, store in zip(PROJECTIONS, cache._stores, strict=True):
            if store.layout is None:
                tensors[f"{name}.{key}"] = store.weights(layer._index)
                continue
            for number, expert in enumerate(store.layers[layer._index]):
                tensors |= {
                    f"{name}.{key}.{number}.{part}": each for part, each in store.packed(expert).tensors().items()
                }
    settings = {"size": cache._size, "policy": "lru" if cache._predictor is None else "predictor"}
    settings |= (cache._compression or Compression(None, None))._asdict()
    return tensors, {"expert_cache": json.dumps(settings)}


def restored(
    model: nn.Module, text: str, read: Read, place: torch.device
) -> tuple[ExpertCache, dict[nn.Module, CachedExperts]]:
    """The cache, and what would replace each of the model's layers of experts. `text` is the metadata."""
    settings, layers = json.loads(text), expert_layers(model)
    geometry, size = geometry_of(layers), int(SIZES.checked("size", settings["size"]))
    check_policy(settings["policy"])
    compression = Compression.checked(settings["sparsity"], settings["quantize"], torch.float16)
    stores = []
    for key, shape in zip(PROJECTIONS, geometry.shapes, strict=True):
        names = [f"{name}.{key}" for name in layers]
        if compression is None:
            stores.append(Store.dense([_shaped(read, name, (geometry.experts, *shape)) for name in names]))
            continue
        with bridge.preparing(place):
            experts = ([f"{name}.{number}" for number in range(geometry.experts)] for name in names)
            stores.append(
                Store.compressed([_encoded(read, e, shape, compression, place) for e in each] for each in experts)
            )
    check_alike({store.dtype for store in stores})
    cache = ExpertCache.__new__(ExpertCache)
    cache._set_up(geometry, stores, compression, size, settings["policy"])
    if settings["policy"] == "predictor":
        weights = _shaped(read, PREDICTOR, predictor.shape_for(geometry.layers, geometry.experts)).float()
        if not weights.isfinite().all():
            raise InputError("its predictor is damaged")
        cache._predict_with(weights.numpy())
    return cache, {layers[name]: layer for name, layer in cache._replacements(layers).items()}


def _shaped(read: Read, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = read(name)
    if tensor.shape != shape:
        raise InputError(f"it does not fit this model: {name} has shape {tuple(tensor.shape)}, not {shape}")
    bridge.precision_of(tensor.dtype)
    return tensor.clone()  # the file may be replaced


def _encoded(read: Read, name: str, shape: Any, compression: Compression, place: torch.device) -> TilesEncoding:
    parts = ("bitmap", "values", "scales") if compression.quantize else ("bitmap", "values")
    packed = Packed.from_tensors(shape, {part: read(f"{name}.{part}") for part in parts}, compression.quantize)
    device = bridge.device_for(place)
    matrix = packed.to_csr(device.xp if device else np)
    if matrix.precision.itemsize != 2 or (compression.format == "tile_2_4" and structure_of(matrix).crowded_group):
        raise InputError(f"{name} is not compressed as its cache's settings say")
    return compression.encoded(matrix)
