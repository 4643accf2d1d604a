"""Lets a custom op, whose arguments are tensors, reach a Python object.

The handle is a tensor, not a number, so that one compiled block serves every layer: its value is no part of the graph.
It lies on the object's device, since a CPU tensor would keep a compiled graph out of CUDA graphs.
"""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from gsparse.core.errors import InputError

_by_number: weakref.WeakValueDictionary[int, "Handled"] = weakref.WeakValueDictionary()
_by_address: weakref.WeakValueDictionary[int, "Handled"] = weakref.WeakValueDictionary()


class Handled:
    def __init__(self, place: torch.device) -> None:
        number = secrets.randbits(63)  # a program that another process exported must not find this one's weights
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device=place)
        _by_number[number] = _by_address[self.handle.data_ptr()] = self


def owner_of(handle: Tensor) -> Any:
    """A handle is known by its address. Only a copy of one is read, which waits for its GPU."""
    address = handle.data_ptr()
    owner = _by_address.get(address)
    if owner is None or owner.handle.data_ptr() != address:
        owner = _by_number.get(int(handle))
    if owner is None:
        raise InputError("the sparse weights of this call were deleted, moved or replaced, or lie in another process")
    return owner


def keep_alive(context: Any, handle: Tensor) -> None:
    """Holds the owner until the backward pass. While a graph is traced there is none, and the module holds it."""
    if type(handle) is Tensor and not torch._is_functional_tensor(handle):
        context.owner = owner_of(handle)
