import copy
import gc
import weakref

import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from torch._dynamo.testing import CompileCounter

import gsparse
from gsparse.torch import SparseLinear, converting, prune, sparsify
from gsparse.torch.weights import HostWeights
from gsparse.tuning.search import Choice
from tests.torch.tiny import ARCHITECTURES, assert_near, language_model, logits, pruned_linear, tokens


def converted(architecture):
    """Return the masked dense model, and its converted copy."""
    masked = language_model(architecture)
    prune(masked, 0.5)
    model = copy.deepcopy(masked)
    sparsify(model, force=True)
    return masked, model


@pytest.fixture
def products(monkeypatch):
    """Record the shape of each product on the CPU."""
    shapes, multiply = [], HostWeights.multiply
    monkeypatch.setattr(HostWeights, "multiply", lambda self, *rest: shapes.append(self.shape) or multiply(self, *rest))
    return shapes


@pytest.mark.parametrize(
    ("architecture", "shapes"),
    [
        ("llama", [(64, 32), (32, 32), (128, 32), (32, 64)]),
        ("opt", [(96, 32), (32, 32), (64, 32), (32, 64)]),
        ("gpt2", [(96, 32), (32, 32), (128, 32), (32, 128)]),
    ],
)
def test_a_block_takes_four_products_and_the_logits_match(architecture, shapes, products):
    masked, model = converted(architecture)
    assert_near(logits(model), logits(masked))
    assert products == 2 * shapes
    assert torch.equal(*(each.generate(tokens(), max_new_tokens=4, do_sample=False) for each in (model, masked)))


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("place", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_kernels_give_the_same_logits(architecture, place):
    model = language_model(architecture, torch.float16, width=256, depth=1, num_key_value_heads=4).to(place)
    prune(model, "2:4")
    expected = logits(model)
    report = sparsify(model)
    assert [row.name for row in report if not row.converted] == ["lm_head"]
    assert all("tile_2_4" in row.reason and row.nbytes < 0.6 * row.dense_bytes for row in report[:-1])
    assert_near(logits(model), expected, 10)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.usefixtures("no_garbage")
def test_a_real_search_times_both_sides_and_memory_falls():
    model = nn.Sequential(*(pruned_linear(2048, 2048, device="cuda") for _ in range(2)))
    x = torch.randn(8, 2048, device="cuda").half()
    expected, before = model(x), torch.cuda.memory_allocated()
    first, second = sparsify(model, force=True)
    assert first.reason == second.reason
    assert " us, dense " in first.reason
    assert before - torch.cuda.memory_allocated() > 0.35 * 2 * first.dense_bytes
    assert_near(model(x), expected, 2)


def test_gradients_pass_through_merged_projections():
    gradients = []
    for model in converted("opt"):
        model(tokens(), labels=tokens()).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_near(*gradients, 10)


def test_a_converted_model_compiles_whole_and_stays_merged(products):
    torch.compiler.reset()
    masked, model = converted("llama")
    counter = CompileCounter()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    for _ in range(2):
        assert_near(logits(model), logits(masked))
    assert (counter.frame_count, len(products)) == (1, 2 * 8)


@torch.no_grad()
def test_a_merged_projection_never_returns_a_stale_result():
    dense, sparse = (model.model.decoder.layers[0].self_attn for model in converted("opt"))
    x, other = torch.randn(2, 3, 32)
    for name, given in [("q_proj", x), ("k_proj", other), ("v_proj", x), ("v_proj", x), ("k_proj", x)]:
        assert_near(getattr(sparse, name)(given).clone(), getattr(dense, name)(given))
        getattr(sparse, name)(given).zero_()
    x += 1
    assert_near(sparse.q_proj(x), dense.q_proj(x))
    assert torch.equal(sparse.k_proj.weight, dense.k_proj.weight)
    assert torch.equal(sparse.k_proj.bias, dense.k_proj.bias)


def test_projections_stay_apart_if_asked_or_if_one_is_not_pruned():
    for pruning, converting_with in [({}, {"merge": False}), ({"skip": "*k_proj"}, {})]:
        model = language_model("llama")
        prune(model, **pruning)
        sparsify(model, force=True, **converting_with)
        assert type(model.model.layers[0].self_attn.q_proj) is SparseLinear


def test_a_copy_and_a_state_dict_of_a_converted_model_are_whole():
    (masked, model), (_, other) = converted("llama"), converted("llama")
    other.load_state_dict(model.state_dict())
    assert_near(logits(other), logits(masked))
    assert_near(logits(copy.deepcopy(model).double()).float(), logits(masked), 10)
    assert_near(logits(model), logits(masked))
    assert not any(row.converted for row in sparsify(model, force=True))


def test_each_dense_layer_is_freed_before_the_next_is_converted(monkeypatch):
    model = nn.Sequential(*(pruned_linear() for _ in range(3)))
    dense, alive, convert = [weakref.ref(layer.weight) for layer in model], [], converting._convert_layers
    counted = lambda *arguments: alive.append(sum(each() is not None for each in dense)) or convert(*arguments)  # noqa: E731
    monkeypatch.setattr(converting, "_convert_layers", counted)
    gc.disable()
    try:
        sparsify(model)
    finally:
        gc.enable()
    assert alive == [3, 2, 1]


@pytest.mark.usefixtures("emulated", "untimed")
def test_layers_alike_share_a_tuning_and_slower_ones_stay_dense(monkeypatch):
    searches = []

    def search(planner, device):
        searches.append(matrix := planner.operation.matrix)
        return Choice(next(planner.fallbacks()), matrix.nnz / 10_000, 3.0)

    monkeypatch.setattr("gsparse.tuning.search._search_compact", search)
    model = nn.Sequential(*(pruned_linear(sparsity=share) for share in (0.5, 0.7, 0.5, 0.7, 0)))
    prune(model[4:], "2:4")
    report = sparsify(model)
    assert [type(layer) for layer in model] == [nn.Linear, SparseLinear, nn.Linear, SparseLinear, nn.Linear]
    assert report[0].reason == "faster dense: tile_bitmap takes 4.1 us, dense 3.0 us"
    assert [row.converted for row in sparsify(model, force=True)] == [True] * 3
    assert len(searches) == 3


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("columns", [1, 8])
@pytest.mark.parametrize(("sparsity", "share"), [(0.5, 0.65), (0.8, 0.3)])
def test_a_small_layer_saves_as_much_memory_as_a_large_one(sparsity, share, columns):
    (row,) = sparsify(nn.Sequential(pruned_linear(576, 960, sparsity)), columns=columns)
    assert row.converted
    assert row.nbytes < share * row.dense_bytes


def test_the_report_gives_each_layers_fate_and_its_reason():
    names = ["pruned", "unpruned", "skipped", "head", "hooked", "masked"]
    model = nn.ModuleDict({name: pruned_linear(sparsity=0.1 if name == "unpruned" else 0.5) for name in names})
    model.update({"small": pruned_linear(8, 8), "words": nn.Embedding(320, 256), "again": model["pruned"]})
    model.update({"attention": nn.MultiheadAttention(256, 1), "empty": nn.Linear(4, 4, device="meta")})
    model["words"].weight = model["head"].weight
    model["hooked"].register_forward_hook(print)
    model["attention"].out_proj.weight.data[::2] = 0
    torch.nn.utils.prune.identity(model["masked"], "weight")

    report = sparsify(model, skip=["skip*"])
    assert {row.name: row.reason for row in report} == {
        "pruned": "packed; nothing is timed on the CPU",
        "unpruned": "not pruned: under 20% zeros",
        "skipped": "skipped as asked",
        "head": "tied to words.weight",
        "hooked": "it has hooks, which would be lost",
        "masked": "its mask is still a hook: call torch.nn.utils.prune.remove first",
        "small": "too small: under 65,536 weights",
        "attention.out_proj": "a NonDynamicallyQuantizableLinear may do more than nn.Linear",
        "empty": "its weights are torch.float32 on meta",
    }
    assert [name for name, layer in model.items() if isinstance(layer, SparseLinear)] == ["pruned", "again"]
    assert model["again"] is model["pruned"]
    assert model["words"].weight is model["head"].weight
    nbytes = 320 * 256 // 8 + 2 * int(model["pruned"].weight.count_nonzero())
    assert str(report).endswith(f"1 of 9 linear layers converted, from 163,840 to {nbytes:,} bytes (56%)")


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("gpt2", {}, "expected a torch.nn.Module, not a str"),
        (nn.Linear(2, 2), {}, "use SparseLinear"),
        (nn.Sequential(), {"columns": 0.5}, "columns must be"),
        (nn.Sequential(), {"force": "false"}, "must be True or False"),
        (nn.Sequential(nn.Linear(2, 2)), {"skip": "head"}, "'head' matches no linear layer's full name, such as '0'"),
    ],
)
def test_a_mistake_is_named(model, settings, cause):
    with pytest.raises(gsparse.Error, match=cause):
        sparsify(model, **settings)


def test_a_model_converted_in_inference_mode_can_be_changed_later():
    model, dense = language_model("opt"), pruned_linear()
    prune(model)
    with torch.inference_mode():
        sparsify(model, force=True)
        layer = SparseLinear(dense.weight, dense.bias)
    assert not any(each.is_inference() for each in (*model.parameters(), layer.bias))
    model.load_state_dict(model.state_dict())
