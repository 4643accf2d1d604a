"""The base of SparseLinear and SparseMatrix: a module around a matrix that is not a tensor.

A custom op takes only tensors, so it reaches the matrix through a handle. The handle is a tensor, not a number, so that
one compiled block serves every layer. It lies on the matrix's device, since a CPU tensor would rule out CUDA graphs.

Users who ask for the weights get tensors that stand in for parameters, and refuse the writes that would be lost.
"""

import secrets
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from gsparse.core.errors import InputError
from gsparse.torch import bridge

UNCOUNTED_WRITES = ("data=", "apply_", "map_", "map2_")  # These leave a tensor's version counter as it was.

_by_number: weakref.WeakValueDictionary[int, "HandleOwner"] = weakref.WeakValueDictionary()
_by_address: weakref.WeakValueDictionary[int, "HandleOwner"] = weakref.WeakValueDictionary()


class HandleOwner:
    """An object that custom ops can find by its `handle`."""

    def __init__(self, place: torch.device) -> None:
        # The number is random, so a program that another process exported finds no weights here.
        number = secrets.randbits(63)
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device=place)
        _by_number[number] = _by_address[self.handle.data_ptr()] = self


def resolve_handle(handle: Tensor) -> Any:
    """Return the handle's owner, found by address. Only a copied handle is read, which waits for its GPU."""
    address = handle.data_ptr()
    owner = _by_address.get(address)
    if owner is None or owner.handle.data_ptr() != address:
        owner = _by_number.get(int(handle))
    if owner is None:
        raise InputError("the sparse weights of this call were deleted, moved or replaced, or lie in another process")
    return owner


def keep_alive(context: Any, handle: Tensor) -> None:
    """Keep the owner alive until the backward pass. A traced handle has no owner, and the module holds that one."""
    if type(handle) is Tensor and not torch._is_functional_tensor(handle):
        context.owner = resolve_handle(handle)


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Tell whether anything records or intercepts a call. If not, the call saves the dispatcher's microseconds."""
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0:  # A custom op would silently drop the tangents.
        raise InputError("gsparse has no forward-mode derivatives, as jvp and jacfwd need: use backward")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return bool(
        type(tensors[0]) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


class Holder(nn.Module):
    """A module whose matrix has a `handle`, a `place`, a `dtype`, and a `to` method that converts or moves it."""

    def _hold(self, held: Any) -> None:
        self._held, self._dtype = held, held.dtype
        # As a buffer it keeps its address in the CUDA graphs of torch.compile, which copy all other inputs.
        self.register_buffer("_handle", held.handle, persistent=False)

    def _cast_input(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if torch.is_autocast_enabled(x.device.type) else x

    def _cast_result(self, y: Tensor) -> Tensor:
        """Convert a 16-bit result to autocast's type, since its operators refuse the other 16-bit type."""
        if torch._C._is_any_autocast_enabled() and y.dtype.itemsize == 2 and torch.is_autocast_enabled(y.device.type):
            return y.to(torch.get_autocast_dtype(y.device.type))
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serve `to`, `cuda`, `half` and the like. What `fn` does to an empty tensor says where the matrix goes."""
        target = fn(torch.empty(0, dtype=self._dtype, device=self._held.place))
        moved = self._held.to(bridge.parse_place(target.device), target.dtype)
        self._handle = None
        try:
            super()._apply(fn, recurse)
            self._held = moved
        finally:
            self._hold(self._held)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._held)


def refuse_write(target: Tensor | None = None) -> NoReturn:
    if isinstance(target, ReadOnlyValues):
        raise InputError("the values of a SparseMatrix cannot be written: change values.clone(), and pass it to a call")
    if isinstance(target, StateEntry):
        raise InputError(
            "this write into a state_dict would not reach the weights that the kernels read: "
            "change copy.deepcopy(model.state_dict()), and load that into a model"
        )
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
    _layer: "weakref.ref[Holder] | None" = None  # Only the entries of a state_dict know their layer.

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _guarded_call(function, args, kwargs or {})

    def set_(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse the write. This is the one method that torch does not pass to `__torch_function__`."""
        refuse_write(self)

    def _was_written(self) -> None:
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


class StateEntry(ReadOnly):
    """An entry of a state_dict. That of a dense layer shares the layer's memory, so callers expect a write to count.

    A write may also prepare a `load_state_dict`. So it is allowed, and the layer refuses work until such a load.
    """

    @classmethod
    def of(cls, tensor: Tensor, layer: Holder | None = None) -> Tensor:
        """Return a guarded tensor in the same memory. Without a `layer` that could load it, it refuses writes."""
        with torch.inference_mode(False):  # In inference mode, torch would not count the writes.
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            entry = tensor.new_empty(0).set_(*place).as_subclass(cls)
        entry._layer = None if layer is None else weakref.ref(layer)
        return entry

    def _was_written(self) -> None:
        if self._layer is None:
            refuse_write(self)
        if (layer := self._layer()) is not None:
            if layer._held.in_graph:  # Nothing could stop its replays.
                refuse_write(self)
            layer._held.await_load()


def resume_sources(loaded: dict[str, Tensor]) -> None:
    """Let the layers that these entries came from work again, since any writes were meant for this load."""
    for entry in loaded.values():
        if isinstance(entry, StateEntry) and entry._layer and (layer := entry._layer()) is not None:
            layer._held.resume()


def _guarded_call(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the function, and then ask torch's version counters whether it wrote."""
    name, target = _name_of(function), args[0] if args else None
    if isinstance(target, ReadOnly):
        if name in UNCOUNTED_WRITES:
            refuse_write(target)
        if name in ("requires_grad_", "requires_grad=") and (*args, *kwargs.values(), True)[1] and not target._detached:
            refuse_write(target)
        if name == "__deepcopy__":  # torch's own would remember a temporary tensor, whose address soon names another.
            return target.as_subclass(Tensor).detach().clone().requires_grad_(target.requires_grad)
        if name in ("__reduce_ex__", "__repr__"):
            return function(target.as_subclass(Tensor).clone(), *args[1:], **kwargs)
    guarded = [each for each in tree_leaves((args, kwargs)) if isinstance(each, ReadOnly)]
    versions = [each._version for each in guarded]
    # In inference mode, a view as another type would have no version counter.
    with torch.inference_mode(False) if name == "view" else nullcontext():
        result = function(*args, **kwargs)
    for each, version in zip(guarded, versions, strict=True):
        if each._version != version:
            each._was_written()
    if isinstance(result, np.ndarray):
        result.flags.writeable = result.flags.owndata
    # torch.compile follows `_base` to its end, so that must stay a plain tensor.
    if name == "_base" or not isinstance(result, Tensor | tuple | list):
        return result

    def guard(tensor: Tensor) -> Tensor:
        origin = next((each for each in guarded if torch._C._is_alias_of(tensor, each)), None)
        if isinstance(tensor, ReadOnly) or origin is None:
            return tensor
        view = tensor.as_subclass(type(origin))
        view._layer = origin._layer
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
