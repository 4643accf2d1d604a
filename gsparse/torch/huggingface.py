"""Describes a transformers model in a saved file, and builds an empty one from that."""

import json
import sys
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import nn

from gsparse.core.errors import InputError
from gsparse.torch.linear import SparseLinear

# The model is built before its tensors are read, so a damaged count of layers or experts could take forever.
COUNTS, LARGEST_COUNT = ("layers", "n_layer", "depth", "experts"), 10_000


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError("this needs transformers: install gsparse[transformers]") from None
    return transformers


def describe_model(model: nn.Module) -> dict[str, str]:
    """Return the metadata that describes the model, which is empty unless its class is one of transformers' own."""
    name = type(model).__name__
    if not type(model).__module__.startswith("transformers.") or not hasattr(sys.modules["transformers"], name):
        return {}
    description = {"architecture": name, "config": model.config.to_json_string(use_diff=False)}
    if generation := getattr(model, "generation_config", None):
        description["generation_config"] = generation.to_json_string()
    return description


def disable_save_pretrained(model: nn.Module) -> None:
    """Make `save_pretrained` fail, since `from_pretrained` would give sparse layers random weights, and only warn.

    A PEFT model saves only its adapter, so it keeps the method.
    """
    for module in model.modules():
        if any(kind.__name__ == "PeftModel" for kind in type(module).__mro__):
            continue
        if hasattr(module, "save_pretrained") and any(isinstance(part, SparseLinear) for part in module.modules()):
            module.save_pretrained = _refuse_to_save


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise InputError("transformers could not load a converted model again: save it with gsparse.torch.save")


def build_empty_model(description: dict[str, str]) -> nn.Module:
    """Build the described model on the meta device, in evaluation mode."""
    if "architecture" not in description:
        raise InputError("it holds no transformers model, so load needs the model to fill")
    transformers = import_transformers()
    kind: Any = getattr(transformers, description["architecture"], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise InputError(f"transformers {transformers.__version__} has no model {description['architecture']!r}")
    try:
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(_parse_config(description["config"])))
        if "generation_config" in description:
            settings = _parse_config(description["generation_config"])
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
    except Exception as error:  # Each architecture refuses a bad configuration in its own way.
        raise InputError(f"its configuration is damaged: {' '.join(str(error).split())}") from None
    for name, module in model.named_modules():
        if any(isinstance(value, torch.Tensor) and value.is_meta for value in vars(module).values()):
            raise InputError(f"{name} holds a tensor that is neither parameter nor buffer: pass load the model to fill")
    return model.eval()


def _parse_config(text: str) -> dict:
    return json.loads(text, object_hook=_sanitise)


def _sanitise(settings: dict) -> dict:
    """Refuse huge counts, and drop the choice of attention and expert kernels, which could name code to download."""
    for key, value in settings.items():
        if key.endswith(COUNTS) and type(value) is int and value > LARGEST_COUNT:
            raise ValueError(f"{key} is {value:,}, and the limit is {LARGEST_COUNT:,}")
    chooses_code = ("attn_implementation", "experts_implementation")
    return {key: value for key, value in settings.items() if not any(word in key for word in chooses_code)}
