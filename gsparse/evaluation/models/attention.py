"""Attention with a static cache, for transformers' models.

Each attention module holds its own cache and needs no layer number, so one compiled block serves all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gsparse.torch.huggingface import library

NAME = "gsparse_static"
ARCHITECTURES = ("gpt2", "llama", "mistral", "opt", "qwen2", "qwen3")


def serves(model: nn.Module) -> bool:
    """Not models with sliding windows, nor those whose rotary embedding asks the GPU for the length at each step."""
    config = model.config
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    is_plain = not getattr(config, "sliding_window", None) and rope not in ("dynamic", "longrope")
    return config.model_type in ARCHITECTURES and is_plain


class Cursor:
    """What the caches of all layers share."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.positions: Tensor = torch.empty(0)  # of the tokens in the current call


class _Cache:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.tensors: tuple[Tensor, ...] = ()

    def updated(self, *states: Tensor) -> tuple[Tensor, ...]:
        if not self.tensors:
            self.tensors = tuple(new.new_zeros((*new.shape[:2], self.cursor.length, new.shape[3])) for new in states)
        for old, new in zip(self.tensors, states, strict=True):
            old.index_copy_(2, self.cursor.positions, new)
        return self.tensors


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Heads that share their keys count as more queries of one head, so that the cache is read once and not copied."""
    keys, values = module.static_cache.updated(key, value)
    (batch, heads, tokens, width), groups = query.shape, keys.shape[1]
    queries = query.reshape(batch, groups, -1, width)
    mask = mask if tokens == 1 or heads == groups else mask.repeat(1, 1, heads // groups, 1)
    attended = nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
    return attended.reshape(batch, heads, tokens, width).transpose(1, 2).contiguous(), None


@contextmanager
def static_attention(model: nn.Module, cursor: Cursor) -> Iterator[None]:
    """Within this, the model takes an additive mask over the whole cache, and no cache of transformers' own."""
    library().AttentionInterface.register(NAME, _attend)
    modules = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    before, model.config._attn_implementation = model.config._attn_implementation, NAME
    for module in modules:
        module.static_cache = _Cache(cursor)
    try:
        yield
    finally:
        model.config._attn_implementation = before
        for module in modules:
            del module.static_cache
