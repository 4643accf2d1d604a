"""cuSPARSE's SDDMM, as a runner with the arguments of our own."""

import ctypes
from dataclasses import dataclass

import cupy
from nvmath.bindings import cusparse
from nvmath.bindings.cusparse import IndexBase, IndexType, Operation, Order, SDDMMAlg

from gsparse.core.protocol import Call, Runner
from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.runtime.cublas import CUDA_TYPES
from gsparse.runtime.vendor import Resources, accumulator_type, library_handle, one_and_zero, try_call, vendor_errors


@dataclass(frozen=True, eq=False)
class CusparseSddmm(Runner):
    """cuSPARSE's one algorithm, on a pattern that lies on the current GPU.

    It computes alpha L R^T + beta C. With `zeroing`, each call clears C first, so that beta = 0 meets no NaN.
    """

    matrix: Csr
    zeroing: bool = False

    @property
    def name(self) -> str:
        return "default, after zeroing" if self.zeroing else "default"

    @property
    def nbytes(self) -> int:
        return 4 * (len(self.matrix.indptr) + self.matrix.nnz)

    def bind(self, left: Array, right: Array, result: Array) -> Call:
        matrix, label, resources = self.matrix, "cuSPARSE's SDDMM", Resources()
        element, (one, zero) = CUDA_TYPES[matrix.precision.name], one_and_zero(matrix.precision)
        offsets, size = matrix.indptr.astype(cupy.int32), ctypes.c_size_t()

        def describe(dense: Array) -> int:
            descriptor = cusparse.create_dn_mat(*dense.shape, dense.shape[1], dense.data.ptr, element, Order.ROW)
            return resources.own(descriptor, cusparse.destroy_dn_mat)

        with vendor_errors(label):
            handle = library_handle(cusparse.create)
            cusparse.set_stream(handle, cupy.cuda.get_current_stream().ptr)
            pointers = offsets.data.ptr, matrix.indices.data.ptr, result.data.ptr
            types = IndexType.INDEX_32I, IndexType.INDEX_32I, IndexBase.ZERO, element
            out = resources.own(
                cusparse.create_csr(*matrix.shape, matrix.nnz, *pointers, *types), cusparse.destroy_sp_mat
            )
            operands = Operation.NON_TRANSPOSE, Operation.TRANSPOSE, one, describe(left), describe(right), zero, out
            arguments = handle, *operands, accumulator_type(matrix.precision), SDDMMAlg.DEFAULT
            cusparse.sddmm_buffer_size(*arguments, ctypes.addressof(size))
            workspace = resources.allocate(size.value)
            cusparse.sddmm_preprocess(*arguments, workspace)

        def enqueue(stream: int) -> None:
            if self.zeroing:
                cupy.cuda.runtime.memsetAsync(result.data.ptr, 0, result.nbytes, stream)
            cusparse.set_stream(handle, stream)
            cusparse.sddmm(*arguments, workspace)

        return try_call(label, enqueue, self, offsets, resources)
