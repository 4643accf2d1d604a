"""The base of SparseLinear and SparseMatrix: a module around a matrix that is not a tensor.

A custom op takes only tensors, so it reaches the matrix through a handle. The handle is a tensor, not a number, so that
one compiled block serves every layer. It lies on the matrix's device, since a CPU tensor would rule out CUDA graphs.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gsparse.core.errors import InputError
from gsparse.torch import bridge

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
