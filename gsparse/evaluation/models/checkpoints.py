"""Opens language models by their Hugging Face name or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import Any

import torch
from torch import nn

from gsparse.errors import InputError
from gsparse.matrices.reading import expanded
from gsparse.torch.huggingface import library


def open_tokenizer(name: str) -> Any:
    with _opening(name) as location:
        return library().AutoTokenizer.from_pretrained(location, trust_remote_code=False)


def open_model(name: str, dtype: torch.dtype | None, place: torch.device) -> nn.Module:
    """Without a type: float32 on the CPU, and on a GPU the checkpoint's own if that has 16 bits, or else float16."""
    with _opening(name) as location:
        wanted = dtype or (torch.float32 if place.type == "cpu" else "auto")
        model, loading = library().AutoModelForCausalLM.from_pretrained(
            location, dtype=wanted, trust_remote_code=False, output_loading_info=True
        )
        if missing := loading["missing_keys"]:  # transformers would make up random ones
            raise InputError(f"it lacks {len(missing)} of its tensors, such as {min(missing)}")
    if wanted == "auto" and model.dtype.itemsize > 2:
        del model
        return open_model(name, torch.float16, place)
    return model.to(place).eval().requires_grad_(False)


@contextmanager
def _opening(name: str) -> Iterator[str]:
    library().logging.disable_progress_bar()
    folder = expanded(name)
    if folder.is_file():
        raise InputError(
            f"{name}: this is a file, not a checkpoint's folder; gsparse.torch.load opens converted models"
        )
    try:
        yield str(folder) if folder.is_dir() else name
    except Exception as error:  # the hub, the file formats and the architectures each have errors of their own
        cause = shorten(str(error), 300)
        raise InputError(f"{name}: cannot be opened as a causal language model: {cause}") from None
