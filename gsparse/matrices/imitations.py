"""Seeded patterns that imitate the matrices of applications. The cost model is trained on them."""

import itertools
from typing import Annotated

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from gsparse.matrices.assembly import from_entries
from gsparse.matrices.bounds import FRACTIONS, SEEDS, Between
from gsparse.matrices.limits import MAX_DECLARED_SIDE, check_declared_size
from gsparse.matrices.pruning import mask_of
from gsparse.matrices.weights import dense_weights

Side = Annotated[int, Between(1, MAX_DECLARED_SIDE)]
Seed = Annotated[int, SEEDS]
Share = Annotated[float, FRACTIONS]
Length = Annotated[float, Between(0.0, MAX_DECLARED_SIDE)]
Exponent = Annotated[float, Between(1.1, 10.0)]


def mesh(
    side: Side,
    dimensions: Annotated[int, Between(1, 3)] = 3,
    axes: Annotated[int, Between(1, 3)] = 1,
    unknowns: Annotated[int, Between(1, 64)] = 1,
    kept: Share = 1.0,
    scatter: Side = 1,
    seed: Seed = 0,
) -> csr_array:
    """A grid whose nodes meet those that lie one step away along at most `axes` axes, in blocks of `unknowns`.

    A share `kept` of the edges stays, and a node's number moves by up to `scatter` from its place in the grid.
    """
    nodes, origin = side**dimensions, (0,) * dimensions
    steps = [s for s in itertools.product((-1, 0, 1), repeat=dimensions) if s > origin and np.count_nonzero(s) <= axes]
    check_declared_size((nodes * unknowns,) * 2, nodes * (2 * len(steps) + 1) * unknowns**2)
    random = np.random.default_rng(seed)
    grid = _scattered(nodes, scatter, random).reshape((side,) * dimensions)
    ends = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}
    sources, targets = (
        np.concatenate([grid[tuple(ends[sign * move] for move in step)].ravel() for step in steps]) for sign in (1, -1)
    )
    stays = random.random(len(sources), np.float32) < kept
    graph = _symmetric(nodes, np.append(sources[stays], grid), np.append(targets[stays], grid))
    blocks = np.ones((graph.nnz, unknowns, unknowns))
    return scipy.sparse.bsr_array((blocks, graph.indices, graph.indptr), shape=(nodes * unknowns,) * 2).tocsr()


def communities(
    nodes: Side,
    size: Side,
    mean_length: Length = 8,
    inside: Share = 0.8,
    exponent: Exponent = 2.5,
    scatter: Side = 1,
    seed: Seed = 0,
) -> csr_array:
    """An undirected graph with power-law degrees, a share `inside` of whose edges stay among `size` adjacent nodes.

    A node's number then moves by up to `scatter`. Repeated edges are merged.
    """
    edges = round(nodes * min(mean_length, nodes) / 2)
    check_declared_size((nodes, nodes), 2 * edges)
    random = np.random.default_rng(seed)
    starts = np.append(0, np.minimum(1 + random.pareto(exponent - 1, nodes), nodes).cumsum())

    def drawn(low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
        """Nodes between these points of the line on which each takes up its weight."""
        return np.searchsorted(starts[1:-1], random.uniform(low, high, edges), side="right")

    sources = np.sort(drawn(0.0, starts[-1]))
    first, stays = sources - sources % size, random.random(edges) < inside
    targets = drawn(starts[np.where(stays, first, 0)], starts[np.where(stays, np.minimum(first + size, nodes), nodes)])
    numbers = _scattered(nodes, scatter, random)
    return _symmetric(nodes, numbers[sources], numbers[targets])


def kkt(
    variables: Side,
    constraints: Side,
    length: Side = 4,
    reach: Side = 64,
    dense_rows: Annotated[int, Between(0, MAX_DECLARED_SIDE)] = 0,
    dense_share: Share = 0.5,
    seed: Seed = 0,
) -> csr_array:
    """[I C^T; C 0]. A constraint draws `length` of `reach` adjacent variables; `dense_rows` more hold `dense_share`."""
    size, dense_length = variables + constraints + dense_rows, round(dense_share * variables)
    check_declared_size((size, size), variables + 2 * (constraints * length + dense_rows * dense_length))
    random = np.random.default_rng(seed)
    firsts = np.arange(constraints)[:, None] * variables // constraints
    local = (firsts + random.integers(reach, size=(constraints, length))) % variables
    dense = [random.choice(variables, dense_length, replace=False) for _ in range(dense_rows)]
    rows = np.repeat(np.arange(size), np.repeat([1, length, dense_length], [variables, constraints, dense_rows]))
    return _symmetric(size, rows, np.concatenate([np.arange(variables), local.ravel(), *dense]))


def pruned(rows: Side, cols: Side, sparsity: Share, block: Side = 1, seed: Seed = 0) -> csr_array:
    """A layer's weights, of which the square blocks of least magnitude are removed."""
    check_declared_size((rows, cols), rows * cols)
    weights = dense_weights(rows, cols, seed)
    return csr_array(np.where(mask_of(weights, f"block_{block}x{block}", sparsity), weights, np.float64(0)))


def pattern_of(shape: tuple[int, int], rows: np.ndarray, cols: np.ndarray) -> csr_array:
    """Ones at these positions, however often each is named."""
    matrix = from_entries(shape, rows, cols, np.ones(len(rows)))
    matrix.data[:] = 1
    return matrix


def _symmetric(size: int, rows: np.ndarray, cols: np.ndarray) -> csr_array:
    return pattern_of((size, size), np.append(rows, cols), np.append(cols, rows))


def _scattered(count: int, distance: int, random: np.random.Generator) -> np.ndarray:
    """The numbers below `count`, each less than `distance` from its place."""
    return np.argsort(np.arange(count) + distance * random.random(count)).astype(np.int32)
