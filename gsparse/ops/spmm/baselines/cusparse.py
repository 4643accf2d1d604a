"""The sparse baselines: cuSPARSE's SpMV and SpMM on CSR and Blocked-ELL, and cuSPARSELt on 2:4 matrices."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import cupy
from nvmath.bindings import cusparse, cusparseLt
from nvmath.bindings.cusparse import IndexBase, IndexType, Operation, Order, SpMMAlg, SpMVAlg

from gsparse.core.errors import PlanError
from gsparse.core.precision import Precision
from gsparse.core.protocol import Call
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import once_per_matrix
from gsparse.ops.spmm.baselines.formats import BLOCK_SIZES, LARGEST_PADDED_BYTES, is_two_four, to_blocked_ell
from gsparse.runtime.cublas import CUDA_TYPES, LARGEST_INDEX, WORKSPACE_BYTES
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

SPMV_ALGORITHMS = {"default": SpMVAlg.DEFAULT, "CSR_ALG1": SpMVAlg.CSR_ALG1, "CSR_ALG2": SpMVAlg.CSR_ALG2}
SPMM_ALGORITHMS = {
    "default": SpMMAlg.DEFAULT,
    "CSR_ALG1": SpMMAlg.CSR_ALG1,
    "CSR_ALG2": SpMMAlg.CSR_ALG2,
    "CSR_ALG3": SpMMAlg.CSR_ALG3,
}
AS_STORED = Operation.NON_TRANSPOSE

# cuSPARSELt has these requirements.
OLDEST_ARCH = 80
ALIGNMENT_BYTES = 16
SPARSE_MULTIPLE = 16  # M and K must be multiples of this.
DENSE_MULTIPLE = 8  # N and the leading dimensions must be multiples of this.


@dataclass(frozen=True, eq=False)
class SparseRunner:
    """One algorithm on one format. The algorithm's type says whether it is SpMV or SpMM."""

    name: str
    layout: Layout
    algorithm: SpMVAlg | SpMMAlg
    shape: tuple[int, int]
    precision: Precision
    arrays: tuple[Array, ...]  # These are in the order in which the format's descriptor takes them.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def copy(self) -> "SparseRunner":
        return replace(self, arrays=tuple(array.copy() for array in self.arrays))

    def bind(self, b: View, c: View) -> Call:
        label = f"cuSPARSE {self.name}"
        if isinstance(self.algorithm, SpMVAlg):
            measure, preprocess, multiply = cusparse.sp_mv_buffer_size, cusparse.sp_mv_preprocess, cusparse.sp_mv
            describe, operations = self._describe_vector, [AS_STORED]
        else:
            measure, preprocess, multiply = cusparse.sp_mm_buffer_size, cusparse.sp_mm_preprocess, cusparse.sp_mm
            describe, operations = self._describe_matrix, [AS_STORED, AS_STORED]
        one, zero = one_and_zero(self.precision)
        compute = accumulator_type(self.precision)

        resources = Resources()
        with vendor_errors(label):
            handle = library_handle(cusparse.create)
            cusparse.set_stream(handle, cupy.cuda.get_current_stream().ptr)
            # Preprocessing ties a workspace to the sparse descriptor, so bindings cannot share one.
            sparse = resources.own(self._describe_sparse(), cusparse.destroy_sp_mat)
            dense, out = describe(b, resources), describe(c, resources)
            arguments = (handle, *operations, one, sparse, dense, zero, out, compute, self.algorithm)
            workspace = resources.allocate(measure(*arguments))
            if self.algorithm is not SpMMAlg.BLOCKED_ELL_ALG1:
                preprocess(*arguments, workspace)

        def enqueue(stream: int) -> None:
            cusparse.set_stream(handle, stream)
            multiply(*arguments, workspace)

        return try_call(label, enqueue, self, resources)

    def _describe_sparse(self) -> int:
        pointers = [array.data.ptr for array in self.arrays]
        types = IndexType.INDEX_32I, IndexBase.ZERO, CUDA_TYPES[self.precision.name]
        if self.algorithm is SpMMAlg.BLOCKED_ELL_ALG1:
            block_columns, values = self.arrays
            block_size = len(values) // len(block_columns)
            return cusparse.create_blocked_ell(*self.shape, block_size, values.shape[1], *pointers, *types)
        return cusparse.create_csr(*self.shape, len(self.arrays[-1]), *pointers, IndexType.INDEX_32I, *types)

    def _describe_vector(self, view: View, resources: Resources) -> int:
        if view.columns != 1:
            raise PlanError(f"SpMV takes one column, not {view.columns}")
        require_layout(view, "column")
        vector = cusparse.create_dn_vec(view.rows, view.pointer, CUDA_TYPES[self.precision.name])
        return resources.own(vector, cusparse.destroy_dn_vec)

    def _describe_matrix(self, view: View, resources: Resources) -> int:
        leading, element = require_layout(view, self.layout), CUDA_TYPES[self.precision.name]
        order = Order.ROW if self.layout == "row" else Order.COL
        matrix = cusparse.create_dn_mat(view.rows, view.columns, leading, view.pointer, element, order)
        return resources.own(matrix, cusparse.destroy_dn_mat)


def csr_runners(matrix: Csr, columns: int, layout: Layout) -> Iterator[SparseRunner]:
    """Yield every CSR algorithm in both layouts, beginning with the default one."""
    if matrix.nnz > LARGEST_INDEX:
        return
    matrix = matrix.moved_to(cupy)
    stored = matrix.shape, matrix.precision, (matrix.indptr.astype(cupy.int32), matrix.indices, matrix.values)
    if columns == 1:
        for name, algorithm in SPMV_ALGORITHMS.items():
            yield SparseRunner(name, layout, algorithm, *stored)
    prefix = "SpMM " if columns == 1 else ""
    for dense_layout, suffix in _both_layouts(layout):
        for name, algorithm in SPMM_ALGORITHMS.items():
            yield SparseRunner(prefix + name + suffix, dense_layout, algorithm, *stored)


def default_runners(matrix: Csr, columns: int, layout: Layout) -> Iterator[SparseRunner]:
    """Yield only cuSPARSE's default algorithm, which is the one that papers quote."""
    return (runner for runner in csr_runners(matrix, columns, layout) if runner.name == "default")


def blocked_ell_runners(matrix: Csr, columns: int, layout: Layout) -> Iterator[SparseRunner]:
    """Yield each block size that the nonzeros fill exactly, in both layouts."""
    if matrix.precision.itemsize != 2:
        return
    matrix = matrix.moved_to(cupy)
    for size in BLOCK_SIZES:
        blocks = to_blocked_ell(matrix, size)
        if blocks is None:
            return  # A filled block of the next size would be four filled blocks of this one.
        for dense_layout, suffix in _both_layouts(layout):
            name = f"{size}x{size}{suffix}"
            yield SparseRunner(name, dense_layout, SpMMAlg.BLOCKED_ELL_ALG1, matrix.shape, matrix.precision, blocks)


def _both_layouts(layout: Layout) -> list[tuple[Layout, str]]:
    """Return this layout and then the other, each with the suffix that it adds to a runner's name."""
    other: Layout = "column" if layout == "row" else "row"
    return [(layout, ""), (other, f" {other}-major")]


@dataclass(frozen=True)
class SearchedPlan:
    """The algorithm that won cuSPARSELt's search. It holds no address of A, B or C."""

    handle: int
    plan: int
    workspace: int
    resources: Resources


@dataclass(frozen=True, eq=False)
class TwoFourRunner:
    """cuSPARSELt's product with a 16-bit 2:4 matrix, on sparse tensor cores."""

    name: str
    layout: Layout
    shape: tuple[int, int]
    precision: Precision
    compressed: Array
    # The keys are N and the leading dimensions. Copies share the plans, so they search once and run the same kernel.
    plans: dict[tuple[int, int, int], SearchedPlan] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.compressed.nbytes

    def copy(self) -> "TwoFourRunner":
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

        if self.layout == "row":  # Under cuSPARSELt 0.8, a search with a column-major C faults on an H100.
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
        a = _describe_two_four(handle, self.shape, self.precision, resources)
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


def two_four_runners(matrix: Csr, columns: int, layout: Layout) -> Iterator[TwoFourRunner]:
    """Yield cuSPARSELt's searched algorithm, and for column-major operands its default one, if the matrix suits it."""
    m, k = matrix.shape
    if matrix.precision.itemsize != 2 or m % SPARSE_MULTIPLE or k % SPARSE_MULTIPLE:
        return
    if m * k * matrix.precision.itemsize > LARGEST_PADDED_BYTES:
        return
    if int(cupy.cuda.Device().compute_capability) < OLDEST_ARCH:
        return
    if (compressed := _compressed(matrix)) is not None:
        stored = matrix.shape, matrix.precision, compressed
        yield TwoFourRunner("searched" if layout == "row" else "searched row-major", "row", *stored)
        if layout == "column":
            yield TwoFourRunner("default", layout, *stored)


def _describe_two_four(handle: int, shape: tuple[int, int], precision: Precision, resources: Resources) -> int:
    m, k = shape
    element, half = CUDA_TYPES[precision.name], cusparseLt.Sparsity.SPARSITY_50_PERCENT
    sparse = cusparseLt.structured_descriptor_init(handle, m, k, k, ALIGNMENT_BYTES, element, Order.ROW, half)
    return resources.own(sparse, cusparseLt.mat_descriptor_destroy)


@once_per_matrix
def _compressed(matrix: Csr) -> Array | None:
    """Return the matrix in cuSPARSELt's own format, which all its algorithms read, or None unless it is 2:4."""
    matrix = matrix.moved_to(cupy)
    if not is_two_four(matrix):
        return None
    handle, resources = library_handle(cusparseLt.init), Resources()
    sparse = _describe_two_four(handle, matrix.shape, matrix.precision, resources)
    compressed_bytes, scratch_bytes = cusparseLt.sp_mma_compressed_size2(handle, sparse)
    dense, compressed = matrix.to_dense(), cupy.empty(compressed_bytes, cupy.uint8)
    stream, is_left_factor = cupy.cuda.get_current_stream(), True
    pointers = dense.data.ptr, compressed.data.ptr, resources.allocate(scratch_bytes)
    cusparseLt.sp_mma_compress2(handle, sparse, is_left_factor, Operation.NON_TRANSPOSE, *pointers, stream.ptr)
    stream.synchronize()
    return compressed
