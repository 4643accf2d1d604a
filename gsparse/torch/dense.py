"""Finds a model's dense linear layers."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from gsparse.errors import InputError
from gsparse.torch.linear import SparseLinear


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weights lie transposed."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_linear(module: nn.Module | None) -> bool:
    return module is not None and (isinstance(module, nn.Linear) or is_conv1d(module))


def weight_of(layer: nn.Module) -> Tensor:
    """As (out_features, in_features), in the layer's own memory."""
    return layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not a {type(model).__name__}")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Each once, under its first name."""
    check_module(model)
    return {name: module for name, module in model.named_modules() if is_linear(module)}


def stacks_in(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost ModuleLists that hold linear layers. Converted ones count, so a model keeps its blocks."""
    if isinstance(module, nn.ModuleList):
        return [list(module)] * any(is_linear(part) or isinstance(part, SparseLinear) for part in module.modules())
    return [stack for child in module.children() for stack in stacks_in(child)]


def ties(model: nn.Module) -> dict[str, str]:
    """For each linear layer whose weights another module holds too, that module's name for them."""
    holders: dict[Hashable, list[tuple[str, str]]] = defaultdict(list)
    for name, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            holders[_memory_of(parameter)].append((name, key))
    return {
        name: f"{other}.{key}".lstrip(".")
        for name, layer in linear_layers(model).items()
        for other, key in holders[_memory_of(layer.weight)]
        if other != name
    }


def _memory_of(tensor: Tensor) -> Hashable:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
    return (tensor.device, tensor.data_ptr()) if is_plain and tensor.data_ptr() else id(tensor)


def matching(names: Iterable[str], skip: str | Iterable[str]) -> set[str]:
    """The names that a pattern of `skip` matches. A pattern that matches none is a mistake."""
    if not isinstance(skip, Iterable):
        raise InputError(f"skip takes a pattern of layers' names, or a list of them, not {skip!r}")
    names, matched = list(names), set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        found = {name for name in names if fnmatchcase(name, str(pattern))}
        if not found:
            example = f", such as {names[0]!r}" if names else ""
            raise InputError(f"skip: {pattern!r} matches no linear layer's full name{example}; * is a wildcard")
        matched |= found
    return matched
