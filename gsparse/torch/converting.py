"""Converts a model's pruned layers in place."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from gsparse.errors import InputError
from gsparse.matrices.convert import to_csr
from gsparse.matrices.limits import MAX_SIZE
from gsparse.torch import bridge, kernels
from gsparse.torch.dense import is_conv1d, is_linear, linear_layers, matching, ties, weight_of
from gsparse.torch.linear import COLUMNS, DEFAULT_COLUMNS, SparseLinear
from gsparse.torch.merging import Group, groups_in, install, stacked
from gsparse.torch.report import Layer, Report
from gsparse.torch.weights import weights_of

LEAST_SPARSITY = 0.2  # with fewer zeros, no format is much smaller than the dense weights
FEWEST_WEIGHTS = 2**16  # a smaller layer takes as long as its launch, dense or not


def sparsify(
    model: nn.Module,
    *,
    columns: int = DEFAULT_COLUMNS,
    merge: bool = True,
    force: bool = False,
    skip: str | Iterable[str] = (),
) -> Report:
    """Replaces the model's pruned linear layers by `SparseLinear`s, one at a time, and reports on each.

    `columns` is the number of tokens in a call to tune for: the batch size, when decoding. With `merge`, q/k/v and
    gate/up each become one product. With `force`, a pruned layer is converted even if it is small or becomes slower.
    `skip` holds patterns of layers' names, such as "*.down_proj".
    """
    columns = COLUMNS.checked("columns", columns)
    if is_linear(model):
        raise InputError("a model that is one layer cannot be replaced in place: use SparseLinear(weight, bias)")
    # Only names are kept from here on, so that each dense layer is freed as soon as it is replaced.
    rows = {row.name: row for row in _survey(model, skip)}
    aliases = _aliases(model)
    pruned = [name for name, row in rows.items() if not row.reason]
    mergeable = {name for name in pruned if len(aliases[name]) == 1}
    merged = {group.members[0]: group for group in groups_in(model) if merge and mergeable.issuperset(group.members)}
    followers = {name for group in merged.values() for name in group.members[1:]}

    for name in pruned:
        if name in followers:
            continue
        group = merged.get(name, Group(name, (name,)))
        layer, reason = _converted([model.get_submodule(member) for member in group.members], columns, force)
        if layer is None:
            rows.update({member: rows[member]._replace(reason=reason) for member in group.members})
            continue
        if name in merged:
            install(model, group, layer)
            reason = f"part of {group.name.rpartition('.')[2]}; {reason}"
        else:
            for alias in aliases[name]:
                model.set_submodule(alias, layer)
        dense_bytes = sum(rows[member].dense_bytes for member in group.members)
        for member in group.members:
            share = layer._held.nbytes * rows[member].dense_bytes // dense_bytes
            rows[member] = rows[member]._replace(converted=True, reason=reason, nbytes=share)
    torch.cuda.empty_cache()
    return Report(rows.values())


def _survey(model: nn.Module, skip: str | Iterable[str]) -> Iterator[Layer]:
    """Every linear layer as it is now, with a reason if it must stay so."""
    layers = linear_layers(model)
    tied, skipped = ties(model), matching(layers, skip)
    for name, layer in layers.items():
        if reason := _unreadable(layer):
            yield Layer(name, math.nan, False, reason, 0, 0)
            continue
        weight = weight_of(layer)
        nnz = int(torch.count_nonzero(weight))
        sparsity = 1 - nnz / weight.numel()
        if name in skipped:
            reason = "skipped as asked"
        elif name in tied:
            reason = f"tied to {tied[name]}"
        elif sparsity < LEAST_SPARSITY:
            reason = f"not pruned: under {LEAST_SPARSITY:.0%} zeros"
        elif weight.numel() > MAX_SIZE:
            reason = f"more than {MAX_SIZE:,} weights"
        else:
            reason = _irreplaceable(layer)
        yield Layer(name, sparsity, False, reason, weight.nbytes, weight.nbytes)


def _unreadable(layer: nn.Module) -> str:
    weight = layer.weight
    if type(weight) not in (nn.Parameter, torch.Tensor) or weight.layout != torch.strided or weight.numel() == 0:
        return "its weights are not a plain tensor"
    if weight.dtype not in bridge.PRECISIONS or weight.device.type not in ("cpu", "cuda"):
        return f"its weights are {weight.dtype} on {weight.device}"
    return ""


def _irreplaceable(layer: nn.Module) -> str:
    if hasattr(layer, "weight_mask"):
        return "its mask is still a hook: call torch.nn.utils.prune.remove first"
    if type(layer) is not nn.Linear and not is_conv1d(layer):
        return f"a {type(layer).__name__} may do more than nn.Linear"
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    if any(hooks) or "forward" in vars(layer):
        return "it has hooks, which would be lost"
    if layer.bias is not None and (layer.bias.dtype, layer.bias.device) != (layer.weight.dtype, layer.weight.device):
        return "its bias has another type or device than its weights"
    return ""


def _aliases(model: nn.Module) -> dict[str, list[str]]:
    """All names of each module, under its first."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[id(module)].append(name)
    return {each[0]: each for each in names.values()}


def _converted(layers: list[nn.Module], columns: int, force: bool) -> tuple[SparseLinear | None, str]:
    """One sparse layer for these dense ones, unless they are better as they are; and the reason for either."""
    if sum(layer.weight.numel() for layer in layers) < FEWEST_WEIGHTS and not force:
        return None, f"too small: under {FEWEST_WEIGHTS:,} weights"
    weight, bias = stacked(layers)
    place, plan, reason = weight.device, None, "packed; nothing is timed on the CPU"
    with bridge.preparing(place):
        matrix = to_csr(weight, bridge.precision_of(weight.dtype))
        if device := bridge.device_for(place):
            plan, time_us, dense_us = kernels.tuned_layer(matrix, columns, device)
            reason = plan.name
            if time_us and dense_us:
                reason += f" takes {time_us:.1f} us, dense {dense_us:.1f} us"
                if time_us >= dense_us and not force:
                    return None, f"faster dense: {reason}"
        weights = weights_of(matrix, place, columns, plan)
        del matrix  # so that its memory leaves CuPy's pool with the rest
    if weights.nbytes >= weight.nbytes and not force:
        return None, f"smaller dense: it would take {weights.nbytes:,} bytes"
    return SparseLinear._of(weights, bias).train(layers[0].training), reason
