"""Runs a model once on sample inputs, and shows them to its modules on the way."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.torch import text

CALIBRATION_TOKENS = 8192

Calibration: TypeAlias = str | os.PathLike[str] | Tensor


def inputs_of(model: nn.Module, calibration: Any, tokenizer: Any) -> Tensor:
    if isinstance(calibration, str | os.PathLike):
        if not callable(tokenizer):
            raise InputError("calibration on a text file needs the model's tokenizer")
        path, tokens = calibration, text.tokens_in(calibration, tokenizer, CALIBRATION_TOKENS)
        calibration = text.windows(tokens, model)
        if len(tokens) < CALIBRATION_TOKENS:
            shortfall = f"only {calibration.numel():,} tokens, where {CALIBRATION_TOKENS:,} are usual"
            warnings.warn(f"{path}: it is short, so calibration has {shortfall}", stacklevel=3)
    if not isinstance(calibration, Tensor) or calibration.numel() == 0:
        raise InputError("calibration must be a text file, or a tensor with a batch of the model's inputs")
    if getattr(model, "main_input_name", None) == "input_ids":
        text.check_tokens(calibration, model, "calibration")
    return calibration.to(next(model.parameters()).device)


def run_with_hook(model: nn.Module, inputs: Tensor, modules: Iterable[nn.Module], hook: Callable) -> None:
    """In evaluation mode. `hook(module, args, kwargs)` precedes each call of these modules."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for module in modules:
            undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        if hasattr(model, "base_model"):  # no logits, and no cache that a block's second run would add to
            model.base_model(inputs, use_cache=False)
        else:
            model(inputs)
