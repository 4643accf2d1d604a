"""An operator's encoded matrix, and how it takes new values for the same pattern and plan."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from gsparse.api.calls import GpuCalls
from gsparse.core.errors import InputError
from gsparse.core.precision import FP64, Precision
from gsparse.core.xp import Array, is_tensor
from gsparse.matrices.convert import is_sparse_matrix, to_csr
from gsparse.matrices.csr import transpose_csr
from gsparse.matrices.given_order import AMBIGUOUS, GivenOrder, Scatter, check_order, in_csr_order
from gsparse.matrices.quantisation import quantise
from gsparse.ops.spmm.product import Product
from gsparse.runtime.arrays import device_name, gpu_library_of, host_array, library_on, to_storage

# This is the order in which A's values were given. The orders "csr" and "csc" follow from the pattern, and a dense
# matrix has none. A saved file gives "other" if it says that the order was neither, and "unknown" if it says nothing.
Order = GivenOrder | str | None


def transpose_order(order: Order) -> Order:
    """Return the order of the transpose, which lists the same values in the same sequence, as SciPy's `A.T` does."""
    if isinstance(order, GivenOrder):
        return order.T
    return "csc" if order == "csr" else "csr" if order == "csc" else order


class EncodedMatrix:
    """A matrix on its device. It refers to no Operator, so an operator and its transpose hold both without a cycle."""

    def __init__(self, product: Product, nnz: int, order: Order) -> None:
        self.product, self.calls, self.nnz, self.order = product, GpuCalls(product), nnz, order

    @property
    def order_name(self) -> str:
        """The name under which a saved file records the given order."""
        if not isinstance(self.order, GivenOrder):
            return self.order or "dense"
        return "csr" if self.order.is_csr else "csc" if self.order.T.is_csr else "other"

    def check_values(self, values: Any, order: str | None) -> Array:
        """Return a user's vector or sparse matrix as values in the storage type, in the order of sorted CSR."""
        precision, device = self.product.encoding.precision, self.product.device
        check_order(order)
        if device.capture_id((gpu_library_of(values) or library_on(device)).stream()):
            raise InputError("values cannot be updated while a graph is captured")
        if is_sparse_matrix(values):
            return self._values_of_matrix(values)
        given = None if order == "csr" else self._given_order
        if order is None and (self.order == "other" or (given and not given.is_csr)):
            raise InputError(AMBIGUOUS)
        if order == "given" and self.order in ("other", "unknown"):
            raise InputError('a saved file does not keep the order that A was given in: pass a matrix, or order="csr"')
        if given is None:
            return self._to_device(values, None, precision)
        # Duplicates are summed before they are rounded, as those of A were.
        return precision.pack_checked(in_csr_order(self._to_device(values, given, FP64), self._scatter), "values")

    def store(self, values: Array) -> Array:
        """Write the values into the encoding, and return them as stored, which quantisation may have rounded."""
        encoding, values = self._encode(values)
        fitted = self.product.overwrite(encoding)
        assert fitted, "the size of an encoding depends on the pattern alone"
        return values

    def transpose_values(self, values: Array) -> Array:
        """Reorder values from the sorted CSR of this matrix to that of its transpose."""
        return values[self._transpose_permutation]

    def _to_device(self, values: Any, given: GivenOrder | None, precision: Precision) -> Array:
        """Return a user's values flat and in the storage type, ready for the work on CuPy's current stream."""
        device, library = self.product.device, gpu_library_of(values)
        values = values.detach() if is_tensor(values) else values
        array = values if library else host_array(values, "values")
        shape = given.shape_for(tuple(array.shape)) if given else (self.nnz,)
        if tuple(array.shape) != shape:
            raise InputError(f"values must have shape {shape}, with one for each of A's, not {tuple(array.shape)}")
        if library is None:
            return device.xp.asarray(to_storage(array.reshape(-1), "values", precision))
        if library.gpu != device.index:
            raise InputError(f"values is on cuda:{library.gpu}, but the operator is on {device_name(device)}")
        return to_storage(device.xp.ascontiguousarray(library.to_cupy(array)).reshape(-1), "values", precision)

    def _values_of_matrix(self, A: Any) -> Array:
        matrix, (rows, cols) = to_csr(A, self.product.encoding.precision), self.product.encoding.shape
        if matrix.pattern_digest != self._pattern_digest:
            raise InputError(
                f"the new matrix ({matrix.shape[0]} x {matrix.shape[1]}, {matrix.nnz} entries) has another pattern "
                f"than A ({rows} x {cols}, {self.nnz} entries): compile it instead"
            )
        return self.product.device.xp.asarray(matrix.values)

    @cached_property
    def _encode(self) -> Callable[[Array], tuple[Any, Array]]:
        """A function from new values to their encoding and the values that it holds. The first update makes it."""
        plan, pattern = self.product.plan, self.product.encoding.decode()
        if not (scales := pattern.scales):
            encode = plan.encoder(pattern)
            return lambda values: (encode(values), values)

        def quantise_and_encode(values: Array) -> tuple[Any, Array]:
            matrix = quantise(pattern.with_values(values), scales.quantisation)  # New values need new scales.
            return plan.encoder(matrix)(matrix.values), matrix.values

        return quantise_and_encode

    @cached_property
    def _given_order(self) -> GivenOrder | None:
        if self.order == "csc":
            return GivenOrder.of_csr(transpose_csr(self.product.encoding.decode())[0]).T
        return self.order if isinstance(self.order, GivenOrder) else None

    @cached_property
    def _scatter(self) -> Scatter:
        assert self._given_order
        return self._given_order.scatter_on(self.product.device.xp)

    @cached_property
    def _pattern_digest(self) -> str:
        return self.product.encoding.decode().pattern_digest

    @cached_property
    def _transpose_permutation(self) -> Array:
        return transpose_csr(self.product.encoding.decode())[1]
