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
from gsparse.api.calling import check_output, result_shape
from gsparse.api.encoded import EncodedMatrix, Order, transposed_order
from gsparse.core.errors import DeviceError, InputError
from gsparse.core.xp import to_host
from gsparse.matrices.csr import transpose_csr
from gsparse.ops.spmm.family import Plan
from gsparse.ops.spmm.product import Product
from gsparse.runtime import arrays
from gsparse.runtime.device import View, address_of

UNASKED_EMULATION_LIMIT = 200_000_000  # products in one call: some ten seconds


def check_emulated_work(nnz: int, rows: int, columns: int) -> None:
    work = (nnz + rows) * columns
    if work > UNASKED_EMULATION_LIMIT:
        raise DeviceError(
            f"no GPU was found, and {work:,} products a call are more than gsparse emulates unasked "
            f'({UNASKED_EMULATION_LIMIT:,}); pass device="emulator" to wait for it'
        )


@dataclass(frozen=True, repr=False)
class ChosenPlan:
    """What an operator runs. `compile` takes it as `strategy=`. The plan's own fields stay free to change."""

    _plan: Plan

    @property
    def name(self) -> str:
        """Its strategy, or "custom" if it was written out."""
        return self._plan.name

    def __repr__(self) -> str:
        return str(self._plan)


class Operator:
    """Multiplies by one sparse matrix. `gsparse.compile` and `gsparse.load` make these."""

    __array_ufunc__ = None  # so that `B @ op` is a TypeError, not a product of objects

    def __init__(
        self,
        product: Product,
        nnz: int,
        emulated_unasked: bool,
        compile_alike: Callable[..., "Operator"],
        order: Order = None,
    ) -> None:
        self._nnz, self._emulated_unasked, self._compile_alike = nnz, emulated_unasked, compile_alike
        self._precision, self._device = product.encoding.precision, product.device
        self._largest_factor = float(np.finfo(self._precision.accumulator).max)
        self._matrix = EncodedMatrix(product, nnz, order)
        self._transposed_matrix: EncodedMatrix | None = None
        # An operator owns its transpose, which refers back weakly: a cycle would keep device memory until a collection.
        self._transpose: Callable[[], Operator | None] = lambda: None
        self._lock = threading.Lock()  # The transpose shares it, so that the two never get different values.

    @property
    def _product(self) -> Product:
        return self._matrix.product

    @property
    def shape(self) -> tuple[int, int]:
        return self._product.encoding.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of C."""
        return self._precision.dtype

    @property
    def plan(self) -> ChosenPlan:
        """What was chosen. It offers `.name` and `str()`, and `compile` takes it as `strategy=`."""
        return ChosenPlan(self._product.plan)

    @property
    def source(self) -> str:
        """The CUDA text of the kernel for the tuned width."""
        (rows, cols), plan, problem = self.shape, self._product.plan, self._product.problem
        operands = problem.view(cols), problem.view(rows)
        return f"// {plan}\n" + plan.source(self.shape, self._precision, *operands, self._device.hardware)

    @property
    def nbytes(self) -> int:
        """The device memory that holds the matrix, all metadata included."""
        return self._product.nbytes

    @property
    def T(self) -> "Operator":
        """The transpose, which is tuned and encoded at first use. New values for either reach both.

        That of a quantised matrix holds the same weights, but in 16 bits: scales run along rows.
        """
        if known := self._transpose():
            return known
        with self._lock:
            return self._transpose() or self._new_transpose()

    def matvec(self, x: Any) -> Any:
        """`op @ x`. With `rmatvec`, it lets SciPy's and CuPy's solvers take an Operator as a LinearOperator."""
        return self(x)

    def rmatvec(self, x: Any) -> Any:
        """`op.T @ x`."""
        return self.T(x)

    def __matmul__(self, B: Any) -> Any:
        return self(B)

    def __call__(self, B: Any, *, out: Any = None, bias: Any = None, alpha: float = 1.0, beta: float = 0.0) -> Any:
        """Returns `alpha * A @ B + bias[:, None] + beta * out`, in B's library and the operator's precision.

        A call with CuPy arrays or CUDA tensors is enqueued on the current stream, and returns at once.
        """
        if not (type(alpha) is type(beta) is float and abs(alpha) + abs(beta) <= self._largest_factor):
            self._check_factor("alpha", alpha)
            self._check_factor("beta", beta)
        if beta and out is None:
            raise InputError("beta scales `out`, so it needs one")
        library = arrays.device_library_of(B)
        if library is None:
            return self._call_from_host(B, out, bias, alpha, beta)
        return self._matrix.calls.enqueue(library, B, out, bias, alpha, beta)

    def update_values(self, values: Any, *, order: str | None = None) -> None:
        """Replaces A's values by those of a sparse matrix of the same pattern, or of a vector. The plan stays.

        A vector has the `order` "given", that of the values which A was given with, or "csr", that of its sorted CSR.
        Where the two differ, it must be named. The update follows the work on the current stream, and returns when
        calls on any stream would see the new values.
        """
        with self._lock, self._device.active():
            own, other = self._matrix, self._transposed_matrix
            stored = own.checked_values(values, order)
            if other is None:
                own.store(stored)
            elif getattr(other.product.plan, "quantize", ""):  # it goes first: its rounding decides the values of both
                own.store(other.for_transpose(other.store(own.for_transpose(stored))))
            else:
                other.store(own.for_transpose(own.store(stored)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the matrix as safetensors, with the plan as a hint. `gsparse.load` opens it on any device."""
        with self._device.active():
            matrix = self._product.encoding.decode().moved_to(np)
        columns, order = self._product.problem.columns, self._matrix.order_name
        saving.write(path, saving.Saved(matrix, columns, self._product.plan, order=order))

    def __reduce__(self) -> NoReturn:
        raise InputError("an Operator cannot be copied or pickled: save it with op.save, and open it with gsparse.load")

    def __repr__(self) -> str:
        (rows, cols), device = self.shape, arrays.device_name(self._device)
        return f"<gsparse.Operator {rows}x{cols}, {self._nnz} nonzeros, {self._precision}, {self.plan.name}, {device}>"

    def _new_transpose(self) -> "Operator":
        """If an earlier transpose was collected, its matrix is still here, and the new one takes that over."""
        if self._transposed_matrix is None:
            with self._device.active():
                matrix = transpose_csr(self._product.encoding.decode())[0]
                self._transposed_matrix = self._compile_alike(
                    matrix, order=transposed_order(self._matrix.order)
                )._matrix
        other = object.__new__(Operator)
        vars(other).update(vars(self))
        other._matrix, other._transposed_matrix = self._transposed_matrix, self._matrix
        self._transpose, other._transpose = lambda: other, weakref.ref(self)
        return other

    def _check_factor(self, name: str, factor: float) -> None:
        if not isinstance(factor, (float, int, Real)):  # the first two skip the slow abstract check
            raise InputError(f"{name} must be a real number, not a {type(factor).__name__}")
        magnitude = abs(factor.item() if isinstance(factor, np.generic) else factor)  # NumPy's would round the limit
        if self._largest_factor < magnitude < math.inf:
            raise InputError(f"{name} overflows {self._precision.accumulator}, in which products are added")

    def _call_from_host(self, B: Any, out: Any, bias: Any, alpha: float, beta: float) -> Any:
        precision, device, xp = self._precision, self._device, self._device.xp
        b = arrays.stored_as(arrays.host_array(B, "B"), "B", precision)
        bias = None if bias is None else arrays.stored_as(arrays.host_array(bias, "bias"), "bias", precision)
        shape = result_shape(self.shape, b, out, bias)
        result = np.empty(shape, precision.dtype) if out is None else arrays.host_array(out, "out")
        is_array = out is None or isinstance(out, np.ndarray) or arrays.is_tensor(out)
        if not (is_array and result.dtype == precision.dtype and result.flags.writeable):
            raise InputError(f"out must be a writable array of {precision.dtype}")
        if self._emulated_unasked:
            check_emulated_work(self._nnz, shape[0], math.prod(shape[1:]))

        # The emulator works in the caller's memory, so that it meets the same strides as a GPU does with its arrays.
        b, c = (each[:, None] if each.ndim == 1 else each for each in (b, result.view(precision.storage)))
        check_output(View.of(c))
        with device.active():
            device_b = xp.array(b) if np.may_share_memory(b, c) else xp.asarray(b)
            device_c = xp.asarray(c) if c.flags.aligned else xp.array(c)
            device_bias = None if bias is None else xp.array(bias)
            stream = 0 if device.emulated else xp.cuda.get_current_stream().ptr
            bias_pointer = 0 if device_bias is None else address_of(device_bias)
            self._product(View.of(device_b), View.of(device_c), stream, bias_pointer, alpha, beta)
            if device_c is not c:
                c[...] = to_host(device_c)
        return arrays.like_input(result, B) if out is None else out
