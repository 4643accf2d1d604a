"""Turns the start of a text file into tokens."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.matrices.reading import expand_user

WINDOW = 512  # the tokens that a model sees at once, in calibration and for perplexity
MARGIN = 64  # tokens; those near a cut may differ from the whole text's


def tokens_in(path: str | os.PathLike[str], tokenizer: Any, count: int) -> Tensor:
    """The file's first `count` tokens, or all if it has fewer. It reads little more than those."""
    text, tokens = "", list[int]()
    try:
        with expand_user(path).open(encoding="utf-8-sig") as file:
            while len(tokens) < count + MARGIN and (more := file.read(max(len(text), 4096))):
                if "\0" in more:  # UTF-16 without its mark, or no text at all
                    raise UnicodeError
                text += more
                tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not UTF-8 text") from None
    if len(tokens) < 2:
        raise InputError(f"{path}: it holds too little text")
    return torch.tensor(tokens[:count], device="cpu")


def window_of(model: nn.Module) -> int:
    return min(WINDOW, getattr(getattr(model, "config", None), "max_position_embeddings", None) or WINDOW)


def windows(tokens: Tensor, model: nn.Module) -> Tensor:
    """A batch of whole windows, or one short window."""
    length = min(window_of(model), len(tokens))
    return tokens[: len(tokens) // length * length].view(-1, length)


def check_tokens(tokens: Tensor, model: Any, role: str) -> None:
    """On a GPU, a token or position past its table is a fault that ends the process."""
    if tokens.ndim != 2 or tokens.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"{role} must be integer tokens of shape (batch, length), not {tokens.dtype} of {tuple(tokens.shape)}"
        )
    known = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if known and not 0 <= tokens.min() <= tokens.max() < known:
        raise InputError(f"{role} has tokens outside the model's {known:,}: is the tokenizer another model's?")
    longest = getattr(model.config, "max_position_embeddings", None)
    if longest and tokens.shape[1] > longest:
        raise InputError(f"{role} is {tokens.shape[1]:,} tokens long, past the model's limit of {longest:,}")
