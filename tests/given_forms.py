"""One pattern in each sparse format, built from a vector of values, so that tests know where each value belongs."""

import numpy as np
import pytest
import scipy.sparse as sp

SHAPE = (6, 8)
_rng = np.random.default_rng(0)
_places = _rng.choice(48, 20, replace=False)
ROWS, COLS = np.divmod(_places, 8)
REPEATED = np.concatenate([np.arange(20), [3, 3, 11, 0]])
_by_row, _by_column = np.argsort(ROWS, kind="stable"), np.argsort(COLS * 6 + ROWS)
ROW_OFFSETS, COLUMN_OFFSETS = np.searchsorted(ROWS[_by_row], range(7)), np.searchsorted(COLS[_by_column], range(9))


def _dok(values):
    matrix = sp.dok_array(SHAPE)
    for row, col, value in zip(ROWS, COLS, values, strict=True):
        matrix[row, col] = value
    return matrix


def _torch(name, *indices):
    def build(values):
        torch = pytest.importorskip("torch")
        return getattr(torch, name)(*map(torch.tensor, (*indices, values)), SHAPE, check_invariants=False)

    return build


# Each form has the shape of its values, and a function that builds the matrix from them.
FORMS = {
    "csc": ((20,), lambda v: sp.csc_array((v, ROWS[_by_column], COLUMN_OFFSETS), SHAPE)),
    "coo": ((20,), lambda v: sp.coo_matrix((v, (ROWS, COLS)), SHAPE)),
    "duplicates": ((24,), lambda v: sp.coo_array((v, (ROWS[REPEATED], COLS[REPEATED])), SHAPE)),
    "unsorted csr": ((20,), lambda v: sp.csr_array((v, COLS[_by_row], ROW_OFFSETS), SHAPE)),
    "csr with duplicates": ((4,), lambda v: sp.csr_array((v, [1, 1, 2, 0], [0, 3, 3, 3, 3, 3, 4]), SHAPE)),
    "bsr": ((3, 2, 2), lambda v: sp.bsr_array((v, [0, 3, 1], [0, 2, 2, 3]), SHAPE)),
    "dia": ((3, 8), lambda v: sp.dia_array((v, [1, -2, 0]), SHAPE)),
    "dok": ((20,), _dok),
    "torch coo": ((24,), _torch("sparse_coo_tensor", np.stack([ROWS[REPEATED], COLS[REPEATED]]))),
    "torch hybrid": ((3, 8), _torch("sparse_coo_tensor", [[4, 1, 4]])),
    "torch csc": ((20,), _torch("sparse_csc_tensor", COLUMN_OFFSETS, ROWS[_by_column])),
    "torch bsc": ((3, 2, 2), _torch("sparse_bsc_tensor", [0, 2, 2, 2, 3], [0, 2, 1])),
}


def drawn(form, seed):
    """Positive whole values, the matrix of this form that holds them, and that matrix as a dense array."""
    shape, build = FORMS[form]
    values = np.random.default_rng(seed).integers(1, 50, shape).astype(np.float32)
    matrix = build(values.copy())
    return values, matrix, matrix.toarray() if sp.issparse(matrix) else matrix.to_dense().numpy()
