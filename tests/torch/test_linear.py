import copy
import gc
import importlib
import io
import json
import sys
import weakref

import pytest
import torch

import gsparse
import gsparse.torch
from gsparse.torch import SparseLinear, SparseMatrix
from tests.torch.tiny import assert_near, inputs_for, pair

pytestmark = pytest.mark.usefixtures("untimed")


def test_without_torch_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"install gsparse\[torch\]"):
        importlib.reload(gsparse.torch)


@torch.no_grad()
def test_any_leading_dimensions_and_strides(place):
    dense, sparse = pair(place)
    cases = [inputs_for(dense, *leading) for leading in [(), (5,), (2, 1, 3), (0,), (2, 0)]]
    cases += [inputs_for(dense, 3, 2).transpose(0, 1), inputs_for(dense, 1).expand(4, -1), inputs_for(dense, 8)[::2]]
    for x in cases:
        assert_near(sparse(x), dense(x))
        assert sparse(x).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("sparsity", [0, 0.7, 1])
def test_the_cpu_decodes_every_weight(dtype, sparsity):
    dense, sparse = pair(inputs=13, outputs=5, sparsity=sparsity, dtype=dtype, bias=False)
    assert torch.equal(sparse.weight, dense.weight)
    assert torch.equal(sparse(torch.eye(13, dtype=dtype)), dense.weight.T)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 3), (torch.float32, 3), (torch.float16, 600)])
def test_other_types_and_a_long_prompt_on_a_gpu(dtype, tokens):
    dense, sparse = pair("cuda", inputs=300, dtype=dtype)
    x = inputs_for(dense, tokens)
    assert_near(sparse(x), dense(x))
    assert torch.equal(sparse.weight, dense.weight)


def test_gradients_reach_the_input_and_the_bias(place):
    dense, sparse = pair(place)
    x = inputs_for(dense, 2, 3).requires_grad_()
    upstream = torch.randn_like(dense(x))
    expected = torch.autograd.grad(dense(x), [x, dense.bias], upstream)
    for actual, wanted in zip(torch.autograd.grad(sparse(x), [x, sparse.bias], upstream), expected, strict=True):
        assert_near(actual, wanted)


def test_first_and_second_derivatives_are_exact():
    dense, sparse = pair(inputs=5, outputs=3, dtype=torch.float64)
    x = inputs_for(dense, 2).requires_grad_()
    assert torch.autograd.gradcheck(sparse, x)
    assert torch.autograd.gradgradcheck(lambda x: sparse(x) ** 2, x)


def test_the_weights_last_until_the_backward_pass_and_no_longer():
    dense, sparse = pair()
    x, weights = inputs_for(dense, 2).requires_grad_(), weakref.ref(sparse._held)
    loss = sparse(x).sum()
    del sparse
    loss.backward()
    assert_near(x.grad[0], dense.weight.float().sum(0).half())
    del loss
    assert weights() is None


def test_a_layer_made_in_inference_mode_gives_gradients_later():
    with torch.inference_mode():
        dense, sparse = pair(bias=False)
    x = inputs_for(dense, 1).requires_grad_()
    sparse(x).sum().backward()
    assert_near(x.grad[0], dense.weight.detach().float().sum(0).half())


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.usefixtures("no_garbage")
def test_a_layer_moves_to_a_gpu_and_back():
    dense, sparse = pair()
    x, before = inputs_for(dense, 3), torch.cuda.memory_allocated()
    sparse.cuda()
    assert 0.5 < (torch.cuda.memory_allocated() - before) / dense.weight.nbytes < 0.65
    assert_near(sparse(x.cuda()), dense(x))
    assert torch.equal(sparse.cpu().weight, dense.weight)
    assert torch.cuda.memory_allocated() <= before


@torch.no_grad()
def test_to_rounds_as_it_does_for_a_dense_layer(place):
    dense, sparse = pair(place, dtype=torch.bfloat16)
    model = torch.nn.Sequential(sparse).half()
    x = inputs_for(dense.half(), 3)
    assert torch.equal(sparse.weight, dense.weight)
    assert_near(model(x), dense(x))


@pytest.mark.parametrize(("target", "cause"), [("meta", "not on meta"), (torch.float8_e4m3fn, "not in torch.float8")])
def test_a_refused_move_leaves_the_layer_whole(target, cause):
    dense, sparse = pair()
    with pytest.raises(gsparse.Error, match=cause):
        sparse.to(target)
    x = inputs_for(dense, 1)
    assert_near(sparse(x), dense(x))


def test_a_state_dict_is_neutral_and_fills_another_layer(place):
    (dense, sparse), (_, other) = pair(place), pair(place, sparsity=0.6)
    state = sparse.state_dict()
    assert list(state) == ["bitmap", "values", "header", "bias"]
    mask = (state["bitmap"][:, :, None] >> torch.arange(8) & 1).flatten(1).bool()
    assert torch.equal(mask, dense.weight.cpu() != 0)
    assert torch.equal(state["values"], dense.weight.cpu()[mask])
    other.load_state_dict(state)
    state["values"].zero_()
    x = inputs_for(dense, 2)
    assert_near(other(x), dense(x))
    assert torch.equal(sparse.weight, dense.weight)


def test_an_assigned_state_dict_brings_its_type():
    (dense, sparse), (_, other) = pair(), pair(dtype=torch.float32)
    other.load_state_dict(sparse.state_dict(), assign=True)
    x = inputs_for(dense, 2)
    assert_near(other(x), dense(x))


def test_the_layer_that_it_was_made_from_is_left_alone():
    dense, sparse = pair()
    sparse.float().bias.data.zero_()
    assert dense.bias.dtype == torch.float16
    assert dense.bias.any()


def header(**fields):
    text = json.dumps({"version": 1, "shape": [5, 13], "columns": 8} | fields)
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("key", "damage", "cause"),
    [
        ("values", lambda values: values[1:], "does not match the values"),
        ("bitmap", lambda bitmap: bitmap.flip(1), "does not match the values"),
        ("bitmap", lambda bitmap: bitmap[1:], "not that of 5 x 13"),
        ("header", lambda old: old[1:], "header of the weights is damaged"),
        ("header", lambda old: header(columns=0), "header of the weights is damaged"),
        ("header", lambda old: header(version=3), "needs a newer gsparse"),
        ("header", lambda old: header(shape=[13, 5]), "are 13 x 5, but the layer is 5 x 13"),
    ],
)
def test_a_damaged_state_dict_is_refused(key, damage, cause):
    dense, sparse = pair(inputs=13, outputs=5)
    state = sparse.state_dict()
    with pytest.raises(RuntimeError, match=cause):
        sparse.load_state_dict(state | {key: damage(state[key])})
    assert torch.equal(sparse.weight, dense.weight)


def test_a_dense_state_dict_is_reported_as_for_any_module():
    dense, sparse = pair()
    assert sparse.load_state_dict(dense.state_dict(), strict=False) == (["bitmap", "values", "header"], ["weight"])


def test_copies_outlive_the_original(place):
    dense, sparse = pair(place)
    file = io.BytesIO()
    torch.save(sparse, file)
    file.seek(0)
    copies = [copy.deepcopy(sparse), torch.load(file, weights_only=False)]
    sparse.bias.data.zero_()
    del sparse
    gc.collect()
    x = inputs_for(dense, 2)
    for each in copies:
        assert_near(each(x), dense(x))
        assert each._handle is each._held.handle


def test_under_autocast_the_input_takes_the_layers_type():
    dense, sparse = pair()
    x = inputs_for(dense, 2)
    with torch.autocast("cpu", torch.float16):
        y = sparse(x.float())
    assert_near(y, dense(x))


@pytest.mark.parametrize("gradients", [False, True])
def test_autocast_to_the_other_16_bit_type_can_use_the_output(place, gradients):
    dense, sparse = pair(place)
    x, matrix = inputs_for(dense, 2).requires_grad_(), SparseMatrix(dense.weight.detach())
    with torch.autocast(x.device.type, torch.bfloat16), torch.set_grad_enabled(gradients):
        assert_near(torch.cat([sparse(x), sparse(x.float())]), torch.cat([dense(x)] * 2))
        assert_near(matrix(x.T), dense.weight @ x.T)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda layer: layer(torch.ones(2, 255).half()), r"shape \(..., 256\), not \(2, 255\)"),
        (lambda layer: layer(torch.ones(256)), "input is torch.float32 on cpu, but the layer is torch.float16"),
        (lambda layer: layer(torch.ones(256).half().numpy()), "takes a tensor, not a ndarray"),
        (lambda layer: torch.func.jvp(layer, *[(torch.ones(256).half(),)] * 2), "no forward-mode"),
        (lambda layer: SparseLinear(torch.nn.Linear(2, 2)), "such as linear.weight"),
        (lambda layer: SparseLinear(torch.ones(2, 2, dtype=torch.int8)), "not in torch.int8"),
        (lambda layer: SparseLinear(torch.ones(2, 2), torch.ones(3)), "bias must be 2 numbers"),
        (lambda layer: SparseLinear(torch.ones(2, 2), columns=0), "columns must be"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(gsparse.Error, match=cause):
        mistake(pair()[1])


@pytest.mark.usefixtures("emulated", "untimed")
def test_a_layer_gives_what_its_operator_gives():
    dense, sparse = pair()
    x, operator = inputs_for(dense, 8), sparse._held._operator
    assert isinstance(operator, gsparse.Operator)
    with torch.no_grad():
        assert_near(operator(x.T, bias=sparse.bias).T, sparse(x))
