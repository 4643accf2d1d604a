"""Zeroes a model's least important weights."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.errors import InputError
from gsparse.matrices.pruning import mask_of, sparsity_of
from gsparse.torch import bridge
from gsparse.torch.calibration import Calibration, inputs_of, run_with_hook
from gsparse.torch.dense import linear_layers, matching, stacks_in, ties, weight_of

METHODS = ("magnitude", "wanda")

Sparsity = float | str


class Block(NamedTuple):
    module: nn.Module
    layers: list[nn.Module]
    depth: float  # of its middle, from 0 to 1


def prune(
    model: nn.Module,
    sparsity: Sparsity | Sequence[Sparsity] = 0.5,
    *,
    method: str = "magnitude",
    calibration: Calibration | None = None,
    tokenizer: Any = None,
    skip: str | Iterable[str] = (),
) -> None:
    """Zeroes weights of the linear layers in the model's blocks, in place. `sparsify` then makes that pay.

    `sparsity` is a share such as 0.5, "N:M" such as "2:4", or a list of these for equal spans of the model's depth;
    "70/90" is short for [0.7, 0.9, 0.9, 0.7]. The method "wanda" needs `calibration`: a text file, with `tokenizer`, or
    a batch of the model's inputs.
    """
    schedule = schedule_of(sparsity)
    check_method(method)
    if (calibration is None) == (method == "wanda"):
        raise InputError('the method "wanda", and no other, takes calibration: a text file or a batch of inputs')
    blocks = _blocks(model, skip)

    def prune_block(block: Block, norms: dict[nn.Module, Tensor] | None) -> None:
        for layer in block.layers:
            level = schedule[int(block.depth * len(schedule))]
            prune_layer(layer, level, per_row=norms is not None, input_norms=(norms or {}).get(layer))

    if calibration is None:
        for block in blocks:
            prune_block(block, None)
    else:
        _calibrate(model, blocks, inputs_of(model, calibration, tokenizer), prune_block)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; choose {' or '.join(METHODS)}")


def schedule_of(sparsity: Any) -> list[Sparsity]:
    if isinstance(sparsity, str) and (match := re.fullmatch(r"([0-9]{1,2})/([0-9]{1,2})", sparsity)):
        outer, inner = (int(percent) / 100 for percent in match.groups())
        return [outer, inner, inner, outer]
    levels = list(sparsity) if isinstance(sparsity, Sequence) and not isinstance(sparsity, str) else [sparsity]
    if not levels or any(
        isinstance(level, str) and not re.fullmatch("[1-9][0-9]?:[1-9][0-9]?", level) for level in levels
    ):
        raise InputError(f"sparsity must be a share such as 0.5, N:M such as 2:4, 70/90, or a list, not {sparsity!r}")
    for level in levels:
        sparsity_of(*_pattern(level, per_row=False))
    return levels


def _pattern(level: Sparsity, per_row: bool) -> tuple[str, float]:
    return (level, 0.0) if isinstance(level, str) else ("magnitude_row" if per_row else "magnitude", level)


def prune_layer(layer: nn.Module, level: Sparsity, *, per_row: bool = False, input_norms: Tensor | None = None) -> None:
    weight = weight_of(layer)
    scores = weight.float() if input_norms is None else weight.float() * input_norms
    scores = scores if scores.is_cuda else scores.cpu()
    with bridge.preparing(scores.device):
        dropped = ~mask_of(bridge.array_of(scores), *_pattern(level, per_row))
        mask = bridge.tensor_from(dropped, torch.bool, scores.device)
    weight.masked_fill_(mask.to(weight.device), 0)


def _blocks(model: nn.Module, skip: str | Iterable[str]) -> list[Block]:
    """The items of the outermost ModuleLists. In a model without one, each linear layer is a block."""
    layers = linear_layers(model)
    spared = matching(layers, skip) | set(ties(model))
    names = {layer: name for name, layer in layers.items() if name not in spared}
    blocks = []
    for stack in stacks_in(model) or [list(layers.values())]:
        for index, module in enumerate(stack):
            own = {layer: names.pop(layer) for layer in linear_layers(module).values() if layer in names}
            for layer, name in own.items():
                weight = layer.weight
                if type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point():
                    raise InputError(f"{name} cannot be pruned: its weights are not a plain parameter with values")
            blocks += [Block(module, list(own), (index + 0.5) / len(stack))] * bool(own)
    if not blocks:
        raise InputError("the model has no dense linear layer to prune")
    return blocks


def _calibrate(model: nn.Module, blocks: list[Block], inputs: Tensor, prune_block: Callable) -> None:
    """Wanda (Sun et al., ICLR 2024), in one pass: each block is tried dense, pruned, and only then run for the next."""
    waiting = {block.module: block for block in blocks}

    def before_block(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if block := waiting.pop(module, None):
            prune_block(block, _input_norms(block.layers, partial(module, *args, **kwargs)))

    run_with_hook(model, inputs, waiting, before_block)
    for block in waiting.values():  # the inputs never reached it
        prune_block(block, {})


def _input_norms(layers: list[nn.Module], run: Callable[[], object]) -> dict[nn.Module, Tensor]:
    """The length of each input feature, over all tokens."""
    norms: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        x = (*args, *kwargs.values())[0]
        norm = x.reshape(-1, x.shape[-1]).float().norm(dim=0)
        norms[layer] = torch.hypot(norms[layer], norm) if layer in norms else norm

    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        run()
    if not all(norm.isfinite().all() for norm in norms.values()):
        raise InputError("calibration meets Inf or NaN, as when float16 overflows; only earlier blocks were pruned")
    return norms
