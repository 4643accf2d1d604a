"""Gives each dense layer the threshold below which a chosen share of its inputs lies."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.torch import bridge
from gsparse.torch.calibration import run_with_hook
from gsparse.torch.dense import linear_layers, stacks_in

SAMPLE = 2**20  # the entries of a layer's input that decide its threshold


class Cut(NamedTuple):
    threshold: float
    sparsity: float  # the share of the layer's inputs that it dropped in calibration

    def __str__(self) -> str:
        if not self.threshold:
            return f"{self.sparsity:.0%} of its inputs are zero"
        return f"threshold {self.threshold:.3g} drops {self.sparsity:.0%} of its inputs"


def check_settings(target: Any, calibration: Any, quantize: str | None = None) -> None:
    if target is None:
        if calibration is not None:
            raise InputError("calibration is for activations, which was not given")
    elif isinstance(target, bool) or not isinstance(target, Real) or target < 0 or not target < 1:
        raise InputError(f"activations must be a share of at least 0 and below 1, such as 0.5, not {target!r}")
    elif calibration is None:
        raise InputError("activations needs calibration: a text file or a batch of the model's inputs")
    elif quantize is not None:
        raise InputError("activations and quantize cannot be combined: the kernel for activations takes 16-bit weights")


def calibrated(model: nn.Module, names: Iterable[str], target: float, inputs: Tensor) -> dict[str, Cut]:
    """For those of these layers that lie in the model's blocks and that the inputs reach.

    Each layer sees what the thresholds before it leave, as it will once the model is converted.
    """
    blocks = [block for stack in stacks_in(model) for block in stack] or [model]
    within = {layer for block in blocks for layer in linear_layers(block).values()}
    waiting = {layer: name for name in names if (layer := model.get_submodule(name)) in within}
    for layer, name in waiting.items():
        if layer.weight.itemsize != 2 and bridge.device_for(layer.weight.device):
            raise InputError(f"on a GPU, sparse activations take float16 or bfloat16; {name} is {layer.weight.dtype}")
    cuts: dict[str, Cut] = {}

    def before_layer(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
        x, name = (*args, *kwargs.values())[0], waiting[layer]
        if x.numel() == 0:  # an expert that no token chose
            return None
        if name not in cuts:
            cuts[name] = _cut(x, target)
        return (x.masked_fill(x.abs() <= cuts[name].threshold, 0),), {}

    run_with_hook(model, inputs, waiting, before_layer)
    return cuts


def _cut(x: Tensor, target: float) -> Cut:
    tokens = x.reshape(-1, x.shape[-1])
    drawn = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0), device="cpu")
    magnitudes = tokens[drawn[: math.ceil(SAMPLE / x.shape[-1])]].abs().flatten()
    if not magnitudes.isfinite().all():
        raise InputError("calibration meets Inf or NaN, as when float16 overflows; no layer was converted")
    dropped = round(target * len(magnitudes))
    threshold = float(magnitudes.kthvalue(dropped).values) if dropped else 0.0
    return Cut(threshold, int((magnitudes <= threshold).sum()) / len(magnitudes))
