"""Finds a model's layers of experts, as transformers builds them, and watches what they are asked."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.ops.experts.directory import MOST_EXPERTS, MOST_IN_ALL
from gsparse.ops.experts.launch import GRAIN
from gsparse.torch.dense import check_module

PROJECTIONS = ("gate_up_proj", "down_proj")
_NAMES_OF_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


class Geometry(NamedTuple):
    layers: int
    experts: int  # in each
    chosen: int  # by one token in one layer
    shapes: tuple[tuple[int, int], ...]  # of an expert's projections


def expert_layers(model: nn.Module) -> dict[str, Any]:
    check_module(model)
    if hasattr(model, "expert_cache"):
        raise InputError("the model has a cache of experts already, as model.expert_cache")
    # transformers gives `has_gate` to every class of experts that its shared kernels serve.
    layers = {name: each for name, each in model.named_modules() if name and "down_proj" in each._parameters}
    layers = {name: each for name, each in layers.items() if hasattr(each, "has_gate")}
    if not layers:
        raise InputError("the model has no layer of experts that gsparse knows, as Mixtral and GraniteMoe have")
    return layers


def geometry_of(layers: dict[str, Any]) -> Geometry:
    """Refuses layers that one cache cannot serve."""
    for name, layer in layers.items():
        held = {key for key, _ in (*layer.named_parameters(), *layer.named_buffers())}
        if held != set(PROJECTIONS) or layer.is_transposed or getattr(layer, "has_post_expert_norm", False):
            raise InputError(f"{name}: only experts with just {' and '.join(PROJECTIONS)}, untransposed, can be cached")
    name, first = next(iter(layers.items()))
    shapes = [getattr(first, key).shape for key in PROJECTIONS]
    for other, layer in layers.items():
        if [getattr(layer, key).shape for key in PROJECTIONS] != shapes:
            raise InputError(f"{other}: its experts differ from those of {name} in number or shape")
    experts, width, inner = shapes[1]
    if width % GRAIN or inner % GRAIN:
        raise InputError(f"the experts' widths, {width} and {inner}, must be multiples of {GRAIN}")
    if experts > MOST_EXPERTS or experts * len(layers) > MOST_IN_ALL:
        raise InputError(f"a cache serves at most {MOST_EXPERTS:,} experts in a layer, and {MOST_IN_ALL:,} in all")
    stated = (getattr(first.config, key, None) for key in _NAMES_OF_K)
    chosen = next((k for k in stated if isinstance(k, int)), 1)
    return Geometry(len(layers), experts, chosen, tuple((rows, cols) for _, rows, cols in shapes))


@torch.no_grad()
def routing_of(layers: Iterable[nn.Module], experts: int, texts: int, run: Callable[[], object]) -> Tensor:
    """What is chosen while `run` feeds a batch of so many texts: bool, texts x tokens x layers x experts."""
    calls: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def note(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        chosen = (*args, *kwargs.values())[1].cpu()
        calls[layer].append((chosen[..., None] == torch.arange(experts)).any(1).unflatten(0, (texts, -1)))

    with ExitStack() as undo:
        for layer in calls:
            undo.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        run()
    if len({sum(call.shape[1] for call in each) for each in calls.values()}) > 1:
        raise InputError("the layers of experts do not all see the same tokens, so none predicts the next")
    return torch.stack([torch.cat(each, 1) for each in calls.values()], 2)
