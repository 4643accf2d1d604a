"""Carries what a module's `get_extra_state` returns through a saved model, as one tensor of bytes."""

import io

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.torch.experts.layer import CachedExperts
from gsparse.torch.holder import Holder

KEY = "_extra_state"  # as in a state_dict


def modules_with_state(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that can take extra state, under the names of their states."""
    modules = model.named_modules()
    return {f"{path}.{KEY}".lstrip("."): module for path, module in modules if _overrides(module, "set_extra_state")}


def contents_of(model: nn.Module) -> dict[str, Tensor]:
    """The tensors to save. State that `load` could not give back is refused."""
    tensors = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if _overrides(module, "_save_to_state_dict") and not isinstance(module, Holder | CachedExperts):
            own: dict[str, object] = {}
            module._save_to_state_dict(own, "", True)
            if lost := own.keys() - {KEY, *module._parameters, *module._buffers}:
                raise InputError(f"{prefix}{min(lost)} is no parameter, buffer or extra state, so it cannot be saved")
        if _overrides(module, "get_extra_state"):
            if not _overrides(module, "set_extra_state"):
                raise InputError(f"{prefix}{KEY} could not be loaded again, since its module has no set_extra_state")
            tensors[prefix + KEY] = _serialised(prefix + KEY, module.get_extra_state())
    return tensors


def restored(name: str, stored: Tensor, place: torch.device) -> object:
    try:
        return _deserialised(stored, place)
    except Exception:  # a damaged archive can fail in any way
        raise InputError(f"{name} is damaged, or holds objects that torch.load's weights_only refuses") from None


def _serialised(name: str, state: object) -> Tensor:
    file = io.BytesIO()
    try:
        torch.save(state, file)
        stored = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        _deserialised(stored, torch.device("cpu"))
    except Exception:  # each object that cannot be pickled fails in its own way
        raise InputError(
            f"{name} cannot be saved: it may hold only tensors, numbers, text and their containers"
        ) from None
    return stored


def _deserialised(stored: Tensor, place: torch.device) -> object:
    """With `weights_only`, a file cannot name code to run."""
    return torch.load(io.BytesIO(stored.numpy().tobytes()), map_location=place, weights_only=True)


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)
