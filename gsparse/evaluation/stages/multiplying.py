"""Counts the products of A A, or of A A^T where A is not square."""

import numpy as np
from scipy.sparse import csr_array


def products_in(matrix: csr_array) -> int:
    """Of its A A or A A^T."""
    rows, cols = matrix.shape
    if rows == cols:
        return int(np.diff(matrix.indptr)[matrix.indices].sum(dtype=np.int64))
    return int((np.unique(matrix.indices, return_counts=True)[1] ** 2).sum())
