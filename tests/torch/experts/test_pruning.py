"""`prune` and `sparsify` on mixtures of experts."""

import copy

import pytest
import torch
from torch import nn

import gsparse
from gsparse.torch import ExpertCache, prune, sparsify
from tests.torch.experts.mixtures import mixture
from tests.torch.tiny import tokens


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


@pytest.mark.parametrize("settings", [{}, {"method": "wanda", "calibration": tokens(1, 2)}])
@pytest.mark.parametrize(("architecture", "axis_of_inputs"), [("mixtral", 2), ("gpt_oss", 1)])
def test_each_expert_is_pruned_along_its_inputs(architecture, axis_of_inputs, settings):
    model = mixture(architecture, depth=1, head_dim=8)
    prune(model, "2:4", **settings)
    (experts,) = experts_of(model)
    for weight in experts.gate_up_proj, experts.down_proj:
        assert ((weight != 0).movedim(axis_of_inputs, -1).unflatten(-1, (-1, 4)).sum(-1) == 2).all()
    rows = [row for row in sparsify(model, force=True) if "experts" in row.name]
    assert [(row.sparsity, row.converted, "ExpertCache" in row.reason) for row in rows] == [(0.5, False, True)] * 2


@torch.no_grad()
def test_wanda_scores_an_expert_on_the_tokens_that_chose_it_and_one_without_any_by_magnitude():
    model, calls = mixture("mixtral", depth=1), []
    dense = copy.deepcopy(model)
    (before,), (after,) = experts_of(dense), experts_of(model)
    before.register_forward_pre_hook(lambda module, args: calls.append(args))
    dense(tokens(1, 2))
    prune(model, 0.5, method="wanda", calibration=tokens(1, 2))
    ((x, chosen, _),) = calls
    for number in range(len(before.down_proj)):
        inputs = x[(chosen == number).any(1)]
        gate, up = (inputs @ before.gate_up_proj[number].T).chunk(2, 1)
        for key, seen in ("gate_up_proj", inputs), ("down_proj", nn.functional.silu(gate) * up):
            weight = getattr(before, key)[number]
            scores = weight.abs() * (seen.norm(dim=0) if len(seen) else 1)
            expected = weight.scatter(1, scores.argsort(1)[:, : weight.shape[1] // 2], 0)
            assert torch.equal(getattr(after, key)[number], expected)


def test_experts_can_be_skipped():
    model = mixture("mixtral", depth=2)
    prune(model, skip=["*.0.mlp.experts", "*.down_proj"])
    weights = [weight for each in experts_of(model) for weight in (each.gate_up_proj, each.down_proj)]
    assert [bool(weight.all()) for weight in weights] == [True, True, False, True]


@pytest.mark.parametrize(("name", "gate"), [("experts", "linear"), ("w1", "router"), ("w1", "gate")])
def test_experts_in_an_unknown_layout_are_refused_before_anything_changes(name, gate):
    block = nn.ModuleDict({gate: nn.Linear(8, 4)})
    block.register_parameter(name, nn.Parameter(torch.randn(4, 8, 8)))
    model = nn.ModuleList([block])
    with pytest.raises(gsparse.Error, match=f"0.{name} holds experts in a layout that gsparse cannot prune"):
        prune(model)
    assert block[gate].weight.all()
    prune(model, skip=f"*.{name}")
    assert not block[gate].weight.all()


def test_cached_experts_are_refused_unless_they_are_sparse_enough():
    model = mixture("mixtral", torch.float16, depth=1)
    ExpertCache(model, 1.0, policy="lru", sparsity="2:4")
    with pytest.raises(gsparse.Error, match="experts is converted already, with 50% zeros"):
        prune(model, 0.7)
    prune(model, 0.5)
    assert not model.model.layers[0].self_attn.q_proj.weight.all()
