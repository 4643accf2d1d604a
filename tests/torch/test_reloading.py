"""`load_state_dict` and the CUDA graphs that hold a layer."""

import copy
import gc

import pytest
import torch

import gsparse
from gsparse.runtime.memory import Lifetime
from gsparse.torch import SparseLinear, prune
from tests.torch.tiny import assert_near, inputs_for, pair, pruned_linear

pytestmark = pytest.mark.usefixtures("untimed")


def both_passes(layer, x):
    y = layer(x)
    return y.detach(), torch.autograd.grad(y, x, y.detach())[0]


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "emulator":
        request.getfixturevalue("emulated")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def captured(place, monkeypatch):
    """Capture both passes of a layer, and return a function that replays them.

    The emulator has no graphs. There a replay runs the encodings and the bias that the layer had at the capture.
    """

    def on_the_gpu(layer, x):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            both_passes(layer, x)
        with torch.cuda.graph(graph, stream=stream):
            results = both_passes(layer, x)
        return lambda: graph.replay() or results

    def on_the_emulator(layer, x):
        both_passes(layer, x)
        frozen, bias = object.__new__(type(layer._held)), layer.bias.detach()
        vars(frozen).update(vars(layer._held))
        held.extend(frozen._lifetimes())
        return lambda: (y := frozen.multiply(x.detach(), bias), frozen.multiply(y, None, backward=True))

    if place == "cuda":
        return on_the_gpu
    held = []
    monkeypatch.setattr(Lifetime, "in_graph", property(lambda lifetime: lifetime in held))
    return on_the_emulator


def assert_replays(replay, layer, x):
    for actual, expected in zip(replay(), both_passes(layer, x), strict=True):
        assert_near(actual, expected, 2)


@torch.no_grad()
def retrained(dense):
    """Return a layer with other weights of the same pattern."""
    other = copy.deepcopy(dense)
    other.weight.mul_(-2)
    other.bias.add_(1)
    return other


def state_of(dense, **settings):
    return SparseLinear(dense.weight, dense.bias, **settings).state_dict()


@pytest.mark.parametrize("assign", [False, True])
def test_a_graph_sees_loaded_weights_in_both_passes(assign, place, captured):
    dense, sparse = pair(place)
    x, new = inputs_for(dense, 2).requires_grad_(), retrained(dense)
    replay = captured(sparse, x)
    sparse.load_state_dict(state_of(new), assign=assign)
    assert_replays(replay, new, x)
    assert torch.equal(sparse.weight, new.weight)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_graph_sees_other_2_4_weights(quantize, place, captured):
    layers = torch.nn.Sequential(*(pruned_linear(sparsity=0, device=place) for _ in range(2)))
    for layer in layers:  # Squares of 4 x 4 make the transposes 2:4 as well.
        rows, cols = (torch.rand(length // 4, 4).argsort().flatten() < 2 for length in layer.weight.shape)
        layer.weight.data *= (rows[:, None] == cols).to(place)
    sparse, new = (SparseLinear(each.weight, each.bias, quantize=quantize) for each in layers)
    x = inputs_for(sparse, 2).requires_grad_()
    replay = captured(sparse, x)
    sparse.load_state_dict(new.state_dict())
    assert_replays(replay, new, x)


@pytest.mark.parametrize(("sparsity", "quantize"), [(0.2, None), (0.5, "int8")])
def test_weights_that_do_not_fit_a_graph_are_refused_and_change_nothing(sparsity, quantize, place, captured):
    dense, sparse = pair(place)
    x = inputs_for(dense, 2).requires_grad_()
    replay = captured(sparse, x)
    with pytest.raises(gsparse.Error, match="do not fit the memory that a CUDA graph reads"):
        sparse.load_state_dict(state_of(pruned_linear(sparsity=sparsity, device=place), quantize=quantize))
    assert_replays(replay, dense, x)
    assert torch.equal(sparse.weight, dense.weight)


def test_weights_whose_transpose_does_not_fit_a_graph_change_neither_pass(place, captured):
    dense, new = pruned_linear(sparsity=0, device=place), pruned_linear(sparsity=0, device=place)
    dense.weight.data *= ((torch.arange(320)[:, None] + torch.arange(256)) % 2).to(place)
    prune(new, "2:4")
    sparse, x = SparseLinear(dense.weight, dense.bias), inputs_for(dense, 2).requires_grad_()
    replay = captured(sparse, x)
    with pytest.raises(gsparse.Error, match="do not fit"):
        sparse.load_state_dict(state_of(new))
    assert_replays(replay, dense, x)


def test_a_graph_from_before_a_move_keeps_working_and_bars_a_load(place, captured):
    dense, sparse = pair(place)
    x = inputs_for(dense, 2).requires_grad_()
    replay = captured(sparse, x)
    sparse.bfloat16().half()
    with pytest.raises(gsparse.Error, match="from before this layer was moved"):
        sparse.load_state_dict(state_of(retrained(dense)))
    assert_replays(replay, dense, x)


def test_a_load_changes_no_copy_of_the_layer(place):
    dense, sparse = pair(place)
    twin, new = copy.deepcopy(sparse), retrained(dense)
    twin.load_state_dict(state_of(new))
    assert torch.equal(twin.weight, new.weight)
    assert torch.equal(sparse.weight, dense.weight)


def test_a_backward_pass_never_mixes_old_and_loaded_weights(place):
    dense, sparse = pair(place)
    x, new = inputs_for(dense, 2).requires_grad_(), retrained(dense)
    both_passes(sparse, x)
    pending = sparse(x).sum()
    sparse.load_state_dict(state_of(new))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()
    assert_replays(lambda: both_passes(sparse, x), new, x)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_a_graph_outlives_its_layer_and_a_deleted_one_bars_no_load(captured):
    (dense, sparse), (_, other) = pair("cuda"), pair("cuda")
    x = inputs_for(dense, 2).requires_grad_()
    replay = captured(sparse, x)
    del sparse
    gc.collect()
    litter = [torch.full_like(each, torch.nan) for each in (dense.bias, dense.weight[:180]) for _ in range(64)]
    assert_replays(replay, dense, x)
    del litter

    captured(other, x)
    denser = pruned_linear(sparsity=0.2, device="cuda")
    other.load_state_dict(state_of(denser))
    assert torch.equal(other.weight, denser.weight)


@pytest.mark.gpu
@torch.no_grad()
def test_the_graphs_of_torch_compile_see_loaded_weights():
    torch.compiler.reset()
    dense, sparse = pair("cuda")
    run, x = torch.compile(sparse, fullgraph=True, mode="reduce-overhead"), inputs_for(dense, 4)
    for _ in range(3):  # The calls warm up, record and replay.
        run(x)
    new, denser = retrained(dense), pruned_linear(sparsity=0.2, device="cuda")
    sparse.load_state_dict(state_of(new))
    assert_near(run(x), new(x))
    torch.compiler.reset()
    sparse.load_state_dict(state_of(denser))
    assert_near(run(x), denser(x))
