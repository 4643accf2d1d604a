"""cuSPARSE's products of two sparse matrices: from scratch, and through its reuse interface.

These routines read their buffers' sizes as well as write them, which nvmath's bindings do not allow. So ctypes calls
them, with arguments that are converted before the clock starts.
"""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib
from nvmath.bindings import cusparse
from nvmath.bindings.cusparse import IndexBase, IndexType, Operation, SpGEMMAlg

from gsparse.core.xp import Array
from gsparse.matrices.csr import Csr
from gsparse.runtime.cublas import CUDA_TYPES
from gsparse.runtime.vendor import Resources, library_handle, one_and_zero, vendor_errors

Arrays = tuple[Array, Array, Array]  # These are CSR's offsets, columns and values.

CHUNK_FRACTION = 0.2  # ALG3 holds this share of the products at once, as in NVIDIA's sample.
MAX_CHUNK_PRODUCTS = 2**30
REUSE_ALGORITHMS = {  # cuSPARSE's default is the second.
    "reuse deterministic": SpGEMMAlg.CSR_ALG_DETERMINITIC,
    "reuse nondeterministic": SpGEMMAlg.CSR_ALG_NONDETERMINITIC,
}


@dataclass(frozen=True, eq=False)
class SparseProduct:
    """One algorithm on two matrices in a GPU's memory."""

    name: str
    a: Csr
    b: Csr
    algorithm: SpGEMMAlg
    chunk_fraction: float = CHUNK_FRACTION
    index: type = cupy.int32

    def widened(self) -> "SparseProduct":
        """Return the same algorithm with 64-bit indices, under which cuSPARSE takes more products."""
        return replace(self, name=f"{self.name} 64-bit", index=cupy.int64)

    def ready(self) -> Callable[[], Arrays]:
        """Make the descriptors of one product, and return the call that does all the rest."""
        return self._timed(self._job().multiply, c_float(self.chunk_fraction))

    def _timed(self, routine: Callable[..., Arrays], *arguments: Any) -> Callable[[], Arrays]:
        def call() -> Arrays:
            try:
                return routine(*arguments)
            except Exception:  # The context is entered only on failure, as it would cost the timed call microseconds.
                with vendor_errors(f"cuSPARSE {self.name}"):
                    raise

        return call

    def _job(self) -> "_Job":
        with vendor_errors(f"cuSPARSE {self.name}"):
            return _Job(self.a, self.b, self.algorithm, self.index)


class RepeatedProduct(SparseProduct):
    """One algorithm of the reuse interface, which analyses the patterns once."""

    def ready(self) -> Callable[[], Arrays]:
        """Return a call that computes only the values, into the same result each time."""
        return self._timed(self._analysed.multiply_again)

    @cached_property
    def _analysed(self) -> "_Job":
        job = self._job()
        with vendor_errors(f"cuSPARSE {self.name}"):
            job.analyse()
        return job


def single_products(a: Csr, b: Csr, products: int) -> Iterator[SparseProduct]:
    """Yield the algorithms of a one-off product. The default is ALG1, and the others need less memory."""
    yield SparseProduct("default", a, b, SpGEMMAlg.DEFAULT)
    yield SparseProduct("ALG2", a, b, SpGEMMAlg.ALG2)
    fraction = min(CHUNK_FRACTION, MAX_CHUNK_PRODUCTS / max(products, 1))
    yield SparseProduct(f"ALG3 chunks of {fraction:.2g}", a, b, SpGEMMAlg.ALG3, fraction)


def repeated_products(a: Csr, b: Csr, products: int) -> Iterator[SparseProduct]:
    """Yield the algorithms of a product whose patterns stay the same."""
    return (RepeatedProduct(name, a, b, algorithm) for name, algorithm in REUSE_ALGORITHMS.items())


class _Job:
    """The descriptors and buffers of one product, on the stream that is current when it is made."""

    def __init__(self, a: Csr, b: Csr, algorithm: SpGEMMAlg, index: type) -> None:
        self._resources, self._index, self._precision = Resources(), index, a.precision
        self._library = _library()
        self._operands = [
            (each.indptr.astype(index), each.indices.astype(index, copy=False), each.values)
            for each in ((a,) if b is a else (a, b))
        ]
        self._offsets = cupy.empty(a.shape[0] + 1, index)
        left = self._describe(a.shape, a.nnz, [array.data.ptr for array in self._operands[0]])
        right = self._describe(b.shape, b.nnz, [array.data.ptr for array in self._operands[-1]])
        self._out = self._describe((a.shape[0], b.shape[1]), 0, [self._offsets.data.ptr, 0, 0])
        state = self._resources.own(cusparse.sp_gemm_create_descr(), cusparse.sp_gemm_destroy_descr)
        handle = library_handle(cusparse.create)
        cusparse.set_stream(handle, cupy.cuda.get_current_stream().ptr)

        head = c_void_p(handle), c_int(Operation.NON_TRANSPOSE), c_int(Operation.NON_TRANSPOSE)
        tail = c_int(algorithm), c_void_p(state)
        one, zero = map(c_void_p, one_and_zero(a.precision))
        a_, b_, c_ = map(c_void_p, (left, right, self._out))
        self._symbolic = (*head, a_, b_, c_, *tail)
        self._numeric = (*head, one, a_, b_, zero, c_, c_int(CUDA_TYPES[a.precision.name]), *tail)
        self._estimates_memory = algorithm in (SpGEMMAlg.ALG2, SpGEMMAlg.ALG3)

    def multiply(self, chunk_fraction: c_float) -> Arrays:
        library, arguments, size = self._library, self._numeric, c_size_t()
        self._with_buffers(library.cusparseSpGEMM_workEstimation, arguments)
        if self._estimates_memory:
            estimate, scratch_size = library.cusparseSpGEMM_estimateMemory, c_size_t()
            cusparse.check_status(estimate(*arguments, chunk_fraction, byref(scratch_size), None, None))
            scratch = cupy.cuda.alloc(max(scratch_size.value, 1))
            buffers = byref(scratch_size), c_void_p(scratch.ptr), byref(size)
            cusparse.check_status(estimate(*arguments, chunk_fraction, *buffers))
            del scratch
            buffer = c_void_p(self._resources.allocate(size.value))
            cusparse.check_status(library.cusparseSpGEMM_compute(*arguments, byref(size), buffer))
        else:
            self._with_buffers(library.cusparseSpGEMM_compute, arguments)
        self._allocate_result()
        cusparse.check_status(library.cusparseSpGEMM_copy(*arguments))
        return self._result

    def analyse(self) -> None:
        self._with_buffers(self._library.cusparseSpGEMMreuse_workEstimation, self._symbolic)
        self._with_buffers(self._library.cusparseSpGEMMreuse_nnz, self._symbolic, count=3)
        self._allocate_result()
        self._result[2].fill(0)  # beta is zero, but zero times a stray NaN is not.
        self._with_buffers(self._library.cusparseSpGEMMreuse_copy, self._symbolic)

    def multiply_again(self) -> Arrays:
        cusparse.check_status(self._library.cusparseSpGEMMreuse_compute(*self._numeric))
        return self._result

    def _with_buffers(self, routine: Callable[..., int], arguments: tuple, count: int = 1) -> None:
        """Call `routine` once for the sizes of its buffers, and again with the buffers."""
        sizes = [c_size_t() for _ in range(count)]
        cusparse.check_status(routine(*arguments, *[each for size in sizes for each in (byref(size), None)]))
        buffers = [each for size in sizes for each in (byref(size), c_void_p(self._resources.allocate(size.value)))]
        cusparse.check_status(routine(*arguments, *buffers))

    def _allocate_result(self) -> None:
        _, _, entries = cusparse.sp_mat_get_size(self._out)
        columns, values = cupy.empty(entries, self._index), cupy.empty(entries, self._precision.dtype)
        cusparse.csr_set_pointers(self._out, self._offsets.data.ptr, columns.data.ptr, values.data.ptr)
        self._result: Arrays = self._offsets, columns, values

    def _describe(self, shape: tuple[int, int], entries: int, pointers: list[int]) -> int:
        index = IndexType.INDEX_32I if self._index is cupy.int32 else IndexType.INDEX_64I
        types = index, index, IndexBase.ZERO, CUDA_TYPES[self._precision.name]
        return self._resources.own(cusparse.create_csr(*shape, entries, *pointers, *types), cusparse.destroy_sp_mat)


@cache
def _library() -> Any:
    """Return the same copy of the cuSPARSE library that nvmath has made its handles with."""
    library_handle(cusparse.create)
    return ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)
