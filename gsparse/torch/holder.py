"""What SparseLinear and SparseMatrix share: a module around a matrix that is not a tensor."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gsparse.core.errors import InputError
from gsparse.torch import bridge


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether anything records or intercepts a call. If not, it can skip the dispatcher, which costs microseconds."""
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0:  # a custom op would drop the tangents without a word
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
    """What it holds has a `handle`, a `place` and a `dtype`, and its `to` gives the same elsewhere."""

    def _hold(self, held: Any) -> None:
        self._held, self._dtype = held, held.dtype
        # As a buffer it keeps its address in the CUDA graphs of torch.compile, which copy all other inputs.
        self.register_buffer("_handle", held.handle, persistent=False)

    def _autocast(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if torch.is_autocast_enabled(x.device.type) else x

    def _mixable(self, y: Tensor) -> Tensor:
        """Autocast's operators take float32 and its own type, but not the other type of 16 bits."""
        if torch._C._is_any_autocast_enabled() and y.dtype.itemsize == 2 and torch.is_autocast_enabled(y.device.type):
            return y.to(torch.get_autocast_dtype(y.device.type))
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda`, `half` and the like: what `fn` does to an empty tensor says where the matrix goes."""
        target = fn(torch.empty(0, dtype=self._dtype, device=self._held.place))
        moved = self._held.to(bridge.place_named(target.device), target.dtype)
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
