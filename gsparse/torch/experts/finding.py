"""Finds a model's experts, as transformers builds them, and records what the routers send to them."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.ops.experts.directory import MAX_EXPERTS, MAX_TOTAL_EXPERTS
from gsparse.ops.experts.launch import GRAIN
from gsparse.torch.dense import check_module

PROJECTIONS = ("gate_up_proj", "down_proj")
_NAMES_OF_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
MIXTURE = re.compile(r"expert|moe|mixture", re.IGNORECASE)
ROUTER = re.compile(r"rout|gat(e|ing)$", re.IGNORECASE)
PRUNABLE_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class Geometry(NamedTuple):
    """The sizes that all layers of experts in a model share."""

    layers: int
    experts: int  # This counts those of one layer.
    chosen: int  # One token chooses so many experts in one layer.
    shapes: tuple[tuple[int, int], ...]  # These are the shapes of one expert's projections.


def find_expert_layers(model: nn.Module) -> dict[str, Any]:
    """Return the layers of experts that a cache could replace, by name."""
    check_module(model)
    if hasattr(model, "expert_cache"):
        raise InputError("the model has a cache of experts already, as model.expert_cache")
    # transformers gives `has_gate` to every class of experts that its shared kernels serve.
    layers = {name: each for name, each in model.named_modules() if name and "down_proj" in each._parameters}
    layers = {name: each for name, each in layers.items() if hasattr(each, "has_gate")}
    if not layers:
        raise InputError("the model has no layer of experts that gsparse knows, as Mixtral and GraniteMoe have")
    return layers


def check_geometry(layers: dict[str, Any]) -> Geometry:
    """Return the layers' common geometry, and refuse layers that one cache cannot serve."""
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
    if experts > MAX_EXPERTS or experts * len(layers) > MAX_TOTAL_EXPERTS:
        raise InputError(f"a cache serves at most {MAX_EXPERTS:,} experts in a layer, and {MAX_TOTAL_EXPERTS:,} in all")
    stated = (getattr(first.config, key, None) for key in _NAMES_OF_K)
    chosen = next((k for k in stated if isinstance(k, int)), 1)
    return Geometry(len(layers), experts, chosen, tuple((rows, cols) for _, rows, cols in shapes))


@torch.no_grad()
def record_routing(layers: Iterable[nn.Module], experts: int, texts: int, run: Callable[[], object]) -> Tensor:
    """Return the choices while `run` feeds a batch of texts, as bools: texts x tokens x layers x experts."""
    calls: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def record(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        chosen = (*args, *kwargs.values())[1].cpu()
        calls[layer].append((chosen[..., None] == torch.arange(experts)).any(1).unflatten(0, (texts, -1)))

    with ExitStack() as undo:
        for layer in calls:
            undo.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        run()
    if len({sum(call.shape[1] for call in each) for each in calls.values()}) > 1:
        raise InputError("the layers of experts do not all see the same tokens, so none predicts the next")
    return torch.stack([torch.cat(each, 1) for each in calls.values()], 2)


class StackedExperts(NamedTuple):
    """One parameter that holds a projection of every expert in a layer."""

    path: str
    module: Any
    key: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.key}".lstrip(".")

    @property
    def names(self) -> tuple[str, str]:
        """The two names that a pattern of `skip` may match."""
        return self.name, self.path

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.key).detach()

    @property
    def has_known_layout(self) -> bool:
        """Whether it belongs to a class that transformers' shared kernels serve, which all have `has_gate`."""
        return hasattr(self.module, "has_gate") and self.key in PRUNABLE_PROJECTIONS and self.weight.ndim == 3

    def matrices(self) -> Tensor:
        """Return the weights as experts x outputs x inputs, in the parameter's own memory."""
        return self.weight.mT if self.module.is_transposed else self.weight


def find_stacked_experts(model: nn.Module) -> list[StackedExperts]:
    """Return the parameters that hold experts. Unknown layouts are found by name, so that none is silently skipped."""
    return [
        StackedExperts(path, module, key)
        for path, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False)
        if _holds_experts(path, module, key, parameter)
    ]


def _holds_experts(path: str, module: nn.Module, key: str, parameter: Tensor) -> bool:
    kind = type(module).__name__
    if parameter.ndim < 2 or 1 in parameter.shape[1:] or re.search("bias|scale", key) or ROUTER.search(kind):
        return False
    if hasattr(module, "has_gate"):
        return True
    if parameter.ndim == 2:  # DBRX lays its experts end to end.
        return "Expert" in kind and not hasattr(module, "in_features") and not ROUTER.search(key)
    is_named = any(map(MIXTURE.search, (path, kind, key, *vars(module))))
    has_router = any(map(ROUTER.search, (*module._modules, *module._parameters)))
    return parameter.ndim == 3 and len(parameter) > 1 and (is_named or has_router)


def expert_inputs(module: Any, x: Tensor, chosen: Tensor) -> Iterator[tuple[str, int, Tensor]]:
    """Yield each projection's name, an expert's number, and its input for the tokens that chose that expert."""
    key, activate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    for number, weight in enumerate(StackedExperts("", module, key).matrices()):
        if len(tokens := x[(chosen == number).any(-1)]):
            bias = getattr(module, f"{key}_bias")[number] if module.has_bias else None
            yield key, number, tokens
            yield "down_proj", number, activate(nn.functional.linear(tokens, weight, bias))
