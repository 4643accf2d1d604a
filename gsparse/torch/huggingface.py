"""Describes a transformers model in a saved file, and builds an empty one from that."""

import json
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from gsparse.errors import InputError


def library() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError("this needs transformers: install gsparse[transformers]") from None
    return transformers


def description_of(model: nn.Module) -> dict[str, str]:
    """Nothing, unless the model's class is one of transformers' own."""
    name = type(model).__name__
    if not type(model).__module__.startswith("transformers.") or not hasattr(sys.modules["transformers"], name):
        return {}
    description = {"architecture": name, "config": model.config.to_json_string(use_diff=False)}
    if generation := getattr(model, "generation_config", None):
        description["generation_config"] = generation.to_json_string()
    return description


def empty_model(description: dict[str, str]) -> nn.Module:
    """On the meta device, and in evaluation mode."""
    if "architecture" not in description:
        raise InputError("it holds no transformers model, so load needs the model to fill")
    transformers = library()
    kind: Any = getattr(transformers, description["architecture"], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise InputError(f"transformers {transformers.__version__} has no model {description['architecture']!r}")
    try:
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(_settings(description["config"])))
        if "generation_config" in description:
            model.generation_config = transformers.GenerationConfig.from_dict(
                _settings(description["generation_config"])
            )
    except Exception as error:  # each architecture refuses a bad configuration in its own way
        raise InputError(f"its configuration is damaged: {' '.join(str(error).split())}") from None
    for name, module in model.named_modules():
        if any(isinstance(value, torch.Tensor) and value.is_meta for value in vars(module).values()):
            raise InputError(f"{name} holds a tensor that is neither parameter nor buffer: pass load the model to fill")
    return model.eval()


def _settings(text: str) -> dict:
    """Without the choice of attention and expert kernels, which could name code to download."""
    chooses_code = ("attn_implementation", "experts_implementation")
    return json.loads(
        text, object_hook=lambda items: {k: v for k, v in items.items() if not any(word in k for word in chooses_code)}
    )
