"""SparseLinear as a custom op: compiled, captured, and its cost to the host."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import gsparse
import gsparse.torch
from gsparse.torch.linear import linear
from tests.torch.tiny import assert_near, inputs_for, language_model, pair

pytestmark = pytest.mark.usefixtures("untimed")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck(device):
    dense, sparse = pair(device)
    x = inputs_for(dense, 2, 3).requires_grad_()
    results = torch.library.opcheck(linear, (x, sparse._handle, sparse.bias, sparse.out_features, False))
    assert set(results.values()) == {"SUCCESS"}


def test_one_whole_graph_serves_layers_with_other_weights(place):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda layer, x: layer(x).relu(), fullgraph=True, backend=counter)
    for sparsity in (0.4, 0.6):
        dense, sparse = pair(place, sparsity=sparsity)
        x = inputs_for(dense, 4).requires_grad_()
        actual, expected = run(sparse, x), sparse(x).relu()
        assert_near(actual, dense(x).relu())
        assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))
    assert counter.frame_count == 1


@torch.no_grad()
@pytest.mark.parametrize(
    ("device", "mode"),
    [pytest.param("cpu", None, marks=pytest.mark.slow), pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu)],
)
def test_inductor(device, mode):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    dense, sparse = pair(device)
    run = torch.compile(torch.nn.Sequential(sparse, torch.nn.ReLU()), fullgraph=True, mode=mode)
    for _ in range(4):  # The calls warm up, record and replay.
        x = inputs_for(dense, 4)
        assert_near(run(x), dense(x).relu())
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_torch_compile_takes_the_handle_for_a_static_input():
    """The compiler's CUDA graphs would copy any other input, and change the address that identifies the weights."""
    marks = []

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="placeholder"):
            if node.meta["example_value"].dtype == torch.int64:
                marks.append(node.meta["tensor_dict"].get("_dynamo_static_input_type"))
        return graph

    model = language_model("llama")
    gsparse.torch.prune(model)
    gsparse.torch.sparsify(model, force=True)
    torch.compile(model.model.layers[0].mlp, fullgraph=True, backend=backend)(torch.ones(32))
    assert marks == ["unguarded"] * 2


@pytest.mark.slow
def test_an_exported_program_takes_no_other_weights_in_another_process(tmp_path):
    def run(step):
        start = "import sys, torch, gsparse.torch; x = torch.randn(4, 4); layer = gsparse.torch.SparseLinear(x)"
        return subprocess.run([sys.executable, "-c", f"{start}; {step}", tmp_path / "layer.pt2"], capture_output=True)

    assert run("torch.export.save(torch.export.export(layer, (x,)), sys.argv[1])").returncode == 0
    assert b"lie in another process" in run("torch.export.load(sys.argv[1]).module()(x)").stderr


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes():
    dense, sparse = pair("cuda")
    x, graph, stream = inputs_for(dense, 4).requires_grad_(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(layer):
        y = layer(x)
        return y.detach(), torch.autograd.grad(y, x, y.detach())[0]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(sparse)
    with torch.cuda.graph(graph, stream=stream):
        results = step(sparse)
    x.data.normal_()
    graph.replay()
    for actual, expected in zip(results, step(dense), strict=True):
        assert_near(actual, expected, 2)
