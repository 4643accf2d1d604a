"""No write to a sparse layer's weights is lost in silence."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import gsparse
from gsparse.torch import prune, sparsify
from tests.torch.tiny import assert_near, language_model, pair

WRITES = [
    "layer.weight.data += new",
    "layer.weight.data = new",
    "layer.weight += new",
    "layer.weight = nn.Parameter(new)",
    "layer.weight = None",
    "del layer.weight",
    "layer.weight.copy_(new)",
    "layer.weight.data.copy_(new)",
    "layer.weight.detach().mul_(2)",
    "layer.weight[0] = 1",
    "layer.weight.data[:, 3] *= 2",
    "layer.weight[new > 0] = 1",
    "layer.weight.T[0].zero_()",
    "layer.weight.view(-1).fill_(1)",
    "layer.weight.view(torch.int32).zero_()",
    "layer.weight.to('cpu').float().contiguous().zero_()",
    "layer.weight.chunk(2)[1].zero_()",
    "[row.zero_() for row in layer.weight]",
    "layer.weight.masked_fill_(new > 0, 0)",
    "layer.weight.set_(new)",
    "layer.weight.apply_(abs)",
    "layer.weight.requires_grad_()",
    "layer.weight.requires_grad = True",
    "nn.init.zeros_(layer.weight)",
    "nn.init.kaiming_uniform_(layer.weight)",
    "nn.init.trunc_normal_(layer.weight.data)",
    "nn.init.orthogonal_(layer.weight)",
    "nn.functional.relu(layer.weight, inplace=True)",
    "torch.add(new, new, out=layer.weight)",
    "torch._foreach_mul_([layer.weight], 2)",
    "torch.ops.aten.add_.Tensor(layer.weight, new)",
    "layer.register_parameter('weight', nn.Parameter(new))",
]


@pytest.fixture(scope="module")
def attention():
    model = language_model("opt", depth=1)
    prune(model)
    sparsify(model, force=True)
    return model.model.decoder.layers[0].self_attn


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused(write, mode, attention):
    for layer in attention.out_proj, attention.k_proj:
        before = layer.weight.clone()
        with mode(), pytest.raises(gsparse.Error, match="cannot be written"):
            exec(write, {"layer": layer, "new": torch.randn(32, 32), "nn": nn, "torch": torch})
        assert torch.equal(layer.weight, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: setattr(layer.weight, "data", torch.ones(32, 32)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(32, 32))),
    ],
)
def test_a_compiled_write_is_refused(write, attention):
    with pytest.raises(gsparse.Error, match="cannot be written"):
        torch.compile(write, backend="aot_eager")(attention.out_proj)


def test_compiled_code_can_read_the_weights(attention):
    def run(layer, x):
        return nn.functional.linear(x.to(layer.weight.dtype), layer.weight, layer.bias) + x @ layer.weight.T

    x = torch.randn(2, 32, requires_grad=True)
    for layer in attention.out_proj, attention.k_proj:
        results = torch.compile(run, backend="aot_eager")(layer, x), run(layer, x)
        assert_near(*results)
        assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_an_array_of_the_weights_is_read_only(attention):
    with pytest.raises(ValueError, match="read-only"):
        attention.out_proj.weight.numpy()[0] = 1


def test_what_is_computed_from_the_weights_is_an_ordinary_tensor():
    dense, sparse = pair(inputs=8, outputs=4, dtype=torch.float32)
    file = io.BytesIO()
    torch.save(sparse.weight, file)
    weight = sparse.weight
    copies = [weight.clone(), weight * 1, weight.double(), copy.deepcopy(weight), torch.empty(4, 8).copy_(weight)]
    for each in *copies, torch.load(io.BytesIO(file.getvalue())):
        assert type(each) is torch.Tensor
        assert torch.equal(each.neg_().float(), -dense.weight)


def test_a_dense_layer_can_take_the_weights_over_and_train_them():
    (dense, sparse), again = pair(inputs=8, outputs=4, dtype=torch.float32), nn.Linear(8, 4)
    again.weight = nn.Parameter(sparse.weight)
    again(torch.ones(8)).sum().backward()
    torch.optim.SGD([again.weight], lr=1).step()
    assert torch.equal(again.weight, dense.weight - 1)
    assert torch.equal(sparse.weight, dense.weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    ["values *= 2", "values.data.add_(values)", "values[:] = 2 * values", "torch._foreach_mul_([values], 2)"],
)
def test_a_write_into_a_state_dict_stops_the_layer_until_it_is_loaded(write, mode):
    dense, layer = pair()
    x = torch.ones(1, dense.in_features, dtype=dense.weight.dtype)
    with mode():
        state = layer.state_dict()
        exec(write, {"torch": torch, "values": state["values"]})
        for use in (lambda: layer(x), layer.state_dict, layer.double):
            with pytest.raises(gsparse.Error, match="pass it to load_state_dict"):
                use()
        layer.load_state_dict(state)
        assert_near(layer(x), nn.functional.linear(x, 2 * dense.weight, dense.bias))


def test_a_state_dict_may_be_saved_or_changed_for_another_layer(place):
    (dense, layer), (_, other) = pair(place), pair(place)
    state, file = layer.state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    for stored in (torch.load(file), safetensors.torch.load(safetensors.torch.save(state)), copy.deepcopy(state)):
        stored["values"] *= 2
        other.load_state_dict(stored)
        assert torch.equal(other.weight, 2 * dense.weight)
    layer.state_dict()
    state["values"] *= 4
    other.load_state_dict(state)
    assert torch.equal(other.weight, 4 * dense.weight)
    x = dense.weight.detach()[:1]
    assert_near(layer(x), dense(x))


def test_a_deep_copy_of_a_state_dict_mixes_up_no_entries():
    """torch remembers what it has copied by address, and temporary tensors soon share one."""
    state = nn.ModuleList(pair(inputs=16, outputs=16)[1] for _ in range(40)).state_dict()
    for _ in range(5):
        copied = copy.deepcopy(state)
        assert [key for key in state if not torch.equal(copied[key], state[key])] == []
        assert len({each.data_ptr() for each in (*copied.values(), *state.values())}) == 2 * len(state)
