"""The compiled product with one sparse matrix."""

import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from gsparse.api import saving
from gsparse.api.calls import call_from_host
from gsparse.api.encoded import EncodedMatrix, Order, transpose_order
from gsparse.core.errors import InputError
from gsparse.matrices.csr import transpose_csr
from gsparse.ops.spmm.family import Plan
from gsparse.ops.spmm.product import Product
from gsparse.runtime.arrays import device_name, gpu_library_of


@dataclass(frozen=True, repr=False)
class ChosenPlan:
    """The plan that an operator runs, which `compile` takes as `strategy=`. It hides the plan's private fields."""

    _plan: Plan

    @property
    def name(self) -> str:
        """The name of the plan's strategy, or "custom" for a plan that the user wrote out."""
        return self._plan.name

    def __repr__(self) -> str:
        return str(self._plan)


class Operator:
    """Multiplies by one sparse matrix. `gsparse.compile` and `gsparse.load` make these."""

    __array_ufunc__ = None  # This makes `B @ op` a TypeError, not a product of objects.

    def __init__(
        self,
        product: Product,
        nnz: int,
        emulated_unasked: bool,
        build_transpose: Callable[..., "Operator"],
        order: Order = None,
    ) -> None:
        self._nnz, self._emulated_unasked, self._build_transpose = nnz, emulated_unasked, build_transpose
        self._precision, self._device = product.encoding.precision, product.device
        self._largest_factor = float(np.finfo(self._precision.accumulator).max)
        self._product, self._matrix = product, EncodedMatrix(product, nnz, order)
        self._transposed_matrix: EncodedMatrix | None = None
        # An operator owns its transpose, which refers back weakly: a cycle would keep device memory until a collection.
        self._transpose: Callable[[], Operator | None] = lambda: None
        self._lock = threading.Lock()  # The transpose shares it, so that the two never get different values.

    @property
    def shape(self) -> tuple[int, int]:
        return self._product.encoding.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the result."""
        return self._precision.dtype

    @property
    def plan(self) -> ChosenPlan:
        """The chosen plan. It offers `.name` and `str()`, and `compile` takes it as `strategy=`."""
        return ChosenPlan(self._product.plan)

    @property
    def source(self) -> str:
        """The CUDA text of the kernel for the tuned width."""
        (rows, cols), plan, problem = self.shape, self._product.plan, self._product.problem
        operands = problem.view(cols), problem.view(rows)
        return f"// {plan}\n" + plan.source(self.shape, self._precision, *operands, self._device.hardware)

    @property
    def nbytes(self) -> int:
        """The bytes of device memory that hold the matrix, all metadata included."""
        return self._product.nbytes

    @property
    def T(self) -> "Operator":
        """The transpose, which is tuned and encoded at first use. New values for either reach both.

        The transpose of a quantised matrix holds the same weights in 16 bits, since scales run along rows.
        """
        if known := self._transpose():
            return known
        with self._lock:
            return self._transpose() or self._new_transpose()

    def matvec(self, x: Any) -> Any:
        """Return `op @ x`. With `rmatvec`, it lets SciPy's and CuPy's solvers take an Operator as a LinearOperator."""
        return self(x)

    def rmatvec(self, x: Any) -> Any:
        """Return `op.T @ x`."""
        return self.T(x)

    def __matmul__(self, B: Any) -> Any:
        return self(B)

    def __call__(self, B: Any, *, out: Any = None, bias: Any = None, alpha: float = 1.0, beta: float = 0.0) -> Any:
        """Return `alpha * A @ B + bias[:, None] + beta * out`, in B's library and the operator's precision.

        A call with CuPy arrays or CUDA tensors is enqueued on the current stream, and returns at once.
        """
        if not (type(alpha) is type(beta) is float and abs(alpha) + abs(beta) <= self._largest_factor):
            self._check_factor("alpha", alpha)
            self._check_factor("beta", beta)
        if beta and out is None:
            raise InputError("beta scales `out`, so it needs one")
        library = gpu_library_of(B)
        if library is None:
            limited_nnz = self._nnz if self._emulated_unasked else None
            return call_from_host(self._product, B, out, bias, alpha, beta, limited_nnz)
        return self._matrix.calls.enqueue(library, B, out, bias, alpha, beta)

    def update_values(self, values: Any, *, order: str | None = None) -> None:
        """Replace A's values by those of a sparse matrix of the same pattern, or of a vector. The plan stays.

        A vector has the `order` "given", that of the values which A was given with, or "csr", that of its sorted CSR.
        Where the two differ, it must be named. The update follows the work on the current stream, and returns when
        calls on any stream would see the new values.
        """
        with self._lock, self._device.active():
            own, other = self._matrix, self._transposed_matrix
            stored = own.check_values(values, order)
            if other is None:
                own.store(stored)
            elif getattr(other.product.plan, "quantize", ""):  # Its rounding decides the values of both.
                own.store(other.transpose_values(other.store(own.transpose_values(stored))))
            else:
                other.store(own.transpose_values(own.store(stored)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the matrix as safetensors, with the plan as a hint. `gsparse.load` opens it on any device."""
        with self._device.active():
            matrix = self._product.encoding.decode().moved_to(np)
        columns, order = self._product.problem.columns, self._matrix.order_name
        saving.write(path, saving.Saved(matrix, columns, self._product.plan, order=order))

    def __reduce__(self) -> NoReturn:
        raise InputError("an Operator cannot be copied or pickled: save it with op.save, and open it with gsparse.load")

    def __repr__(self) -> str:
        (rows, cols), device = self.shape, device_name(self._device)
        return f"<gsparse.Operator {rows}x{cols}, {self._nnz} nonzeros, {self._precision}, {self.plan.name}, {device}>"

    def _new_transpose(self) -> "Operator":
        """Build the transposed operator. It reuses the matrix of an earlier one that has been collected."""
        if self._transposed_matrix is None:
            with self._device.active():
                matrix = transpose_csr(self._product.encoding.decode())[0]
                built = self._build_transpose(matrix, order=transpose_order(self._matrix.order))
            self._transposed_matrix = built._matrix
        other = object.__new__(Operator)
        vars(other).update(vars(self))
        other._matrix, other._transposed_matrix = self._transposed_matrix, self._matrix
        other._product = other._matrix.product
        self._transpose, other._transpose = lambda: other, weakref.ref(self)
        return other

    def _check_factor(self, name: str, factor: float) -> None:
        if not isinstance(factor, (float, int, Real)):  # The first two skip the slow abstract check.
            raise InputError(f"{name} must be a real number, not a {type(factor).__name__}")
        # A NumPy scalar would round the limit to its own type.
        magnitude = abs(factor.item() if isinstance(factor, np.generic) else factor)
        if self._largest_factor < magnitude < math.inf:
            raise InputError(f"{name} overflows {self._precision.accumulator}, in which products are added")
