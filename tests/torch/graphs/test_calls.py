"""Message passing with a SparseMatrix, against PyTorch Geometric's own functions."""

import copy
import math
import pickle
from functools import partial

import pytest
import scipy.sparse
import torch

import gsparse
from gsparse.ops.graphs import launch
from gsparse.torch import SparseMatrix
from gsparse.torch.graphs import kernels
from tests.faulty import does_nothing
from tests.torch.graphs.drawing import SOURCES, TARGETS, assert_alike, leaf, skewed

utils = pytest.importorskip("torch_geometric.utils")
pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter")
REDUCTIONS, SIZE = ["sum", "mean", "max", "min"], (SOURCES, TARGETS)
from_edge_index = SparseMatrix.from_edge_index


def scattered(edge_index, x, values=None, reduce="sum", targets=TARGETS):
    messages = x[edge_index[0]]
    if values is not None:
        messages = messages * values.view(*values.shape, *[1] * (x.ndim - values.ndim))
    if reduce in ("sum", "mean"):
        return utils.scatter(messages, edge_index[1], 0, targets, reduce)
    # PyG's result starts as zero, which would take a share of the gradient from an extreme of exactly zero.
    start = messages.new_full((targets, *messages.shape[1:]), math.inf)
    index = edge_index[1].view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    out = start.scatter_reduce(0, index, messages, f"a{reduce}", include_self=False)
    return out.masked_fill(torch.ones_like(start, dtype=torch.bool).index_fill(0, edge_index[1], False), 0)


def attended(edge_index, x, sources, targets, slope=0.2):
    scores = torch.nn.functional.leaky_relu(sources[edge_index[0]] + targets[edge_index[1]], slope)
    return scattered(edge_index, x, utils.softmax(scores, edge_index[1], num_nodes=len(targets)), targets=len(targets))


def assert_every_call_is_right(edge_index, size, heads, width, dtype=torch.float32):
    graph, draw = from_edge_index(edge_index, size=size), partial(leaf, place=edge_index.device, dtype=dtype)
    (sources, targets), edges = size, graph.nnz
    x, left = draw(sources, heads, width), draw(targets, heads, width)
    for reduce in ("mean", "max"):
        inputs = draw(sources, heads, width, ties=True), draw(edges, heads, ties=True)
        reference = partial(scattered, edge_index, reduce=reduce, targets=targets)
        assert_alike(partial(graph, reduce=reduce), reference, *inputs)
    assert_alike(graph.sddmm, lambda left, right: (left[edge_index[1]] * right[edge_index[0]]).sum(2), left, x)
    assert_alike(graph.edge_softmax, partial(utils.softmax, index=edge_index[1], num_nodes=targets), draw(edges, heads))
    assert_alike(graph.attention, partial(attended, edge_index), x, draw(sources, heads), draw(targets, heads))


def test_messages_go_from_the_first_row_to_the_second_and_repeats_count():
    graph = from_edge_index(torch.tensor([[2, 0, 2], [1, 1, 1]]), torch.tensor([1.0, 10, 2]), size=(3, 2))
    x = torch.tensor([1.0, 5, 3])
    assert [graph(x, reduce=each).tolist() for each in ("sum", "max", "min")] == [[0, 19], [0, 10], [0, 3]]
    assert graph(x, reduce="mean").tolist() == pytest.approx([0, 19 / 3])
    assert (graph.shape, graph.nnz, graph.values.tolist()) == ((2, 3), 3, [1, 10, 2])
    assert graph.indices.tolist() == graph.T.edge_index.tolist() == [[1, 1, 1], [2, 0, 2]]
    assert (graph.T.shape, (graph.T @ x[:2]).tolist(), graph.T.T.shape) == ((3, 2), [50, 0, 15], (2, 3))
    assert from_edge_index(graph.edge_index).shape == (3, 3)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("values", [None, (500,), (500, 2)], ids=["unweighted", "weighted", "by head"])
def test_each_reduction_and_its_gradients_with_ties(place, reduce, values):
    edge_index = skewed(place=place)
    inputs = [leaf(*shape, place=place, ties=True) for shape in [(SOURCES, 2, 12), values] if shape]
    graph, reference = from_edge_index(edge_index, size=SIZE), partial(scattered, edge_index, reduce=reduce)
    assert_alike(partial(graph, reduce=reduce), reference, *inputs)
    assert_alike(partial(from_edge_index(edge_index.flip(0), size=SIZE[::-1]).T, reduce=reduce), reference, *inputs)
    if values:
        assert_alike(lambda x, values: from_edge_index(edge_index, values, SIZE)(x, reduce=reduce), reference, *inputs)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_extreme_of_exactly_zero_gets_its_whole_gradient(place, reduce):
    x = torch.zeros(3, device=place, requires_grad=True)
    from_edge_index(torch.tensor([[0, 1, 2], [0, 1, 1]], device=place), size=3)(x, reduce=reduce).sum().backward()
    assert x.grad.tolist() == [1, 0.5, 0.5]


def test_every_call_and_its_gradients(place):
    assert_every_call_is_right(skewed(place=place), SIZE, 3, 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "heads", "width"),
    [(torch.float32, 1, 135), (torch.float64, 2, 6), (torch.float16, 2, 8), (torch.bfloat16, 5, 2)],
)
def test_other_types_and_widths(place, dtype, heads, width):
    assert_every_call_is_right(skewed(place=place), SIZE, heads, width, dtype)


@pytest.mark.parametrize(
    "lengths",
    [[1], [16, 16], [17, 15, 32, 33], [0, 15, 49, 0, 0, 1], [1] * 70, [256, 257, 3], [3, 16 * 16 * 16 + 40, 0, 2]],
    ids=str,
)
def test_rows_that_end_at_and_beside_the_cuts(place, lengths):
    targets = torch.repeat_interleave(torch.tensor(lengths))
    edge_index = torch.stack([torch.randint(9, targets.shape), targets]).to(place)
    x = torch.randint(1, 5, (9, 4)).float().to(place)
    assert torch.equal(
        from_edge_index(edge_index, size=(9, len(lengths)))(x), scattered(edge_index, x, targets=len(lengths))
    )


@pytest.mark.parametrize(("size", "edges", "width"), [((3, 4), 0, 4), ((0, 4), 0, 4), ((3, 0), 0, 4), ((3, 4), 5, 0)])
def test_nothing_to_pass(place, size, edges, width):
    assert_every_call_is_right(torch.ones(2, edges, dtype=torch.int64, device=place), size, 2, width)


def test_strided_and_unaligned_operands(place):
    edge_index = skewed(place=place).T.contiguous().T.int()
    graph = from_edge_index(edge_index, size=SIZE)
    for x in (torch.randn(8, SOURCES, device=place).T, torch.randn(8 * SOURCES + 1, device=place)[1:].view(-1, 8)):
        torch.testing.assert_close(graph(x), scattered(edge_index.long(), x), rtol=0, atol=1e-3)


def test_numbers_that_are_not_finite_reach_only_their_own_rows(place):
    graph = from_edge_index(torch.tensor([[0, 1, 2, 3, 1], [0, 0, 1, 2, 3]], device=place), size=(4, 5))
    x = torch.tensor([math.nan, 1, math.inf, -math.inf], device=place)[:, None].expand(4, 4)
    for reduce in REDUCTIONS:
        expected = torch.tensor([math.nan, math.inf, -math.inf, 1, 0], device=place)
        torch.testing.assert_close(graph(x, reduce=reduce)[:, 0], expected, equal_nan=True)
    assert graph.edge_softmax(torch.tensor([-math.inf, 1e30, -1e30, -math.inf, 0], device=place)).tolist() == [
        0,
        1,
        1,
        0,
        1,
    ]


def test_attention_with_large_scores_and_with_dropout(place):
    edge_index, draw = skewed(place=place), partial(leaf, place=place)
    graph, x = from_edge_index(edge_index, size=SIZE), draw(SOURCES, 2, 4)
    sources, targets = ((draw(nodes, 2, ties=True).detach() + 4096).requires_grad_() for nodes in SIZE)
    assert_alike(graph.attention, partial(attended, edge_index), x, sources, targets)

    def dropped(x, sources, targets):
        torch.manual_seed(1)
        kept = torch.nn.functional.dropout(torch.ones(500, 2, device=place))
        scores = torch.nn.functional.leaky_relu(sources[edge_index[0]] + targets[edge_index[1]], -0.5)
        return scattered(edge_index, x, utils.softmax(scores, edge_index[1], num_nodes=TARGETS) * kept)

    inputs = x, draw(SOURCES, 2), draw(TARGETS, 2)
    torch.manual_seed(1)
    assert_alike(partial(graph.attention, negative_slope=-0.5, dropout=0.5), dropped, *inputs)


def test_attention_keeps_nothing_for_each_edge(place):
    graph, sizes = from_edge_index(skewed(place=place), size=SIZE), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: (sizes.append(each.numel()), each)[1], lambda each: each
    ):
        graph.attention(leaf(SOURCES, 2, 4, place=place), *(leaf(nodes, 2, place=place) for nodes in SIZE))
    assert max(sizes) == TARGETS * 2 * 4 < graph.nnz


def test_second_derivatives_are_right_or_refused():
    graph, draw = from_edge_index(skewed(5, 6, 12), size=(5, 6)), partial(leaf, dtype=torch.float64)
    check = partial(torch.autograd.gradgradcheck, fast_mode=True)
    assert check(partial(graph.T, reduce="mean"), (draw(6, 2, 3), draw(12, 2)))
    assert check(graph.sddmm, (draw(6, 3), draw(5, 3)))
    assert check(graph.edge_softmax, draw(12, 2))
    x = draw(5, 3)
    for y in (graph(x, reduce="max"), graph.attention(x, draw(5), draw(6))):
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        with pytest.raises(gsparse.Error, match="differentiated again"):
            gradient.sum().backward()


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_matrix_of_any_origin_takes_the_same_calls(reduce):
    entries = scipy.sparse.random_array((TARGETS, SOURCES), density=0.2, format="csc", rng=0).tocoo()
    matrix, edge_index = SparseMatrix(entries), torch.tensor([entries.col.tolist(), entries.row.tolist()])
    x, own = leaf(SOURCES, 2, 3), torch.tensor(entries.data)
    assert_alike(partial(matrix, reduce=reduce), partial(scattered, edge_index, values=own, reduce=reduce), x)
    for values in (leaf(matrix.nnz), leaf(matrix.nnz, 2)):
        reference = partial(scattered, edge_index, reduce=reduce)
        assert_alike(partial(matrix, order="given", reduce=reduce), reference, x, values)
        reference = partial(scattered, matrix.T.edge_index, reduce=reduce, targets=SOURCES)
        assert_alike(partial(matrix.T, order="csr", reduce=reduce), reference, leaf(TARGETS, 2, 3), values)
    with pytest.raises(gsparse.Error, match='pass order="csr"'):
        matrix.edge_softmax(leaf(matrix.nnz))
    rows, columns = matrix.indices
    assert_alike(partial(matrix.sddmm, order="csr"), lambda a, b: (a[rows] * b[columns]).sum(2), leaf(TARGETS, 2, 3), x)


def test_a_mean_in_half_precision_does_not_overflow():
    x = torch.full((100, 1), 1000.0).half()
    assert SparseMatrix(torch.ones(1, 100).half())(x, reduce="mean").tolist() == [[1000]]


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fixed_graph_takes_the_tuned_product(where, reduce, monkeypatch):
    edge_index, own = skewed(place=where), torch.randn(500, device=where)
    graph, expected = from_edge_index(edge_index, own, SIZE, fixed=True), own.clone()
    own.zero_()
    monkeypatch.setattr(graph._held, "backend", None)
    x, reference = leaf(SOURCES, 4, place=where), partial(scattered, edge_index, reduce=reduce)
    assert_alike(partial(graph, reduce=reduce), partial(reference, values=expected), x)
    assert_alike(partial(graph, reduce=reduce), reference, x, leaf(500, place=where))
    reference = partial(scattered, edge_index.flip(0), values=expected, reduce=reduce, targets=SOURCES)
    assert_alike(partial(graph.T, reduce=reduce), reference, leaf(TARGETS, 4, place=where))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_a_graph_is_moved_copied_and_sees_the_changes_of_a_parameter(fixed, trained):
    edge_index, values, x = skewed(), torch.nn.Parameter(torch.randn(500), trained), torch.randn(SOURCES, 3).double()
    graph = from_edge_index(edge_index, values, tuple(torch.tensor(SIZE)), fixed=fixed).double()
    expected = scattered(edge_index, x, 2 * values.detach())
    values.data *= 2
    edge_index.zero_()
    assert (graph.state_dict(), graph.values.dtype) == ({}, torch.float64)
    for each in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        torch.testing.assert_close(each(x), expected)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_compiled_graph(where):
    edge_index = skewed(place=where)
    graph = from_edge_index(edge_index, size=SIZE)

    def model(x, sources, targets):
        y = graph.attention(x, sources, targets) + graph(x, reduce="max")
        return graph(x, graph.edge_softmax(graph.sddmm(y, x)), reduce="mean")

    inputs = [leaf(*shape, place=where) for shape in [(SOURCES, 2, 4), (SOURCES, 2), (TARGETS, 2)]]
    assert_alike(torch.compile(model, fullgraph=True, backend="aot_eager"), model, *inputs)


@pytest.mark.usefixtures("emulated")
def test_a_new_graph_needs_no_new_kernel():
    def step(nodes, edges, width):
        from_edge_index(skewed(nodes, nodes, edges), size=nodes)(leaf(nodes, width), reduce="mean").sum().backward()

    step(20, 100, 4)
    rendered = launch._source.cache_info().currsize
    step(50, 333, 24)
    assert launch._source.cache_info().currsize == rendered


@pytest.mark.parametrize("where", ["The sum of", "The greatest or least"])
def test_a_kernel_is_checked_before_its_first_use(faulty, device, where, request):
    if device.emulated:
        request.getfixturevalue("emulated")
    for forget in (kernels.kernels_on.cache_clear, launch._launcher.cache_clear):
        forget()
        request.addfinalizer(forget)
    place = "cpu" if device.emulated else "cuda"
    graph, x = from_edge_index(skewed(place=place), size=SIZE), torch.ones(SOURCES, 4, device=place)
    faulty.set(does_nothing, where)
    with pytest.raises(gsparse.Error, match=r"graph kernel.*small test input"):
        graph(x) + graph(x, reduce="max")


EDGES = torch.tensor([[0, 1, 2], [1, 1, 0]])


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda _: from_edge_index(EDGES, size=2), "from 0 to 1, but it holds 2"),
        (lambda _: from_edge_index(EDGES, size=(3, 1)), "targets from 0 to 0, but it holds 1"),
        (lambda _: from_edge_index(EDGES, size=(2, 5)), "sources from 0 to 1.*holds 2"),
        (lambda _: from_edge_index(EDGES - 1), "holds -1"),
        (lambda _: from_edge_index(EDGES + 2**32, size=3), "holds 4294967296"),
        (lambda _: from_edge_index(EDGES + 2**32), "past the limit"),
        (lambda _: from_edge_index(EDGES, size=0), "has edges"),
        (lambda _: from_edge_index(EDGES, size=(3, None)), "size must be"),
        (lambda _: from_edge_index(EDGES.T), r"\(2, edges\), not torch.int64 in \(3, 2\)"),
        (lambda _: from_edge_index(EDGES.float()), "must hold integers"),
        (lambda _: from_edge_index(EDGES.numpy()), "not ndarray"),
        (lambda _: from_edge_index(EDGES, torch.ones(2)), r"shape \(3,\) or \(3, heads\)"),
        (lambda a: a(torch.ones(2, 4)), r"x must be .* \(3, width\)"),
        (lambda a: a(torch.ones(3, 4).long()), "not torch.int64"),
        (lambda a: a(torch.ones(3, 4), torch.ones(3, 2)), r"values must be .* \(3,\), not \(3, 2\)"),
        (lambda a: a(torch.ones(3, 4, 1), torch.ones(3, 2)), r"\(3, 4\), not \(3, 2\)"),
        (lambda a: a(torch.ones(3), torch.ones(3), order="csr"), "order of its edges"),
        (lambda a: a(torch.ones(3), reduce="mul"), "unknown reduce"),
        (lambda a: a.sddmm(torch.ones(3, 2), torch.ones(3, 4)), r"right must be .* \(3, 2\)"),
        (lambda a: a.sddmm(torch.ones(3, 2), torch.ones(3, 2).half()), "right is torch.float16"),
        (lambda a: a.edge_softmax(torch.ones(4)), "scores must be"),
        (lambda a: a.attention(torch.ones(3, 2), torch.ones(3), None), "target_scores must be a tensor"),
        (lambda a: a.attention(torch.ones(3, 2), torch.ones(3), torch.ones(3), dropout=2), "probability"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(gsparse.Error, match=cause):
        mistake(from_edge_index(EDGES))
