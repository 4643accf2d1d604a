"""Finds the tensors in which a mixture stacks the weights of its experts, and the inputs that each expert sees."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

MIXTURE = re.compile(r"expert|moe|mixture", re.IGNORECASE)
ROUTER = re.compile(r"rout|gat(e|ing)$", re.IGNORECASE)
PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class Experts(NamedTuple):
    """One parameter that holds a projection of every expert in a layer."""

    path: str
    module: Any
    key: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.key}".lstrip(".")

    @property
    def names(self) -> tuple[str, str]:
        """A pattern of `skip` may match either."""
        return self.name, self.path

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.key).detach()

    @property
    def has_known_layout(self) -> bool:
        """transformers gives `has_gate` and `is_transposed` to every class of experts that its shared kernels serve."""
        return hasattr(self.module, "has_gate") and self.key in PROJECTIONS and self.weight.ndim == 3

    def matrices(self) -> Tensor:
        """The weights as experts x outputs x inputs, in the parameter's own memory."""
        return self.weight.mT if self.module.is_transposed else self.weight


def stacked_experts(model: nn.Module) -> list[Experts]:
    """Those in a layout that is not known are found by their names, so that none is passed over in silence."""
    return [
        Experts(path, module, key)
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
    if parameter.ndim == 2:  # DBRX lays its experts end to end
        return "Expert" in kind and not hasattr(module, "in_features") and not ROUTER.search(key)
    is_named = any(map(MIXTURE.search, (path, kind, key, *vars(module))))
    has_router = any(map(ROUTER.search, (*module._modules, *module._parameters)))
    return parameter.ndim == 3 and len(parameter) > 1 and (is_named or has_router)


def inputs_of_experts(module: Any, x: Tensor, chosen: Tensor) -> Iterator[tuple[str, int, Tensor]]:
    """Each projection's name, an expert's number, and what it multiplies for the tokens that chose that expert."""
    key, activate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    for number, weight in enumerate(Experts("", module, key).matrices()):
        if len(tokens := x[(chosen == number).any(-1)]):
            bias = getattr(module, f"{key}_bias")[number] if module.has_bias else None
            yield key, number, tokens
            yield "down_proj", number, activate(nn.functional.linear(tokens, weight, bias))
