"""An operator's matrix on its device, with all that new values need."""

from functools import cached_property
from typing import Any

from gsparse.api.calling import DeviceCalls
from gsparse.api.updating import Updater, check_not_capturing, shape_of, stored_values
from gsparse.core.errors import InputError
from gsparse.core.precision import FP64
from gsparse.core.xp import Array
from gsparse.matrices.convert import is_sparse_matrix, to_csr
from gsparse.matrices.csr import transpose_csr
from gsparse.matrices.given_order import AMBIGUOUS, GivenOrder, Scatter, check_order, in_csr_order
from gsparse.ops.spmm.product import Product

# The orders "csr" and "csc" follow from the pattern, and a dense matrix has none. A saved file that only says that
# the order was neither of those gives "other", and one that says nothing gives "unknown".
Order = GivenOrder | str | None


def transposed_order(order: Order) -> Order:
    """The transpose lists the same values in the same order, as SciPy's `A.T` does."""
    if isinstance(order, GivenOrder):
        return order.T
    return "csc" if order == "csr" else "csr" if order == "csc" else order


class EncodedMatrix:
    """It refers to no Operator, so an operator and its transpose can each hold both matrices without a cycle."""

    def __init__(self, product: Product, nnz: int, order: Order) -> None:
        self.product, self.calls, self.nnz, self.order = product, DeviceCalls(product), nnz, order
        self._updater: Updater | None = None

    @property
    def order_name(self) -> str:
        """What a saved file keeps of the given order."""
        if not isinstance(self.order, GivenOrder):
            return self.order or "dense"
        return "csr" if self.order.is_csr else "csc" if self.order.T.is_csr else "other"

    def checked_values(self, values: Any, order: str | None) -> Array:
        """A user's values or sparse matrix, as values in the storage type and in the order of sorted CSR."""
        precision, device = self.product.encoding.precision, self.product.device
        check_order(order)
        check_not_capturing(values, device)
        if is_sparse_matrix(values):
            return self._values_of_matrix(values)
        given = None if order == "csr" else self._given
        if order is None and (self.order == "other" or (given and not given.is_csr)):
            raise InputError(AMBIGUOUS)
        if order == "given" and self.order in ("other", "unknown"):
            raise InputError('a saved file does not keep the order that A was given in: pass a matrix, or order="csr"')
        if given is None:
            return stored_values(values, (self.nnz,), precision, device)
        # Duplicates are summed before they are rounded, as those of A were.
        wide = stored_values(values, given.shape_for(shape_of(values)), FP64, device)
        return precision.pack_checked(in_csr_order(wide, self._scatter), "values")

    def store(self, values: Array) -> Array:
        """Returns what the values have become, which differs from them if the matrix is quantised."""
        self._updater = self._updater or Updater(self.product)
        return self._updater(self.product, values)

    def for_transpose(self, values: Array) -> Array:
        return values[self._transposing_order]

    def _values_of_matrix(self, A: Any) -> Array:
        matrix, (rows, cols) = to_csr(A, self.product.encoding.precision), self.product.encoding.shape
        if matrix.pattern_digest != self._pattern_digest:
            raise InputError(
                f"the new matrix ({matrix.shape[0]} x {matrix.shape[1]}, {matrix.nnz} entries) has another pattern "
                f"than A ({rows} x {cols}, {self.nnz} entries): compile it instead"
            )
        return self.product.device.xp.asarray(matrix.values)

    @cached_property
    def _given(self) -> GivenOrder | None:
        if self.order == "csc":
            return GivenOrder.of_csr(transpose_csr(self.product.encoding.decode())[0]).T
        return self.order if isinstance(self.order, GivenOrder) else None

    @cached_property
    def _scatter(self) -> Scatter:
        assert self._given
        return self._given.scatter_on(self.product.device.xp)

    @cached_property
    def _pattern_digest(self) -> str:
        return self.product.encoding.decode().pattern_digest

    @cached_property
    def _transposing_order(self) -> Array:
        return transpose_csr(self.product.encoding.decode())[1]
