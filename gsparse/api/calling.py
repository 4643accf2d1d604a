"""Calls with arrays that lie on the GPU. Arrays of one form are checked once; later calls only read addresses."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gsparse.core.errors import InputError
from gsparse.ops.spmm.family import Program
from gsparse.ops.spmm.product import ALIGNMENT, Product
from gsparse.runtime import arrays
from gsparse.runtime.arrays import DeviceLibrary
from gsparse.runtime.device import View

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu

ABSENT = None, 0


class _Route(NamedTuple):
    shape: tuple[int, ...]  # of C
    gpu: int
    program: Program
    b_clashes: range  # the distances in bytes from B to `out` at which they overlap
    bias_clashes: range
    bias_is_strided: bool


class DeviceCalls:
    def __init__(self, product: Product) -> None:
        self._product = product
        self._routes: dict[Hashable, _Route] = {}

    def enqueue(self, library: DeviceLibrary, B: Any, out: Any, bias: Any, alpha: float, beta: float) -> Any:
        b_form, b = library.form_of(B)
        c_form, c = ABSENT if out is None else _form_of(library, out, "out")
        bias_form, bias_pointer = ABSENT if bias is None else _form_of(library, bias, "bias")
        key = b_form, c_form, bias_form, b % ALIGNMENT, c % ALIGNMENT, bias_pointer % ALIGNMENT
        route = self._routes.get(key) or self._routes.setdefault(key, self._checked(library, B, out, bias))
        shape, gpu, program, b_clashes, bias_clashes, bias_is_strided = route
        if bias_is_strided or c - bias_pointer in bias_clashes:
            return self.enqueue(library, B, out, library.copy(bias), alpha, beta)
        if c - b in b_clashes:
            return self.enqueue(library, library.copy(B), out, bias, alpha, beta)
        if out is None:
            out, c = library.empty(shape, B, gpu)
        self._product.run(program, b, c, library.stream(gpu), bias_pointer, alpha, beta)
        return out

    def _checked(self, library: DeviceLibrary, B: Any, out: Any, bias: Any) -> _Route:
        precision, device = self._product.encoding.precision, self._product.device

        def view(array: Any, role: str) -> View:
            return arrays.device_view(library, array, role, precision, device)

        def clashes(operand: View | None) -> range:
            return range(0) if operand is None or out is None else arrays.clashes(operand, c, precision.itemsize)

        shape = result_shape(self._product.encoding.shape, B, out, bias)
        b = view(B, "B")
        c = View(0, shape[0], b.columns, b.columns, 1) if out is None else view(out, "out")  # new memory is aligned
        check_output(c)
        added = None if bias is None else view(bias, "bias")
        is_strided = added is not None and added.rows > 1 and added.row_stride != 1
        gpu = cast("Gpu", device).index
        program = self._product.program_for(b, c, library.stream(gpu))
        return _Route(shape, gpu, program, clashes(b), clashes(added), is_strided)


def result_shape(of_a: tuple[int, int], B: Any, out: Any, bias: Any) -> tuple[int, ...]:
    rows, cols = of_a
    if B.ndim not in (1, 2) or B.shape[0] != cols:
        raise InputError(f"A is {rows} x {cols}, so B must have shape ({cols},) or ({cols}, N), not {_shape(B)}")
    shape = (rows, *B.shape[1:])
    if B.ndim == 2 and shape[1] >= 2**31:
        raise InputError("B must have fewer than 2^31 columns")
    if out is not None and _shape(out) != shape:
        raise InputError(f"out must have shape {shape}, not {_shape(out)}")
    if bias is not None and _shape(bias) != (rows,):
        raise InputError(f"bias must have shape {(rows,)}, not {_shape(bias)}")
    return shape


def check_output(c: View) -> None:
    if not (c.rows and c.columns):
        return
    down, across = abs(c.row_stride), abs(c.column_stride)
    if (down == 0 and c.rows > 1) or (across == 0 and c.columns > 1):
        raise InputError("out is a broadcast view, whose elements share memory")
    if down and across and math.lcm(down, across) < min(down * c.rows, across * c.columns):
        raise InputError("out is a view whose rows overlap, so its elements share memory")


def _form_of(library: DeviceLibrary, array: Any, role: str) -> tuple[Hashable, int]:
    if not library.owns(array):
        raise InputError(f"{role} must be of B's library and on B's GPU")
    return library.form_of(array)


def _shape(array: Any) -> tuple[int, ...] | str:
    return tuple(array.shape) if hasattr(array, "shape") else f"a {type(array).__name__}"
