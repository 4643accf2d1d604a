import re

import numpy as np
import pytest
import scipy.sparse

from gsparse.core.errors import InputError
from gsparse.matrices.generators import GENERATORS, generate
from gsparse.matrices.reading import read
from gsparse.matrices.suitesparse import parse_index

ARGUMENTS = {
    "mycielskian": {"order": 5},
    "trefethen": {"size": 20},
    "bibd": {"points": 7, "block": 3},
    "stencil27": {"side": 3},
    "rmat": {"scale": 6, "seed": 1},
    "uniform": {"rows": 30, "cols": 20, "density": 0.2, "seed": 1},
    "power_law": {"rows": 50, "cols": 40, "seed": 1},
    "banded": {"size": 9, "bandwidth": 2, "seed": 1},
    "arrow": {"size": 9, "seed": 1},
    "mesh": {"side": 4, "unknowns": 2, "kept": 0.7, "scatter": 5, "seed": 1},
    "communities": {"nodes": 50, "size": 7, "seed": 1},
    "kkt": {"variables": 30, "constraints": 20, "dense_rows": 2, "seed": 1},
    "pruned": {"rows": 20, "cols": 30, "sparsity": 0.7, "seed": 1},
}
EXAMPLES = {
    "mycielskian8.mtx": ("mycielskian", {"order": 8}),
    "Trefethen_200.mtx": ("trefethen", {"size": 200}),
    "bibd_9_5.mtx": ("bibd", {"points": 9, "block": 5}),
    "stencil27_6.mtx": ("stencil27", {"side": 6}),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_results_are_canonical_and_depend_on_the_seed_alone(name):
    arguments = ARGUMENTS[name]
    A = generate(name, **arguments)
    assert isinstance(A, scipy.sparse.csr_array)
    assert scipy.sparse.csr_array((A.data, A.indices, A.indptr), A.shape).has_canonical_format
    assert (generate(name, **arguments) != A).nnz == 0
    if "seed" in arguments:
        assert (generate(name, **arguments | {"seed": 2}) != A).nnz > 0


def test_the_fourth_mycielskian_is_the_triangle_free_grotzsch_graph():
    A = generate("mycielskian", order=4).toarray()
    assert np.array_equal(A, A.T)
    assert sorted(A.sum(axis=1)) == [3] * 5 + [4] * 5 + [5]
    assert np.trace(A @ A @ A) == 0


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 9])
def test_trefethen(size):
    distances = abs(np.subtract.outer(range(size), range(size)))
    expected = np.diag([2, 3, 5, 7, 11, 13, 17, 19, 23][:size]) + np.isin(distances, [1, 2, 4, 8])
    assert np.array_equal(generate("trefethen", size=size).toarray(), expected)


def test_bibd_pairs_and_subsets_are_in_dictionary_order():
    expected = [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1]]
    assert generate("bibd", points=4, block=3).toarray().tolist() == expected


@pytest.mark.parametrize("side", [1, 2, 4])
def test_stencil27(side):
    line = abs(np.subtract.outer(range(side), range(side))) <= 1
    expected = 27 * np.eye(side**3) - np.kron(line, np.kron(line, line))
    assert np.array_equal(generate("stencil27", side=side).toarray(), expected)


def test_rmat_is_skewed_shuffled_and_merged():
    A = generate("rmat", scale=12)
    assert set(A.data) == {1}
    assert 0.7 < A.nnz / (16 * 2**12) < 0.9
    for degrees in (A.sum(axis=0), A.sum(axis=1)):
        assert degrees.max() > 40 * degrees.mean()
        assert degrees.argmax() != 0


@pytest.mark.parametrize(("dimensions", "axes", "points"), [(1, 1, 3), (2, 1, 5), (2, 2, 9), (3, 1, 7), (3, 2, 19)])
def test_a_mesh_has_the_points_of_its_stencil(dimensions, axes, points):
    assert np.diff(generate("mesh", side=4, dimensions=dimensions, axes=axes).indptr).max() == points


def test_a_mesh_holds_a_block_for_each_pair_of_neighbours():
    expected = np.kron(generate("stencil27", side=3).toarray() != 0, np.ones((2, 2)))
    assert np.array_equal(generate("mesh", side=3, axes=3, unknowns=2).toarray(), expected)


def test_a_thinned_and_scattered_mesh_stays_symmetric_and_near_the_diagonal():
    A = generate("mesh", side=1000, dimensions=1, kept=0.5, scatter=20)
    assert (A != A.T).nnz == 0
    assert A.nnz == pytest.approx(2000, rel=0.05)
    assert 10 < abs(np.subtract(*A.nonzero())).max() < 40


def test_communities_keep_their_share_of_the_edges():
    rows, cols = generate("communities", nodes=20_000, size=1000, inside=0.8, exponent=5).nonzero()
    assert np.mean(rows // 1000 == cols // 1000) == pytest.approx(0.8 + 0.2 / 20, abs=0.02)


def test_a_kkt_matrix_has_an_identity_a_zero_block_and_its_dense_rows():
    A = generate("kkt", variables=40, constraints=10, length=1, dense_rows=2, dense_share=0.75).toarray()
    assert np.array_equal(A, A.T)
    assert np.array_equal(A[:40, :40], np.eye(40))
    assert not A[40:, 40:].any()
    assert A[40:].sum(axis=1).tolist() == [1] * 10 + [30] * 2


def test_pruned_weights_lose_whole_blocks():
    blocks = generate("pruned", rows=16, cols=32, sparsity=0.75, block=4).toarray().reshape(4, 4, 8, 4)
    assert sorted(np.count_nonzero(blocks, axis=(1, 3)).ravel()) == [0] * 24 + [16] * 8


def test_shapes_of_the_random_matrices():
    assert generate("uniform", rows=1e6, cols=1e6, density=1e-9).nnz == 1000
    assert generate("banded", size=5, bandwidth=1).nnz == 13
    assert generate("banded", size=5, bandwidth=50).nnz == 25
    assert np.diff(generate("arrow", size=5).indptr).tolist() == [5, 2, 2, 2, 2]
    lengths = np.diff(generate("power_law", rows=5000, cols=10**6, mean_length=10).indptr)
    assert lengths.mean() == pytest.approx(10, rel=0.05)
    assert lengths.max() > 100 * np.median(lengths)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("mycielski", {}, "unknown generator 'mycielski'; choose from mycielskian"),
        ("bibd", {"points": 5}, "needs block"),
        ("arrow", {"size": 5, "name": 1}, "no argument 'name'; it takes size, seed"),
        ("arrow", {"size": "5"}, "size must be a whole number"),
        ("arrow", {"size": 2.5}, "size must be a whole number"),
        ("arrow", {"size": True}, "size must be a whole number"),
        ("arrow", {"size": 5, "seed": -1}, "seed must be"),
        ("uniform", {"rows": 2, "cols": 2, "density": float("nan")}, "density must be"),
        ("bibd", {"points": 3, "block": 4}, "cannot be chosen"),
        ("mycielskian", {"order": 20}, "from 2 to 19"),
        ("bibd", {"points": 16000, "block": 8000}, "limit"),
        ("stencil27", {"side": 500}, "limit"),
        ("rmat", {"scale": 28}, "limit"),
        ("mesh", {"side": 400, "unknowns": 4}, "limit"),
        ("communities", {"nodes": 10**8, "size": 9, "mean_length": 100}, "limit"),
        ("kkt", {"variables": 10**8, "constraints": 1, "dense_rows": 100}, "limit"),
        ("pruned", {"rows": 10**5, "cols": 10**5, "sparsity": 0.5}, "limit"),
        ("trefethen", {"size": 10**8}, "limit"),
        ("banded", {"size": 10**6, "bandwidth": 10**5}, "limit"),
        ("uniform", {"rows": 10**6, "cols": 10**6, "density": 0.5}, "limit"),
    ],
)
def test_refusals(name, arguments, cause):
    with pytest.raises(InputError, match=cause):
        generate(name, **arguments)


def test_sizes_match_the_collections_index(data):
    members = parse_index((data / "inputs/collection/ssstats.csv").read_text())
    matches = [
        (re.fullmatch(r"(mycielskian|Trefethen|bibd)_?(\d+)_?(\d+)?", member.name), member) for member in members
    ]
    rebuilt = [(match, member) for match, member in matches if match and member.nnz < 2e6]
    assert len(rebuilt) > 30
    for match, member in rebuilt:
        A = GENERATORS[match[1].lower()](*map(int, filter(None, match.groups()[1:])))
        assert (*A.shape, A.nnz) == (member.rows, member.cols, member.nnz), member.name


def test_bibd_equals_the_collections(data):
    assert (generate("bibd", points=16, block=8) != read(data / "matrices/bibd_16_8.npz")).nnz == 0


def test_the_example_files_equal_their_generators(request):
    folder = request.config.rootpath / "matrix_example"
    assert {path.name for path in folder.glob("*.mtx")} == set(EXAMPLES)
    for file, (name, arguments) in EXAMPLES.items():
        assert np.array_equal(read(folder / file).toarray(), generate(name, **arguments).toarray()), file
