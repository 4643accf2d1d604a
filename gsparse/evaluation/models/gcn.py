"""Full-batch epochs of a two-layer GCN, which differ only in who multiplies by the graph."""

import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.config import load_suite
from gsparse.evaluation.models import memory, timing
from gsparse.matrices import sources
from gsparse.torch import SparseMatrix

# The collection suite's graphs from GNN research, and then its road, social, web and R-MAT graphs.
GRAPHS = (
    *("cora", "pubmed", "amazon_computers", "coauthor_physics", "blogcatalog", "tolokers"),
    *("usroads", "soc-Slashdot0902", "cnr-2000", "rmat20"),
)
HIDDEN = (16, 32, 64, 128)
KEY = ("graph", "hidden", "contender")
FEATURES, CLASSES = 128, 16
EPOCHS, REPEATS = 10, 5
TOLERANCE = 1e-4  # of the largest element

Propagate = Callable[[Tensor], Tensor]


def graph_named(name: str) -> sources.Source:
    """One of GRAPHS, a file or a SuiteSparse name."""
    if name not in GRAPHS:
        return sources.parse_source(name)
    suite = load_suite("collection")
    for source in sources.expand(
        {"suitesparse": suite.suitesparse, "data": suite.data, "generators": suite.generators}
    ):
        if source.name == name:
            return source
    raise InputError(f"the graph {name} cannot be downloaded; set GSPARSE_DATA to a folder whose matrices/ holds it")


def normalised(name: str, graph: csr_array) -> csr_array:
    """With self-loops, and each edge divided by the root of its ends' degrees. Directed graphs stay directed."""
    if graph.shape[0] != graph.shape[1]:
        raise InputError(f"{name}: a graph's matrix is square, but this is {graph.shape[0]} x {graph.shape[1]}")
    edges = (abs(graph) + scipy.sparse.eye_array(graph.shape[0]) != 0).astype(np.float32)
    left, right = (scipy.sparse.diags_array(edges.sum(axis=axis) ** -0.5) for axis in (1, 0))
    return csr_array(left @ edges @ right).sorted_indices()


class _TorchProduct(torch.autograd.Function):
    """torch.sparse at its best: its own backward pass would transpose the matrix at every step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        return ctx.transpose @ gradient, None, None


def _torch_sparse(graph: csr_array, place: torch.device) -> Propagate:
    def tensor(matrix: csr_array) -> Tensor:
        arrays = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data
        with warnings.catch_warnings(action="ignore"):  # that CSR tensors are in beta
            return torch.sparse_csr_tensor(*map(torch.from_numpy, arrays), matrix.shape).to(place)

    matrix, transpose = tensor(graph), tensor(graph.T.tocsr())
    return lambda x: _TorchProduct.apply(x, matrix, transpose)


def _pyg(graph: csr_array, place: torch.device) -> Propagate:
    """GCNConv's message passing. Given a sparse tensor instead of edges, it would call torch.sparse."""
    from torch_geometric.nn import SimpleConv

    entries, layer = graph.tocoo(), SimpleConv()
    edges = torch.from_numpy(np.stack([entries.col, entries.row])).to(place, torch.int64)
    weights = torch.from_numpy(entries.data).to(place)
    return lambda x: layer(x, edges, weights)


CONTENDERS: dict[str, Callable[[csr_array, torch.device], Propagate]] = {
    "gsparse": lambda graph, place: SparseMatrix(graph, device=place),
    "torch.sparse": _torch_sparse,
    "pyg": _pyg,
}


def rows(graphs: Sequence[sources.Source], sizes: Sequence[int], place: torch.device) -> Iterator[dict[str, Any]]:
    for source in graphs:
        graph = normalised(source.name, sources.load(source))
        facts = {"nodes": graph.shape[0], "edges": graph.nnz, "gpu": timing.name_of(place)}
        for hidden, contender in product(sizes, CONTENDERS):
            memory.release(place)
            try:
                epoch_us, status = _measured(CONTENDERS[contender](graph, place), graph, hidden, place)
            except ModuleNotFoundError as error:
                epoch_us, status = "", f"{error.name} is not installed"
            except torch.OutOfMemoryError:
                epoch_us, status = "", "out of memory"
            key = dict(zip(KEY, (source.name, hidden, contender), strict=True))
            yield key | {"epoch_us": epoch_us, "status": status} | facts


def _measured(propagate: Propagate, graph: csr_array, hidden: int, place: torch.device) -> tuple[str, str]:
    if not all(_is_right(propagate, graph, width, place) for width in {hidden, CLASSES}):
        return "", "wrong"
    torch.manual_seed(0)
    features = torch.randn(graph.shape[0], FEATURES, device=place)
    labels = torch.randint(CLASSES, (graph.shape[0], 1), device=place)
    layers = nn.ModuleList([nn.Linear(FEATURES, hidden), nn.Linear(hidden, CLASSES)]).to(place)
    optimizer = torch.optim.Adam(layers.parameters(), 0.01, fused=True, capturable=place.type == "cuda")
    loss = torch.zeros((), device=place)

    def epoch() -> None:
        optimizer.zero_grad()
        scores = propagate(layers[1](propagate(layers[0](features)).relu()))
        # Cross-entropy, spelt out: nll_loss adds up in one block, which would hide the products on a large graph.
        current = -scores.log_softmax(1).gather(1, labels).mean()
        current.backward()
        optimizer.step()
        loss.copy_(current.detach())

    step = timing.replayable(epoch, place)
    before = float(loss)
    time_us = 1e6 / EPOCHS * statistics.median(timing.seconds(step, place, EPOCHS) for _ in range(REPEATS))
    return (f"{time_us:.1f}", "verified") if float(loss) < before else ("", "the loss did not fall")


def _is_right(propagate: Propagate, graph: csr_array, width: int, place: torch.device) -> bool:
    """Whether the product and its gradient match SciPy's in float64, along a random mix of the columns."""
    x, upstream = torch.randn(2, graph.shape[0], width, device=place).unbind()
    x, mix = x.clone().requires_grad_(), torch.randn(width, dtype=torch.float64, device=place)
    y = propagate(x)
    results = y, *torch.autograd.grad(y, x, upstream)
    y, gradient, x, upstream = ((each.detach().double() @ mix).cpu().numpy() for each in (*results, x, upstream))
    pairs = (y, graph @ x), (gradient, graph.T @ upstream)
    return all(abs(actual - expected).max() <= TOLERANCE * abs(expected).max() for actual, expected in pairs)
