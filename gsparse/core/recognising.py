"""Recognises the arrays and matrices of other libraries. Those that may be missing are never imported here."""

import sys
from typing import Any

import scipy.sparse


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_sparse(value: Any) -> bool:
    """Whether it is one of SciPy's or CuPy's sparse matrices."""
    cupy_sparse = sys.modules.get("cupyx.scipy.sparse")
    return scipy.sparse.issparse(value) or bool(cupy_sparse and cupy_sparse.issparse(value))


def is_edge_index(value: Any) -> bool:
    """Whether it is a graph of PyTorch Geometric, whose elements are the node numbers of its edges."""
    return isinstance(value, getattr(sys.modules.get("torch_geometric"), "EdgeIndex", ()))
