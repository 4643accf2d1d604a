"""`sparsify(activations=...)`, and the layers that it makes."""

import copy
import json

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import gsparse
from gsparse.torch import SparseLinear, load, prune, save, sparsify
from tests.torch.tiny import assert_near, language_model, logits, tokens, word_tokenizer, write_words


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr("gsparse.ops.spmm.activations.plan.TIMED", 2)


def layer_pair(place, target=0.5, dtype=torch.float16, inputs=200, outputs=72):
    """Return a dense layer, and a model that holds its converted copy."""
    dense = nn.Linear(inputs, outputs).to(place, dtype).requires_grad_(False)
    model, sample = nn.Sequential(copy.deepcopy(dense)), torch.randn(64, inputs).to(place, dtype)
    sparsify(model, columns=1, force=True, activations=target, calibration=sample if target else sample.relu())
    return dense, model


def expected(dense, threshold, x):
    return dense(x.masked_fill(x.double().abs() <= threshold, 0))


def calibrated(architecture, target, **settings):
    dense = language_model(architecture, **settings)
    model = copy.deepcopy(dense)
    return dense, model, sparsify(model, force=True, activations=target, calibration=tokens(8, 64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_drops_the_smallest_inputs_at_any_width(place, dtype):
    dense, model = layer_pair(place, dtype=dtype)
    threshold = model[0]._held.threshold
    assert threshold == pytest.approx(0.674, abs=0.03)  # This is the median magnitude of a normal number.
    assert f"threshold={threshold:.3g}" in repr(model)
    for shape in [(200,), (2, 20, 200), (0, 200)]:
        x = torch.randn(shape).to(place, dtype)
        x[..., 0] = threshold
        assert_near(model(x), expected(dense, threshold, x))


def test_target_0_converts_the_layers_after_a_relu_and_is_exact():
    dense, model, report = calibrated("opt", 0)
    assert [row.name.rpartition(".")[2] for row in report if row.converted] == ["fc2", "fc2"]
    assert "only 0% of its inputs are zero" in report[0].reason
    assert_near(logits(model), logits(dense))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_each_layer_meets_the_target_in_the_converted_model_and_the_head_is_spared(architecture):
    _, model, report = calibrated(architecture, 0.4, tie_word_embeddings=False)
    assert [row.name for row in report if not row.converted] == ["lm_head"]
    shares = []
    for layer in model.modules():
        if isinstance(layer, SparseLinear):
            layer.register_forward_pre_hook(lambda layer, x: shares.append(x[0].abs() <= layer._held.threshold))
    model(tokens(8, 64))
    assert [float(share.float().mean()) for share in shares] == pytest.approx([0.4] * 8, abs=0.005)


def test_pruned_layers_get_no_threshold_and_are_not_merged_with_the_others(tmp_path):
    model = language_model("llama")
    prune(model, skip="*k_proj")
    write_words(tmp_path / "text", 8192)
    sparsify(model, force=True, activations=0.5, calibration=tmp_path / "text", tokenizer=word_tokenizer())
    attention = model.model.layers[0].self_attn
    assert attention.q_proj._held.threshold == 0 < attention.k_proj._held.threshold


def test_the_threshold_survives_every_kind_of_copy(place, tmp_path):
    (dense, model), (_, other) = layer_pair(place), layer_pair(place, 0.2)
    threshold, x = model[0]._held.threshold, torch.randn(1, 200).half().to(place)
    state = model.state_dict()
    header = json.loads(state["0.header"].numpy().tobytes())
    assert header["threshold"] == threshold
    state["0.header"] = torch.tensor(list(json.dumps(header | {"plan": None}).encode()), dtype=torch.uint8)
    other.load_state_dict(state)
    save(model, tmp_path / "model")
    torch.save(model, tmp_path / "pickle")
    loaded = load(tmp_path / "model", nn.Sequential(nn.Linear(200, 72)), device=place)
    moved = copy.deepcopy(model).cpu().to(place)
    for each in (other, loaded, moved, torch.load(tmp_path / "pickle", weights_only=False)):
        assert_near(each(x), expected(dense, threshold, x))
    assert_near(model.bfloat16()(x.bfloat16()), expected(dense.bfloat16(), threshold, x.bfloat16()))


def test_only_an_exact_layer_has_gradients(place):
    x = torch.randn(3, 200).half().to(place).relu().requires_grad_()
    dense, exact = layer_pair(place, 0)
    assert_near(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (exact, dense)))
    with pytest.raises(gsparse.Error, match="for inference"):
        layer_pair(place)[1](x).sum().backward()


@torch.no_grad()
def test_one_compiled_block_serves_layers_with_other_thresholds(place):
    torch.compiler.reset()
    counter, x = CompileCounter(), torch.randn(1, 200).half().to(place)
    for target in (0.3, 0.6):
        dense, model = layer_pair(place, target)
        result = torch.compile(model[0], fullgraph=True, backend=counter)(x)
        assert_near(result, expected(dense, model[0]._held.threshold, x))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 64])
def test_a_graph_selects_anew_at_each_replay(width):
    dense, model = layer_pair("cuda", inputs=2048, outputs=1024)
    x, graph = torch.zeros(width, 2048, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    for scale in (1, 0.3, 5):
        x.normal_(std=scale)
        graph.replay()
        assert_near(y, expected(dense, model[0]._held.threshold, x))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"activations": bad}, "at least 0 and below 1") for bad in (1, -0.1, 50, True, "0.5", float("nan"))),
        ({"calibration": None}, "needs calibration"),
        ({"activations": None}, "calibration is for activations"),
        ({"quantize": "int8"}, "cannot be combined"),
        ({"calibration": "text.txt"}, "tokenizer"),
        ({"calibration": torch.full((2, 8), torch.inf)}, "Inf or NaN"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(settings, cause):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(gsparse.Error, match=cause):
        sparsify(model, force=True, **{"activations": 0.5, "calibration": torch.ones(2, 8)} | settings)
    assert type(model[0]) is nn.Linear
    assert not model[0]._forward_pre_hooks


def test_another_target_for_a_converted_model_is_refused():
    _, model, _ = calibrated("llama", 0.4)
    with pytest.raises(gsparse.Error, match="thresholds cannot change"):
        sparsify(model, force=True, activations=0.6, calibration=tokens())


@pytest.mark.usefixtures("emulated")
def test_kernels_refuse_float32_before_any_work():
    with pytest.raises(gsparse.Error, match="float16 or bfloat16"):
        layer_pair("cpu", dtype=torch.float32)


def test_a_file_that_a_device_cannot_serve_is_not_called_damaged(tmp_path, request, monkeypatch):
    _, model, _ = calibrated("llama", 0.4)
    save(model, tmp_path / "float32")
    save(model.half(), tmp_path / "float16")
    request.getfixturevalue("emulated")
    with pytest.raises(gsparse.Error, match=r"o_proj: on a GPU, .* call \.half\(\) first"):
        load(tmp_path / "float32", device="cpu")
    monkeypatch.setattr("gsparse.ops.spmm.activations.plan.MAX_WEIGHTS", 1)
    monkeypatch.setattr("gsparse.tuning.search._compact_choices", {})
    with pytest.raises(gsparse.Error, match="float16: activations cannot serve"):
        load(tmp_path / "float16", device="cpu")
