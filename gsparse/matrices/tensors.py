"""Subclasses of torch's Tensor whose elements are not the matrix that they stand for."""

import sys
from typing import Any

from gsparse.core.errors import InputError
from gsparse.core.recognising import is_edge_index


def as_plain(A: Any) -> Any:
    """An `EdgeIndex` becomes a sparse tensor with a 1 for each edge, in their order. Packed 2:4 becomes dense."""
    torch = sys.modules.get("torch")
    if torch and isinstance(A, torch.sparse.SparseSemiStructuredTensor):
        return A.to_dense()
    if not torch or not is_edge_index(A):
        return A
    ones = torch.ones(A.shape[1], device=A.device)
    return torch.sparse_coo_tensor(A.as_tensor().long(), ones, tuple(A.get_sparse_size()), check_invariants=False)


def check_elements(tensor: Any) -> None:
    """Refuses a subclass that computes its elements, or whose integers may be packed codes, as quantised ones are."""
    torch, kind = sys.modules["torch"], type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter):
        return
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not tensor.is_floating_point():
        raise InputError(f"the elements of a {kind.__name__} may not be its values; convert it to an ordinary tensor")
