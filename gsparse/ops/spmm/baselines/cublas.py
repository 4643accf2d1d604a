"""The matrix with its zeros written out, through the two cuBLAS entry points that PyTorch uses.

cublasGemmEx keeps partial sums in fp32, so it always meets the error bound. cublasLtMatmul runs its first heuristic
unrestricted, as in PyTorch, and is left to fail verification where that rounds them to 16 bits.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import cupy
from nvmath.bindings import cublas, cublasLt
from nvmath.bindings.cublasLt import MatmulDescAttribute, MatmulPreferenceAttribute

from gsparse.core.errors import PlanError
from gsparse.core.precision import Precision
from gsparse.core.protocol import Call
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import once_per_matrix
from gsparse.ops.spmm.baselines.formats import LARGEST_PADDED_BYTES
from gsparse.runtime.cublas import (
    COMPUTE_TYPES,
    CUDA_TYPES,
    WORKSPACE_BYTES,
    Operand,
    Problem,
    column_major_problem,
    gemm,
)
from gsparse.runtime.device import Layout, View
from gsparse.runtime.vendor import (
    Resources,
    accumulator_type,
    library_handle,
    one_and_zero,
    require_layout,
    try_call,
    vendor_errors,
)


@dataclass(frozen=True, eq=False)
class DenseRunner:
    """One cuBLAS routine on one dense copy of the matrix."""

    name: str
    layout: Layout
    routine: Literal["GemmEx", "LtMatmul"]
    precision: Precision
    dense: Array  # It is M x K, and row-major or column-major.
    workspace: Array  # Copies share the workspace, as the layers of a model do.

    @property
    def nbytes(self) -> int:
        return self.dense.nbytes

    def copy(self) -> "DenseRunner":
        return replace(self, dense=self.dense.copy(order="K"))

    def bind(self, b: View, c: View) -> Call:
        require_layout(b, self.layout)
        require_layout(c, self.layout)
        label, resources = f"cuBLAS {self.name}", Resources()
        a, workspace = View.of(self.dense), self.workspace.data.ptr
        if self.routine == "LtMatmul":
            with vendor_errors(label):
                enqueue = _plan_lt(column_major_problem(a, b, c), self.precision, workspace, resources)
        else:

            def enqueue(stream: int) -> None:
                gemm(a, b, c, self.precision.name, stream, workspace, WORKSPACE_BYTES)

        return try_call(label, enqueue, self, resources)


def dense_runners(matrix: Csr, columns: int, layout: Layout) -> Iterator[DenseRunner]:
    """Yield both routines, each on weights stored as M x K and as K x M."""
    if math.prod(matrix.shape) * matrix.precision.itemsize > LARGEST_PADDED_BYTES:
        return
    workspace = cupy.empty(WORKSPACE_BYTES, cupy.uint8)
    for stored_as, dense in _dense_copies(matrix).items():
        yield DenseRunner(f"GemmEx {stored_as}", layout, "GemmEx", matrix.precision, dense, workspace)
        yield DenseRunner(f"LtMatmul {stored_as}", layout, "LtMatmul", matrix.precision, dense, workspace)


@once_per_matrix
def _dense_copies(matrix: Csr) -> dict[str, Array]:
    dense = matrix.moved_to(cupy).to_dense()
    return {"MxK": dense, "KxM": dense.copy(order="F")}


def _plan_lt(problem: Problem, precision: Precision, workspace: int, resources: Resources) -> Call:
    """Return a call of cublasLtMatmul with the first algorithm that its heuristic proposes."""
    m, n, k, left, right, out = problem
    handle = library_handle(cublasLt.create)

    def describe(operand: Operand, rows: int, columns: int) -> int:
        stored = (columns, rows) if operand.transposed else (rows, columns)
        description = cublasLt.matrix_layout_create(CUDA_TYPES[precision.name], *stored, operand.leading)
        return resources.own(description, cublasLt.matrix_layout_destroy)

    left_layout, right_layout, out_layout = describe(left, m, k), describe(right, k, n), describe(out, m, n)
    product = cublasLt.matmul_desc_create(COMPUTE_TYPES[precision.name], accumulator_type(precision))
    resources.own(product, cublasLt.matmul_desc_destroy)
    for attribute, operand in ((MatmulDescAttribute.TRANSA, left), (MatmulDescAttribute.TRANSB, right)):
        operation = cublas.Operation.T if operand.transposed else cublas.Operation.N
        _set(cublasLt.matmul_desc_set_attribute, product, attribute, ctypes.c_int32(operation))

    heuristic, found = cublasLt.MatmulHeuristicResult(), ctypes.c_int32(0)
    layouts, preference = (left_layout, right_layout, out_layout, out_layout), _preference(problem, resources)
    cublasLt.matmul_algo_get_heuristic(handle, product, *layouts, preference, 1, heuristic.ptr, ctypes.addressof(found))
    if not found.value:
        raise PlanError("cuBLASLt has no algorithm for this case")
    one, zero = one_and_zero(precision)

    def enqueue(stream: int) -> None:
        cublasLt.matmul(
            handle,
            product,
            one,
            *(left.pointer, left_layout),
            *(right.pointer, right_layout),
            zero,
            *(out.pointer, out_layout),
            *(out.pointer, out_layout),
            heuristic.ptr,  # The algorithm is the result's first field.
            workspace,
            WORKSPACE_BYTES,
            stream,
        )

    return enqueue


def _preference(problem: Problem, resources: Resources) -> int:
    """Describe the workspace and alignments to the heuristic, which would otherwise assume fully aligned pointers."""
    preference = resources.own(cublasLt.matmul_preference_create(), cublasLt.matmul_preference_destroy)
    setter = cublasLt.matmul_preference_set_attribute
    _set(setter, preference, MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_BYTES))
    for letter, operand in zip("ABCD", (problem.left, problem.right, problem.out, problem.out), strict=True):
        alignment = ctypes.c_uint32(math.gcd(operand.pointer, 256))
        _set(setter, preference, MatmulPreferenceAttribute[f"MIN_ALIGNMENT_{letter}_BYTES"], alignment)
    return preference


def _set(setter: Callable[..., None], descriptor: int, attribute: int, value: ctypes._SimpleCData) -> None:
    setter(descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))
