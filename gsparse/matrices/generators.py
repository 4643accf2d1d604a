"""Matrices made from a definition or a seed. The same arguments always give the same matrix.

`mesh`, `communities`, `kkt` and `pruned` imitate the matrices of applications, and the cost model is trained on them.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from gsparse.core.errors import InputError
from gsparse.matrices.convert import from_entries
from gsparse.matrices.limits import FRACTIONS, MAX_DECLARED_SIDE, SEEDS, Between, check_declared_size
from gsparse.matrices.pruning import dense_weights, pruning_mask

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
    """Return a grid in which a node meets those one step away along at most `axes` axes, in blocks of `unknowns`.

    A share `kept` of the edges stays, and a node's number moves by up to `scatter` from its place in the grid.
    """
    nodes, origin = side**dimensions, (0,) * dimensions
    steps = [s for s in itertools.product((-1, 0, 1), repeat=dimensions) if s > origin and np.count_nonzero(s) <= axes]
    check_declared_size((nodes * unknowns,) * 2, nodes * (2 * len(steps) + 1) * unknowns**2)
    random = np.random.default_rng(seed)
    grid = _shuffle_locally(nodes, scatter, random).reshape((side,) * dimensions)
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
    """Return an undirected graph with power-law degrees, in communities of `size` adjacent nodes.

    A share `inside` of the edges stays within a community. A node's number then moves by up to `scatter`. Repeated
    edges are merged.
    """
    edges = round(nodes * min(mean_length, nodes) / 2)
    check_declared_size((nodes, nodes), 2 * edges)
    random = np.random.default_rng(seed)
    starts = np.append(0, np.minimum(1 + random.pareto(exponent - 1, nodes), nodes).cumsum())

    def drawn(low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
        """Draw nodes between these points of a line on which each node takes up its weight."""
        return np.searchsorted(starts[1:-1], random.uniform(low, high, edges), side="right")

    sources = np.sort(drawn(0.0, starts[-1]))
    first, stays = sources - sources % size, random.random(edges) < inside
    targets = drawn(starts[np.where(stays, first, 0)], starts[np.where(stays, np.minimum(first + size, nodes), nodes)])
    numbers = _shuffle_locally(nodes, scatter, random)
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
    """Return the matrix [I C^T; C 0] of an optimisation problem.

    Each constraint draws `length` of `reach` adjacent variables. `dense_rows` more constraints each hold a share
    `dense_share` of all variables.
    """
    size, dense_length = variables + constraints + dense_rows, round(dense_share * variables)
    check_declared_size((size, size), variables + 2 * (constraints * length + dense_rows * dense_length))
    random = np.random.default_rng(seed)
    firsts = np.arange(constraints)[:, None] * variables // constraints
    local = (firsts + random.integers(reach, size=(constraints, length))) % variables
    dense = [random.choice(variables, dense_length, replace=False) for _ in range(dense_rows)]
    rows = np.repeat(np.arange(size), np.repeat([1, length, dense_length], [variables, constraints, dense_rows]))
    return _symmetric(size, rows, np.concatenate([np.arange(variables), local.ravel(), *dense]))


def pruned(rows: Side, cols: Side, sparsity: Share, block: Side = 1, seed: Seed = 0) -> csr_array:
    """Return a layer's weights without the square blocks of least magnitude."""
    check_declared_size((rows, cols), rows * cols)
    weights = dense_weights(rows, cols, seed)
    return csr_array(np.where(pruning_mask(weights, f"block_{block}x{block}", sparsity), weights, np.float64(0)))


def _ones_at(shape: tuple[int, int], rows: np.ndarray, cols: np.ndarray) -> csr_array:
    """Return a matrix with a 1 at each of these positions, however often it is listed."""
    matrix = from_entries(shape, rows, cols, np.ones(len(rows)))
    matrix.data[:] = 1
    return matrix


def _symmetric(size: int, rows: np.ndarray, cols: np.ndarray) -> csr_array:
    return _ones_at((size, size), np.append(rows, cols), np.append(cols, rows))


def _shuffle_locally(count: int, distance: int, random: np.random.Generator) -> np.ndarray:
    """Return the numbers below `count`, each less than `distance` from its place."""
    return np.argsort(np.arange(count) + distance * random.random(count)).astype(np.int32)


def mycielskian(order: Annotated[int, Between(2, 19)]) -> csr_array:
    """Return the triangle-free graph that needs `order` colours: the collection's Mycielski/mycielskian<order>."""
    graph = csr_array([[0.0, 1.0], [1.0, 0.0]])
    for _ in range(order - 2):
        nodes = graph.shape[0]
        hub = csr_array(np.ones((1, nodes)))
        blocks = [
            [graph, graph, csr_array((nodes, 1))],
            [graph, csr_array((nodes, nodes)), hub.T.tocsr()],
            [csr_array((1, nodes)), hub, csr_array((1, 1))],
        ]
        graph = scipy.sparse.block_array(blocks, format="csr")  # All blocks are CSR, so SciPy only concatenates.
    return graph


def trefethen(size: Side) -> csr_array:
    """Return JGD_Trefethen/Trefethen_<size>: primes on the diagonal, and ones at a power of two from it."""
    distances = [1 << power for power in range((size - 1).bit_length())]
    check_declared_size((size, size), size + 2 * sum(size - distance for distance in distances))
    offsets = [0, *distances, *(-distance for distance in distances)]
    diagonals = [_primes(size), *(np.ones(size - abs(offset)) for offset in offsets[1:])]
    return scipy.sparse.diags_array(diagonals, offsets=offsets, format="csr", dtype=np.float64).sorted_indices()


def bibd(points: Annotated[int, Between(2, 2**14)], block: Annotated[int, Between(2, 2**14)]) -> csr_array:
    """Return JGD_BIBD/bibd_<points>_<block>: which pairs of points (rows) lie in which subsets of `block` points."""
    if block > points:
        raise InputError(f"a block of {block} points cannot be chosen from {points}")
    shape = math.comb(points, 2), math.comb(points, block)
    if shape[1] > MAX_DECLARED_SIDE:
        raise InputError(f"the number of subsets is past the limit of {MAX_DECLARED_SIDE} columns")
    check_declared_size(shape, shape[1] * math.comb(block, 2))
    subsets = np.fromiter(itertools.combinations(range(points), block), (np.int32, block), shape[1])
    low, high = (subsets[:, member] for member in np.triu_indices(block, 1))
    pairs = low * (2 * points - low - 1) // 2 + high - low - 1  # This is a pair's place in dictionary order.
    return _ones_at(shape, pairs.ravel(), np.repeat(np.arange(shape[1], dtype=np.int32), pairs.shape[1]))


def stencil27(side: Side) -> csr_array:
    """Return the 27-point Laplacian on a cubic grid: 26 on the diagonal, and -1 for each neighbour."""
    nodes = side**3
    check_declared_size((nodes, nodes), (3 * side - 2) ** 3)
    steps = np.array(list(itertools.product((-1, 0, 1), repeat=3)), np.int32)
    moved = np.arange(side)[:, None, None] + steps
    x, y, z = np.moveaxis((moved >= 0) & (moved < side), 2, 0)
    inside = (x[:, None, None] & y[:, None] & z).reshape(nodes, 27)
    neighbours = np.arange(nodes, dtype=np.int32)[:, None] + steps @ np.array([side**2, side, 1], np.int32)
    weights = np.broadcast_to(np.where(steps.any(axis=1), -1.0, 26.0), inside.shape)
    indptr = np.concatenate([[0], inside.sum(axis=1).cumsum()]).astype(np.int32)
    return csr_array((weights[inside], neighbours[inside], indptr), shape=(nodes, nodes))


def rmat(scale: Annotated[int, Between(0, 28)], edges_per_node: Side = 16, seed: Seed = 0) -> csr_array:
    """Return a directed R-MAT graph on 2^scale shuffled nodes, with Graph500's odds. Repeated edges are merged."""
    nodes, edges = 2**scale, 2**scale * edges_per_node
    check_declared_size((nodes, nodes), edges)
    random = np.random.default_rng(seed)
    sources, targets = np.zeros((2, edges), np.int32)
    for _ in range(scale):
        draw = random.random(edges, np.float32)  # The quadrants' odds are 0.57, 0.19, 0.19 and 0.05.
        lower = draw >= 0.76
        right = (draw >= 0.57) ^ lower ^ (draw >= 0.95)
        for ends, bit in ((sources, lower), (targets, right)):
            ends <<= 1
            ends |= bit
    shuffled = random.permutation(nodes).astype(np.int32)
    return _ones_at((nodes, nodes), shuffled[sources], shuffled[targets])


def uniform(rows: Side, cols: Side, density: Share, seed: Seed = 0) -> csr_array:
    """Return random values at a share `density` of the positions, all equally likely."""
    nnz = round(rows * cols * density)
    check_declared_size((rows, cols), nnz)
    random = np.random.default_rng(seed)
    positions = random.choice(rows * cols, nnz, replace=False, shuffle=False)
    return _with_random_values(_ones_at((rows, cols), *np.divmod(positions, cols)), random)


def power_law(rows: Side, cols: Side, mean_length: Length = 8, exponent: Exponent = 2.1, seed: Seed = 0) -> csr_array:
    """Return rows whose length k has odds of about k^-exponent, in random columns. Repeated draws are merged."""
    check_declared_size((rows, cols), round(rows * min(mean_length, cols)))
    random = np.random.default_rng(seed)
    shares = 1 + random.pareto(exponent - 1, rows)
    lengths = np.minimum(shares * (mean_length / shares.mean()) + random.random(rows), cols).astype(np.int64)
    owners = np.repeat(np.arange(rows, dtype=np.int32), lengths)
    return _with_random_values(_ones_at((rows, cols), owners, random.integers(cols, size=len(owners))), random)


def banded(size: Side, bandwidth: Annotated[int, Between(0, MAX_DECLARED_SIDE)], seed: Seed = 0) -> csr_array:
    """Return random values on the diagonal, and on `bandwidth` diagonals to either side of it."""
    reach = min(bandwidth, size - 1)
    check_declared_size((size, size), size * (2 * reach + 1) - reach * (reach + 1))
    cols = np.arange(size, dtype=np.int32)[:, None] + np.arange(-reach, reach + 1, dtype=np.int32)
    inside = (cols >= 0) & (cols < size)
    return _with_random_values(_ones_at((size, size), inside.nonzero()[0], cols[inside]), np.random.default_rng(seed))


def arrow(size: Side, seed: Seed = 0) -> csr_array:
    """Return random values on the diagonal, the first column and the first row, which holds a third of them."""
    nodes, first = np.arange(size, dtype=np.int32), np.zeros(size, np.int32)
    pattern = _ones_at((size, size), np.concatenate([first, nodes, nodes]), np.concatenate([nodes, first, nodes]))
    return _with_random_values(pattern, np.random.default_rng(seed))


GENERATORS: dict[str, Callable[..., csr_array]] = {
    generator.__name__: generator
    for generator in (
        *(mycielskian, trefethen, bibd, stencil27),
        *(rmat, uniform, power_law, banded, arrow),
        *(mesh, communities, kkt, pruned),
    )
}


def generate(name: str, /, **arguments: Any) -> csr_array:
    """Run the generator called `name` with arguments that a user has typed."""
    arguments = checked_arguments(name, arguments)
    try:
        return GENERATORS[name](**arguments)
    except InputError as error:
        raise InputError(f"generator {name}: {error}") from None
    except MemoryError:
        raise InputError(f"generator {name}: the matrix does not fit in memory") from None


def checked_arguments(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments as plain numbers, or raise InputError unless the generator called `name` takes them."""
    if not isinstance(name, str) or name not in GENERATORS:
        raise InputError(f"unknown generator {name!r}; choose from {', '.join(GENERATORS)}")
    parameters = inspect.signature(GENERATORS[name]).parameters
    if unknown := [key for key in arguments if key not in parameters]:
        raise InputError(f"generator {name} has no argument {unknown[0]!r}; it takes {', '.join(parameters)}")
    if missing := [key for key, each in parameters.items() if each.default is each.empty and key not in arguments]:
        raise InputError(f"generator {name} needs {' and '.join(missing)}")
    return {
        key: parameters[key].annotation.__metadata__[0].checked(f"generator {name}: {key}", value)
        for key, value in arguments.items()
    }


def _with_random_values(pattern: csr_array, random: np.random.Generator) -> csr_array:
    pattern.data = random.uniform(-1, 1, pattern.nnz)
    return pattern


def _primes(count: int) -> np.ndarray:
    bound = max(12, int(count * math.log(count * math.log(count + 1))) + 2)  # This is Rosser's bound on the last prime.
    is_prime = np.ones(bound, bool)
    is_prime[:2] = False
    for factor in range(2, math.isqrt(bound) + 1):
        if is_prime[factor]:
            is_prime[factor * factor :: factor] = False
    return np.flatnonzero(is_prime)[:count]
