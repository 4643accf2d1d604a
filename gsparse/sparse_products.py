"""The product of two sparse matrices, once or again and again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gsparse.errors import DeviceError, InputError
from gsparse.kernels.spgemm.phases import INT32, Analysis, Compressed, Multiplier, NotSortedCsr
from gsparse.kernels.spgemm.plan import likeliest
from gsparse.matrices.assembly import precision_holding
from gsparse.matrices.convert import to_csr
from gsparse.matrices.limits import check_size
from gsparse.operator import check_emulated_work
from gsparse.precision import FP32, FP64
from gsparse.runtime import arrays
from gsparse.runtime.devices import open_device
from gsparse.sparse_libraries import CuPy, Library, SciPy, is_legacy, library_of


def spgemm(A: Any, B: Any, *, device: str = "auto") -> Any:
    """A @ B for two SciPy, CuPy or torch sparse matrices, as sorted CSR in their library.

    The result is fp32 if both hold floats of at most 32 bits, and else fp64. Entries that cancel stay, as zeros.
    """
    setting = _Setting(A, B, open_device(_device_for(A, device)), device == "auto")
    with setting.active():
        try:
            analysis = setting.analyse_as_given(A, B)
        except NotSortedCsr:
            analysis = setting.multiplier.analyse(setting.sorted_copy(A), setting.sorted_copy(B))
        return setting.result(analysis.fill(analysis.a.values, analysis.b.values))


def prepare_spgemm(A: Any, B: Any, *, device: str = "auto") -> "PreparedProduct":
    """Does all the work on A @ B that depends only on the patterns, which must be sorted CSR without duplicates.

    Calling the result with values for A and for B, such as `A.data` and `B.data`, gives what `spgemm` would.
    """
    setting = _Setting(A, B, open_device(_device_for(A, device)), device == "auto")
    with setting.active():
        try:
            analysis = setting.analyse_as_given(A, B, copy=True)
        except NotSortedCsr:
            setting.sorted_copy(A), setting.sorted_copy(B)  # these name any fault that sorting would not cure
            raise InputError(
                "prepare_spgemm needs A and B as sorted CSR without duplicates, so that their values have one order; "
                "in SciPy and CuPy, call tocsr() and sum_duplicates()"
            ) from None
        columns = analysis.fill(analysis.a.values, analysis.b.values).columns
        analysis.a, analysis.b = analysis.a._replace(values=None), analysis.b._replace(values=None)
        setting.working.to_host(columns[:1])  # waits, since calls may come on any stream
    return PreparedProduct(setting, analysis, columns)


class PreparedProduct:
    """Multiplies matrices of two fixed patterns. `gsparse.prepare_spgemm` makes these."""

    def __init__(self, setting: "_Setting", analysis: Analysis, columns: Any) -> None:
        self._setting, self._analysis, self._columns = setting, analysis, columns

    def __call__(self, a_values: Any, b_values: Any, /) -> Any:
        """The product for these values of A's and B's entries, as a new matrix."""
        setting, analysis = self._setting, self._analysis
        with setting.active():
            a = setting.values(a_values, "A", len(analysis.a.columns))
            b = setting.values(b_values, "B", len(analysis.b.columns))
            c = analysis.fill(a, b, self._columns)
            if setting.working is setting.home:  # the caller may change the result's pattern in place
                c = c._replace(offsets=setting.home.copy(c.offsets), columns=setting.home.copy(c.columns))
            return setting.result(c)


def _device_for(A: Any, device: str) -> str:
    gpu = library_of(A).gpu
    return f"cuda:{gpu}" if gpu is not None and device == "auto" else device


class _Setting:
    """Where two operands lie (`home`), where they are multiplied (`working`), and how."""

    def __init__(self, A: Any, B: Any, device: Any, auto: bool) -> None:
        self.home: Library = library_of(A)
        if (other := library_of(B)) != self.home:
            raise InputError(f"A and B must be of one library and in one place, not of {self.home} and of {other}")
        gpu = None if device.emulated else device.index
        if self.home.gpu not in (None, gpu):
            raise InputError(f"A and B are on cuda:{self.home.gpu}, but the device is {arrays.device_name(device)}")
        self.working: Library = CuPy(gpu) if gpu is not None and self.home.gpu is None else self.home

        for name, matrix in (("A", A), ("B", B)):
            if not hasattr(matrix, "shape") or not hasattr(matrix, "dtype"):
                raise InputError(f"{name} must be a sparse matrix or a 2-D array, not a {type(matrix).__name__}")
            check_size(matrix.shape)
        (rows, inner), (b_rows, width) = A.shape, B.shape
        if inner != b_rows:
            raise InputError(f"A is {rows} x {inner}, so B needs {inner} rows, but it is {b_rows} x {width}")

        is_single = all(precision_holding(self.home.dtype_of(matrix)) is FP32 for matrix in (A, B))
        self._precision, self._legacy = FP32 if is_single else FP64, is_legacy(A)
        check_work = (lambda products: check_emulated_work(products, rows, 1)) if auto and device.emulated else None
        plan = likeliest(device.hardware, self._precision, rows)
        self.multiplier = Multiplier(device, self.working, plan, self._precision, check_work)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.multiplier.device.active():
            try:
                yield
            except MemoryError as error:
                raise DeviceError(f"there is too little memory for the product: {error}".splitlines()[0]) from None

    def analyse_as_given(self, A: Any, B: Any, copy: bool = False) -> Analysis:
        """Raises NotSortedCsr unless the operands' own arrays will do."""
        a = self._as_given(A, copy)
        return self.multiplier.analyse(a, a if B is A else self._as_given(B, copy))

    def sorted_copy(self, matrix: Any) -> Compressed:
        csr = to_csr(matrix, self._precision).moved_to(np)
        flat = csr.indptr.astype(INT32), csr.indices, csr.values
        return Compressed(csr.shape, *map(self.working.from_host, flat))

    def values(self, values: Any, owner: str, count: int) -> Any:
        role, library, dtype = f"the values of {owner}", library_of(values), self._precision.dtype
        if library.gpu != self.home.gpu or (library.gpu is not None and library != self.home):
            raise InputError(f"{role} are of {library}, but the product was prepared from {self.home}")
        if library.gpu is None:
            values, library = arrays.stored_as(arrays.host_array(values, role), role, self._precision), SciPy()
        elif library.dtype_of(values) != dtype:
            raise InputError(f"{role} have type {values.dtype}, but the product's precision is {self._precision}")
        if tuple(values.shape) != (count,):
            raise InputError(f"{owner} has {count} entries, but its values have shape {tuple(values.shape)}")
        if library.gpu is None:
            return self.working.from_host(np.require(values, dtype, ("C", "A", "W")))
        return library.converted(values, dtype)

    def result(self, c: Compressed) -> Any:
        if self.working is not self.home:
            c = Compressed(c.shape, *(self.home.from_host(self.working.to_host(array)) for array in c[1:]))
        return self.home.packed(c, self._legacy)

    def _as_given(self, matrix: Any, copy: bool) -> Compressed:
        given = self.home.unpacked(matrix)
        if given is None or not self._has_sound_arrays(given):
            raise NotSortedCsr("an operand is not CSR")
        check_size(given.shape, len(given.values))
        if self.working is not self.home:
            values = self.home.converted(given.values, self._precision.dtype)
            flat = map(self.home.to_host, (given.offsets, given.columns, values))
            return Compressed(given.shape, *map(self.working.from_host, flat))
        if copy:
            return given._replace(offsets=self.home.copy(given.offsets), columns=self.home.copy(given.columns))
        return given

    def _has_sound_arrays(self, matrix: Compressed) -> bool:
        """All that the kernels cannot check for themselves."""
        return (
            matrix.offsets.shape == (matrix.shape[0] + 1,)
            and matrix.columns.ndim == 1
            and matrix.columns.shape == matrix.values.shape
            and self.home.dtype_of(matrix.offsets).kind == self.home.dtype_of(matrix.columns).kind == "i"
        )
