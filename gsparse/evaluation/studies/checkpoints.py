"""Opens language models by their Hugging Face name or folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from torch import nn

from gsparse.core.errors import InputError
from gsparse.matrices.reading import expand_user
from gsparse.torch.huggingface import import_transformers

# Older checkpoints hold these buffers, which a model computes for itself.
CONSTANTS = (".masked_bias", ".attn.bias", ".attention.bias", ".causal_mask", ".inv_freq", ".position_ids")


def open_tokenizer(name: str) -> Any:
    with _opening(name) as location:
        return import_transformers().AutoTokenizer.from_pretrained(location, trust_remote_code=False)


def open_model(name: str, dtype: torch.dtype | None, device: torch.device) -> nn.Module:
    """Load a model for inference.

    The default type is float32 on the CPU. On a GPU it is the checkpoint's own if that has 16 bits, or else float16.
    """
    with _opening(name) as location:
        wanted = dtype or (torch.float32 if device.type == "cpu" else "auto")
        model = _load(location, wanted)
    if wanted == "auto" and model.dtype.itemsize > 2:
        del model
        return open_model(name, torch.float16, device)
    return model.to(device).eval().requires_grad_(False)


def _load(location: str, dtype: torch.dtype | str) -> nn.Module:
    transformers = import_transformers()
    if adapter := transformers.utils.find_adapter_config_file(location):
        # With an adapter, transformers reports only on the adapter's tensors, so its base is tried alone first.
        if Path(location, transformers.CONFIG_NAME).exists():
            raise InputError("it holds both a model and an adapter: move the adapter to a folder of its own")
        _load(json.loads(Path(adapter).read_bytes())["base_model_name_or_path"], "auto")
    else:
        _check_format(transformers.PreTrainedConfig.get_config_dict(location)[0])
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        location, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    _check_tensors(model, loading)
    return model


def _check_format(config: dict[str, Any]) -> None:
    sparsity = (config.get("quantization_config") or {}).get("sparsity_config") or {}
    if sparsity.get("format", "dense") != "dense":
        raise InputError(f"its weights are stored as {sparsity['format']}, which transformers does not load")


def _check_tensors(model: nn.Module, loading: dict[str, Any]) -> None:
    """Refuse a checkpoint with missing or unused tensors. transformers only warns, and makes up random weights."""
    if missing := loading["missing_keys"]:
        raise InputError(f"it lacks {len(missing)} of its tensors, such as {min(missing)}")
    # A part that the language model lacks altogether, such as a vision tower or another head, does not change its text.
    parts = tuple(f"{name}." for name, _ in model.base_model.named_children()) + tuple(
        f"{name}." for name, child in model.named_children() if child is not model.base_model
    )
    names = {key: key.removeprefix(f"{model.base_model_prefix}.") for key in loading["unexpected_keys"]}
    if unused := [key for key, name in names.items() if name.startswith(parts) and not name.endswith(CONSTANTS)]:
        raise InputError(f"the model has no place for {len(unused)} of its tensors, such as {min(unused)}")


@contextmanager
def _opening(name: str) -> Iterator[str]:
    """Yield what to pass to transformers for this name, and turn any error of the block into an InputError."""
    import_transformers().logging.disable_progress_bar()
    folder = expand_user(name)
    if folder.is_file():
        raise InputError(
            f"{name}: this is a file, not a checkpoint's folder; gsparse.torch.load opens converted models"
        )
    try:
        yield str(folder) if folder.is_dir() else name
    except Exception as error:  # The hub, the file formats and the architectures each have errors of their own.
        cause = shorten(str(error), 300)
        raise InputError(f"{name}: cannot be opened as a causal language model: {cause}") from None
