"""Converted layers against PyTorch Geometric's own."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch

import gsparse
from gsparse.torch import SparseMatrix, convert_pyg
from gsparse.torch.graphs.pattern import Pattern
from tests.torch.graphs.drawing import SOURCES, TARGETS, leaf, skewed

geometric = pytest.importorskip("torch_geometric")
pyg = geometric.nn
pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter", "ignore:Sparse (CSR tensor|invariant checks)")
NODES, WIDTH = SOURCES, 8


def layer_of(kind, width=4, **options):
    if kind == "GINConv":
        return pyg.GINConv(torch.nn.Linear(WIDTH, width), **options)
    return getattr(pyg, kind)(options.pop("inputs", WIDTH), width, **options)


def with_converted(layer, place="cpu", **options):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return layer.to(place), convert_pyg(copy.deepcopy(layer), **options)


def results_of(layer, x, *arguments):
    """Return the output, and the gradients of the parameters and of all inputs that take one."""
    torch.manual_seed(1)
    out = layer(x, *arguments)
    tensors = [*(x if isinstance(x, tuple) else [x]), *arguments, *layer.parameters()]
    leaves = [each for each in tensors if getattr(each, "requires_grad", False)]
    return out, torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True, retain_graph=True)


def assert_matches(original, converted, x, edge_index, *others, given=None, is_served=True):
    expected, calls = results_of(original, x, edge_index, *others), []
    with pytest.MonkeyPatch.context() as patch:
        for kind in (type(original), type(converted)):
            patch.setattr(kind, "update", lambda self, inputs: (calls.append(self), inputs)[1])
        actual = results_of(converted, x, edge_index if given is None else given, *others)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)
    assert bool(calls) != is_served


LAYERS = [
    ("GCNConv", {}),
    ("GCNConv", {"width": 12, "improved": True}),
    ("GCNConv", {"add_self_loops": False, "bias": False, "cached": True}),
    ("GCNConv", {"normalize": False, "aggr": "max", "width": 12}),
    ("SAGEConv", {}),
    ("SAGEConv", {"width": 12, "project": True, "normalize": True}),
    ("SAGEConv", {"aggr": "max", "root_weight": False}),
    ("SAGEConv", {"aggr": "sum", "bias": False}),
    ("GINConv", {"eps": 0.3, "train_eps": True, "aggr": "mean"}),
    ("GINConv", {}),
    ("GATConv", {"heads": 3}),
    ("GATConv", {"heads": 2, "concat": False, "residual": True, "negative_slope": 0.5, "dropout": 0.4}),
    ("GATConv", {"inputs": (WIDTH, WIDTH), "add_self_loops": False, "bias": False}),
]


@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_a_converted_layer_has_pygs_outputs_and_gradients(place, kind, options):
    original, converted = with_converted(layer_of(kind, **options), place)
    x, edge_index = leaf(NODES, WIDTH, place=place), skewed(NODES, NODES, 200, place)
    assert_matches(original, converted, x, edge_index)
    assert_matches(original.eval(), converted.eval(), x.detach(), edge_index)
    assert_matches(original, converted, x, edge_index, given=SparseMatrix.from_edge_index(edge_index, size=NODES))
    assert_matches(original, converted, x, edge_index, given=geometric.EdgeIndex(edge_index))
    assert (repr(converted), list(converted.state_dict())) == (repr(original), list(original.state_dict()))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("options", [{}, {"improved": True}, {"normalize": False}, {"cached": True}], ids=str)
def test_the_weights_of_a_gcn(options, fixed):
    original, converted = with_converted(layer_of("GCNConv", **options), fixed=fixed)
    x, edge_index = leaf(NODES, WIDTH), skewed(NODES, NODES, 200)
    for _ in range(2):
        assert_matches(original, converted, x, edge_index, torch.rand(200).requires_grad_())
    original, converted = with_converted(layer_of("GCNConv", **options))
    graph = SparseMatrix.from_edge_index(edge_index, torch.rand(200), NODES, fixed=fixed)
    for each in (graph, SparseMatrix(graph(torch.eye(NODES)))):
        for layer in (original, converted):
            layer._cached_edge_index = None
        torch.testing.assert_close(converted(x, each), original(x, each.edge_index, each.values.clone()))


def test_wider_weights_widen_the_result_as_in_pyg():
    original, converted = with_converted(layer_of("GCNConv"))
    x, edge_index, weights = torch.randn(NODES, WIDTH), skewed(NODES, NODES, 200), torch.rand(200).double()
    torch.testing.assert_close(converted(x, edge_index, weights), original(x, edge_index, weights))


@pytest.mark.parametrize("kind", ["SAGEConv", "GINConv", "GATConv"])
@pytest.mark.parametrize("targets", [10, TARGETS])
def test_a_bipartite_graph(kind, targets):
    original, converted = with_converted(layer_of(kind))
    edge_index, x, size = (
        skewed(SOURCES, targets, 100),
        (leaf(SOURCES, WIDTH), leaf(targets, WIDTH)),
        (SOURCES, targets),
    )
    assert_matches(original, converted, x, edge_index)
    assert_matches(original, converted, x, edge_index, given=SparseMatrix.from_edge_index(edge_index, size=size))
    if targets < SOURCES:
        assert_matches(original, converted, (x[0], None), edge_index, *[None] * (kind == "GATConv"), size)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SAGEConv", {"aggr": "std"}),
        ("SAGEConv", {"aggr": ["mean", "max"]}),
        ("GCNConv", {"flow": "target_to_source"}),
        ("GATConv", {"aggr": "mean"}),
        ("GATConv", {"edge_dim": 2}),
    ],
    ids=str,
)
def test_other_options_take_pygs_own_path(kind, options):
    original, converted = with_converted(layer_of(kind, **options))
    edge_index, others = skewed(NODES, NODES, 200), [leaf(200, 2)] * ("edge_dim" in options)
    for given in (None, SparseMatrix.from_edge_index(edge_index, size=NODES)):
        assert_matches(original, converted, leaf(NODES, WIDTH), edge_index, *others, given=given, is_served=False)


def test_other_calls_take_pygs_own_path():
    x, edge_index = leaf(NODES, WIDTH), skewed(NODES, NODES, 200)
    original, converted = with_converted(layer_of("SAGEConv"))
    assert_matches(original, converted, leaf(2, NODES, WIDTH), edge_index, is_served=False)
    assert_matches(original, converted, x, geometric.utils.to_torch_csr_tensor(edge_index, size=NODES), is_served=False)
    torch.testing.assert_close(*(torch.func.jacfwd(each)(x, edge_index) for each in (original, converted)))
    for layer in (original, converted):
        layer.register_message_forward_hook(lambda layer, inputs, messages: 2 * messages)
    assert_matches(original, converted, x, edge_index, is_served=False)
    layers = with_converted(layer_of("GATConv"))
    torch.testing.assert_close(*(each(x, edge_index, return_attention_weights=True) for each in layers))


def test_an_explanation_sees_the_messages_and_leaves_the_layers_converted():
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    x, edge_index, mask = leaf(NODES, WIDTH), skewed(NODES, NODES, 200), torch.randn(200)
    layers = with_converted(layer_of("SAGEConv"))
    for layer in layers:
        set_masks(layer, mask, edge_index)
    assert_matches(*layers, x, edge_index, is_served=False)
    for layer in layers:
        clear_masks(layer)
    assert_matches(*layers, x, edge_index)


@pytest.mark.parametrize("kind", ["GCNConv", "SAGEConv", "GATConv"])
def test_autocast_and_lazy_layers(kind):
    x, edge_index = torch.randn(NODES, WIDTH), skewed(NODES, NODES, 60)
    with torch.autocast("cpu"):
        outputs = [each(x, edge_index) for each in with_converted(layer_of(kind, bias=False))]
    torch.testing.assert_close(*outputs, rtol=0.05, atol=0.05)
    converted, original = convert_pyg(layer_of(kind, inputs=-1)), layer_of(kind)
    out = converted(x, edge_index)
    original.load_state_dict(converted.state_dict())
    torch.testing.assert_close(out, original(x, edge_index))


@pytest.fixture
def sorts(monkeypatch):
    calls, sort = [], Pattern.of
    monkeypatch.setattr(Pattern, "of", lambda *arguments: (calls.append(1), sort(*arguments))[1])
    return calls


@pytest.mark.parametrize(("fixed", "expected"), [(False, 6), (True, 2)])
def test_the_layers_of_a_model_share_a_graph(sorts, fixed, expected):
    model, edge_index = convert_pyg(pyg.GAT(WIDTH, 4, 3), fixed=fixed), skewed(NODES, NODES)
    for _ in range(3):
        model(leaf(NODES, WIDTH), edge_index).sum().backward()
    assert len(sorts) == expected


@pytest.mark.filterwarnings("ignore:Deterministic behavior")
@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("place", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_one_step_sorts_nothing_unless_it_must_be_deterministic(place, request, aggr):
    original, converted = with_converted(layer_of("SAGEConv", aggr=aggr).double(), place)
    x = tuple(leaf(nodes, WIDTH, place=place, dtype=torch.float64) for nodes in (SOURCES, TARGETS))
    edge_index = skewed(edges=220, place=place)
    edge_index = edge_index[:, edge_index[1].argsort()][:, :203]  # Its rows are strided, and its last run is short.
    assert_matches(original, converted, x, edge_index)
    assert torch.autograd.gradgradcheck(lambda *x: converted(x, edge_index), x, fast_mode=True, nondet_tol=1e-9)
    with torch.inference_mode():
        untracked = edge_index.clone()
    assert_matches(original, converted, x, edge_index, given=untracked)

    sorts = request.getfixturevalue("sorts")
    expected = converted(x, edge_index)
    assert not sorts
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.testing.assert_close(converted(x, edge_index), expected)
    assert sorts


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GIN", "GAT"])
def test_changed_edges_are_seen_even_if_torch_does_not_count_the_write(kind, mode):
    original, converted = with_converted(getattr(pyg, kind)(WIDTH, 4, 2))
    with mode():
        x, edge_index = torch.randn(NODES, WIDTH), skewed(NODES, NODES, 50)
        for _ in range(2):
            torch.testing.assert_close(converted(x, edge_index), original(x, edge_index), rtol=1e-3, atol=1e-3)
            edge_index.numpy()[:] = skewed(NODES, NODES, 50).numpy()


def test_a_fixed_graph_is_built_again_after_a_write():
    original, converted = with_converted(layer_of("SAGEConv"), fixed=True)
    x, edge_index = leaf(NODES, WIDTH), skewed(NODES, NODES)
    for _ in range(2):
        assert_matches(original, converted, x, edge_index)
        edge_index.copy_(skewed(NODES, NODES))


@pytest.mark.parametrize("kind", ["GCNConv", "SAGEConv", "GINConv", "GATConv"])
def test_edges_whose_writes_torch_never_counts_are_not_taken_as_fixed(kind):
    original, converted = with_converted(layer_of(kind), fixed=True)
    with torch.inference_mode():
        x, edge_index = torch.randn(NODES, WIDTH), skewed(NODES, NODES, 50)
        for _ in range(2):
            torch.testing.assert_close(converted(x, edge_index), original(x, edge_index), rtol=1e-3, atol=1e-3)
            edge_index.copy_(skewed(NODES, NODES, 50))


@pytest.mark.parametrize("kind", ["GCNConv", "SAGEConv", "GINConv", "GATConv"])
def test_a_converted_layer_is_copied_and_pickled(kind):
    original, converted = with_converted(layer_of(kind))
    for each in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_matches(original, each, leaf(NODES, WIDTH), skewed(NODES, NODES, 100))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GAT"])
def test_a_converted_model_is_compiled(kind):
    original, converted = with_converted(getattr(pyg, kind)(WIDTH, 4, 2))
    compiled, x = torch.compile(converted, backend="aot_eager"), leaf(NODES, WIDTH)
    for edges in (50, 60):
        edge_index = skewed(NODES, NODES, edges)
        torch.testing.assert_close(
            *(results_of(each, x, edge_index) for each in (compiled, original)), rtol=1e-3, atol=1e-3
        )


def test_an_activation_may_work_in_place():
    x, edge_index = leaf(NODES, WIDTH), skewed(NODES, NODES, 60)
    layers = with_converted(layer_of("GATConv", bias=False))
    torch.testing.assert_close(*(torch.autograd.grad(each(x, edge_index).relu_().sum(), x) for each in layers))


def test_the_guides_first_example_trains():
    names, page = {}, (Path(__file__).parents[3] / "docs" / "guide" / "graphs.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert all(parameter.grad.any() for parameter in names["model"].parameters())


def test_a_mistake_is_named():
    class Own(pyg.GCNConv):
        pass

    with pytest.raises(gsparse.Error, match="subclasses"):
        convert_pyg(Own(2, 2))
    for kind in ("SAGEConv", "GATConv"):
        layer, x = convert_pyg(layer_of(kind)), torch.ones(3, WIDTH)
        with pytest.raises(gsparse.Error, match="holds 3"):
            layer(x, torch.tensor([[3], [3]]))
        with pytest.raises(gsparse.Error, match="pass `size`"):
            layer(x, SparseMatrix.from_edge_index(torch.tensor([[0], [1]])))
