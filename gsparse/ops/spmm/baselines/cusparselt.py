"""cuSPARSELt: 2:4 matrices in 16 bits, on sparse tensor cores."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import cupy
from nvmath.bindings import cusparseLt
from nvmath.bindings.cusparse import Operation, Order

from gsparse.core.errors import PlanError
from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.baselines.formats import LARGEST_PADDED_BYTES, is_two_four, once_per_matrix
from gsparse.runtime.cublas import CUDA_TYPES, WORKSPACE_BYTES
from gsparse.runtime.device import Call, Layout, View
from gsparse.runtime.vendor import Resources, library_handle, one_and_zero, require_layout, try_call, vendor_errors

OLDEST_ARCH = 80
ALIGNMENT_BYTES = 16
SPARSE_MULTIPLE = 16  # of M and K
DENSE_MULTIPLE = 8  # of N and of the leading dimensions


@dataclass(frozen=True)
class SearchedPlan:
    """The algorithm that won cuSPARSELt's search. It holds no address of A, B or C."""

    handle: int
    plan: int
    workspace: int
    resources: Resources


@dataclass(frozen=True, eq=False)
class TwoFourContender:
    name: str
    layout: Layout
    shape: tuple[int, int]
    precision: Precision
    compressed: Array
    # By N and the leading dimensions. Copies share it, so that they search once and all run the same kernel.
    plans: dict[tuple[int, int, int], SearchedPlan] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.compressed.nbytes

    def copy(self) -> "TwoFourContender":
        return replace(self, compressed=self.compressed.copy())

    def bind(self, b: View, c: View) -> Call:
        sizes = b.columns, require_layout(b, self.layout), require_layout(c, self.layout)
        if any(size % DENSE_MULTIPLE for size in sizes):
            raise PlanError(f"cuSPARSELt needs N and the leading dimensions in multiples of {DENSE_MULTIPLE}: {sizes}")
        if b.pointer % ALIGNMENT_BYTES or c.pointer % ALIGNMENT_BYTES:
            raise PlanError(f"cuSPARSELt needs B and C aligned to {ALIGNMENT_BYTES} bytes")
        one, zero = one_and_zero(self.precision)
        operands = one, self.compressed.data.ptr, b.pointer, zero, c.pointer, c.pointer
        if sizes not in self.plans:
            with vendor_errors("cuSPARSELt"):
                self.plans[sizes] = self._search(*sizes, operands)
        searched = self.plans[sizes]

        def enqueue(stream: int) -> None:
            streams = ctypes.c_void_p(stream)
            cusparseLt.matmul(
                searched.handle, searched.plan, *operands, searched.workspace, ctypes.addressof(streams), 1
            )

        return try_call("cuSPARSELt", enqueue, self)

    def _search(self, n: int, b_leading: int, c_leading: int, operands: tuple[int, ...]) -> SearchedPlan:
        handle, resources = library_handle(cusparseLt.init), Resources()
        product = self._describe_product(handle, n, b_leading, c_leading, resources)
        selection = cusparseLt.matmul_alg_selection_init(handle, product, cusparseLt.MatmulAlg.DEFAULT)
        resources.own(selection, cusparseLt.matmul_alg_selection_destroy)
        plan = resources.own(cusparseLt.matmul_plan_init(handle, product, selection), cusparseLt.matmul_plan_destroy)

        if self.layout == "column":  # under cuSPARSELt 0.8, a search with a column-major C faults on an H100
            return SearchedPlan(
                handle, plan, resources.allocate(cusparseLt.matmul_get_workspace(handle, plan)), resources
            )

        # The size asked for is that of the selected algorithm, which the search changes.
        scratch = cupy.cuda.alloc(max(cusparseLt.matmul_get_workspace(handle, plan), WORKSPACE_BYTES))
        stream = cupy.cuda.get_current_stream()
        streams = ctypes.c_void_p(stream.ptr)
        cusparseLt.matmul_search(handle, plan, *operands, scratch.ptr, ctypes.addressof(streams), 1)
        stream.synchronize()
        return SearchedPlan(handle, plan, resources.allocate(cusparseLt.matmul_get_workspace(handle, plan)), resources)

    def _describe_product(self, handle: int, n: int, b_leading: int, c_leading: int, resources: Resources) -> int:
        def describe(rows: int, columns: int, leading: int, order: Order) -> int:
            element = CUDA_TYPES[self.precision.name]
            dense = cusparseLt.dense_descriptor_init(handle, rows, columns, leading, ALIGNMENT_BYTES, element, order)
            return resources.own(dense, cusparseLt.mat_descriptor_destroy)

        m, k = self.shape
        a = _describe_sparse(handle, self.shape, self.precision, resources)
        if self.layout == "row":
            b_operation = Operation.NON_TRANSPOSE
            b, c = describe(k, n, b_leading, Order.ROW), describe(m, n, c_leading, Order.ROW)
        else:
            b_operation = Operation.TRANSPOSE
            b, c = describe(n, k, b_leading, Order.ROW), describe(m, n, c_leading, Order.COL)
        product = cusparseLt.matmul_descriptor_init(
            handle, Operation.NON_TRANSPOSE, b_operation, a, b, c, c, cusparseLt.ComputeType.COMPUTE_32F
        )
        return resources.own(product, cusparseLt.matmul_descriptor_destroy)


def two_four_contenders(matrix: Csr, columns: int, layout: Layout) -> Iterator[TwoFourContender]:
    m, k = matrix.shape
    if matrix.precision.itemsize != 2 or m % SPARSE_MULTIPLE or k % SPARSE_MULTIPLE:
        return
    if m * k * matrix.precision.itemsize > LARGEST_PADDED_BYTES:
        return
    if int(cupy.cuda.Device().compute_capability) < OLDEST_ARCH:
        return
    if (compressed := _compressed(matrix)) is not None:
        stored = matrix.shape, matrix.precision, compressed
        yield TwoFourContender("searched" if layout == "row" else "searched row-major", "row", *stored)
        if layout == "column":
            yield TwoFourContender("default", layout, *stored)


def _describe_sparse(handle: int, shape: tuple[int, int], precision: Precision, resources: Resources) -> int:
    m, k = shape
    element, half = CUDA_TYPES[precision.name], cusparseLt.Sparsity.SPARSITY_50_PERCENT
    sparse = cusparseLt.structured_descriptor_init(handle, m, k, k, ALIGNMENT_BYTES, element, Order.ROW, half)
    return resources.own(sparse, cusparseLt.mat_descriptor_destroy)


@once_per_matrix
def _compressed(matrix: Csr) -> Array | None:
    """The matrix in cuSPARSELt's own format, which every one of its algorithms reads. None unless it is 2:4."""
    matrix = matrix.moved_to(cupy)
    if not is_two_four(matrix):
        return None
    handle, resources = library_handle(cusparseLt.init), Resources()
    sparse = _describe_sparse(handle, matrix.shape, matrix.precision, resources)
    compressed_bytes, scratch_bytes = cusparseLt.sp_mma_compressed_size2(handle, sparse)
    dense, compressed = matrix.to_dense(), cupy.empty(compressed_bytes, cupy.uint8)
    stream, is_left_factor = cupy.cuda.get_current_stream(), True
    pointers = dense.data.ptr, compressed.data.ptr, resources.allocate(scratch_bytes)
    cusparseLt.sp_mma_compress2(handle, sparse, is_left_factor, Operation.NON_TRANSPOSE, *pointers, stream.ptr)
    stream.synchronize()
    return compressed
