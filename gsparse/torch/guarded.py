"""Tensors that stand in for the parameters of sparse layers, and refuse the writes that would be lost."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gsparse.core.errors import InputError

UNCOUNTED_WRITES = ("data=", "apply_", "map_", "map2_")  # These leave a tensor's version counter as it was.


def refuse_write(target: Tensor | None = None) -> NoReturn:
    if isinstance(target, ReadOnlyValues):
        raise InputError("the values of a SparseMatrix cannot be written: change values.clone(), and pass it to a call")
    raise InputError(
        "the weights of a sparse layer cannot be written or trained: change them, or merge an adapter, before sparsify"
    )


class FixedWeight(nn.Module):
    """A module whose `weight` is a property that gives a `ReadOnly` tensor, and that cannot be replaced."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not _are_same(self.weight, value):  # PEFT's `unload` assigns a layer its own weights.
            refuse_write()

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            refuse_write()
        super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            refuse_write()
        super().register_parameter(name, param)


def _are_same(old: Tensor, new: Any) -> bool:
    if not isinstance(new, ReadOnly) or (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        return False
    return torch.allclose(old, new, rtol=0, atol=0, equal_nan=True)


class ReadOnly(Tensor):
    """A decoded copy of a layer's weights. It and its views refuse writes, and all other results are plain tensors."""

    _detached = False  # A detached view may take gradients of its own, as with any parameter.

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _guarded_call(function, args, kwargs or {})

    def set_(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse the write. This is the one method that torch does not pass to `__torch_function__`."""
        refuse_write(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # nn.Parameter(layer.weight) takes the copy over, for a dense layer to train.
            self.__class__ = nn.Parameter
        else:
            super().__setattr__(name, value)


class ReadOnlyValues(ReadOnly):
    """A copy of a SparseMatrix's values."""

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Turn the copy into a plain tensor, to be trained and passed to each call, as nn.Parameter does."""
        if requires_grad and not self._detached:  # nn.Parameter needs a detached copy to keep its class.
            self.__class__ = Tensor
        return Tensor.requires_grad_(self, requires_grad)


def _guarded_call(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the function, and then ask torch's version counters whether it wrote. Only the copy can have changed."""
    name, target = _name_of(function), args[0] if args else None
    if isinstance(target, ReadOnly):
        if name in UNCOUNTED_WRITES:
            refuse_write(target)
        if name in ("requires_grad_", "requires_grad=") and (*args, *kwargs.values(), True)[1] and not target._detached:
            refuse_write(target)
        if name in ("__deepcopy__", "__reduce_ex__", "__repr__"):
            return function(target.as_subclass(Tensor).clone(), *args[1:], **kwargs)
    guarded = [each for each in tree_leaves((args, kwargs)) if isinstance(each, ReadOnly)]
    versions = [each._version for each in guarded]
    # In inference mode, a view as another type would have no version counter.
    with torch.inference_mode(False) if name == "view" else nullcontext():
        result = function(*args, **kwargs)
    if versions != [each._version for each in guarded]:
        refuse_write(guarded[0])
    if isinstance(result, np.ndarray):
        result.flags.writeable = result.flags.owndata
    # torch.compile follows `_base` to its end, so that must stay a plain tensor.
    if name == "_base" or not isinstance(result, Tensor | tuple | list):
        return result

    def guard(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ReadOnly) or not any(torch._C._is_alias_of(tensor, each) for each in guarded):
            return tensor
        view = tensor.as_subclass(type(guarded[0]))
        view._detached = name in ("detach", "data") or any(each._detached for each in guarded)
        return view

    return tree_map_only(Tensor, guard, result)


def _name_of(function: Any) -> str:
    """Return the function's name. Reading an attribute has that attribute's name, and assigning it adds "="."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ + "=" * (name == "__set__") if name in ("__get__", "__set__") else name


class BiasView(Tensor):
    """A projection's part of a merged layer's bias. It allows writes in place, and refuses those that would be lost."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            refuse_own_bias()
        self.detach().copy_(values)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad != self.requires_grad:
            refuse_own_bias()
        return self

    def set_(self, *arguments: Any, **options: Any) -> NoReturn:
        refuse_own_bias()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def refuse_own_bias() -> NoReturn:
    raise InputError("merged projections share one bias, of which only the values can change: pass merge=False")
