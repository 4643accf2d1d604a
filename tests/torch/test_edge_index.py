"""PyTorch Geometric's graphs, and other tensors whose elements are not their matrix."""

import numpy as np
import pytest
import torch

import gsparse
from gsparse.torch import SparseMatrix

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
EDGES = [[2, 0, 2, 1, 0], [1, 3, 1, 0, 2]]  # One edge is repeated.


@pytest.fixture(params=[(None, None), (5, 6)], ids=["inferred size", "stated size"])
def graph(request):
    geometric = pytest.importorskip("torch_geometric")
    return geometric.EdgeIndex(torch.tensor(EDGES, dtype=torch.int32), sparse_size=request.param)


def dense_of(graph, weights=None):
    return type(graph)(graph.as_tensor().long(), sparse_size=graph.get_sparse_size()).to_sparse_coo(weights).to_dense()


def test_an_operator_is_the_graph_and_takes_a_weight_for_each_edge(graph):
    op, weights = gsparse.compile(graph, device="emulator"), torch.arange(1.0, 6)
    x = torch.arange(1.0, op.shape[1] + 1)
    assert torch.equal(op @ x, dense_of(graph) @ x)
    with pytest.raises(gsparse.Error, match="ambiguous"):
        op.update_values(weights)
    op.update_values(weights, order="given")
    assert torch.equal(op @ x, dense_of(graph, weights) @ x)


def test_a_sparse_matrix_trains_as_the_graphs_own_product_does(graph):
    sparse, weights = SparseMatrix(graph), torch.randn(5, requires_grad=True)
    x = torch.randn(sparse.shape[1], 3)
    own = type(graph)(graph.as_tensor().long(), sparse_size=graph.sparse_size())
    by_row, order = own.sort_by("row")
    actual, expected = sparse(x, weights, order="given"), by_row.matmul(x, weights[order])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), weights)[0] for y in (actual, expected)))
    torch.testing.assert_close(sparse @ x, by_row.matmul(x))


def test_a_sparse_product_counts_the_paths_of_two_edges(graph):
    dense = dense_of(graph)
    assert torch.equal(gsparse.spgemm(graph, graph.flip(0), device="emulator").to_dense(), dense @ dense.T)


def test_a_graph_is_no_dense_operand(graph):
    with pytest.raises(gsparse.Error, match="not sparse ones"):
        gsparse.compile(np.eye(2), device="emulator") @ graph


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_only_a_subclass_that_holds_plain_floats_is_read_as_dense():
    class Tagged(torch.Tensor):
        pass

    eye = torch.eye(2)
    assert SparseMatrix(eye.as_subclass(Tagged)).values.tolist() == [1, 1]
    for tensor in (eye.byte().as_subclass(Tagged), torch.masked.masked_tensor(eye, eye > 0)):
        with pytest.raises(gsparse.Error, match="may not be its values"):
            gsparse.compile(tensor, device="emulator")
