"""The product of two sparse matrices, once or again and again."""

from collections.abc import Hashable
from functools import cache
from typing import Any, NoReturn

from gsparse.api.result_pattern import ResultPattern
from gsparse.api.sparse_operands import Setting
from gsparse.core.errors import InputError, OutOfMemoryError
from gsparse.matrices.convert import to_plain_tensor
from gsparse.matrices.limits import MAX_SIZE, check_size
from gsparse.ops.spgemm import winners
from gsparse.ops.spgemm.glances import glance
from gsparse.ops.spgemm.libraries import check_parts, library_of
from gsparse.ops.spgemm.phases import Analysis, Compressed, NotSortedCsr
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.ops.spgemm.schedule import MOST_NARROW_ENTRIES, Schedule
from gsparse.refine import prepared
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.memory import Lifetime

_setting = cache(Setting)
_MOST_SHORTCUTS = 1024
_shortcuts: dict[Hashable, tuple[Setting, Schedule]] = {}


def spgemm(A: Any, B: Any, *, device: str = "auto", effort: str = "none") -> Any:
    """A @ B for two SciPy, CuPy or torch sparse matrices, as sorted CSR in their library.

    The result is fp32 if both hold floats of at most 32 bits, and else fp64. Entries that cancel stay, as zeros.
    An effort of "default" or "full" first times plans, and remembers the fastest for operands of these sizes.
    """
    return multiply(A, B, device, None, effort)


def prepare_spgemm(A: Any, B: Any, *, device: str = "auto", effort: str = "none") -> "PreparedProduct":
    """Does all the work on A @ B that depends only on the patterns, which must be sorted CSR without duplicates.

    Calling the result with values for A and for B, such as `A.data` and `B.data`, gives what `spgemm` would.
    """
    return prepare(A, B, device, None, effort)


def multiply(A: Any, B: Any, device: str, plan: SpgemmPlan | None, effort: str = "none") -> Any:
    """Operands that look like earlier ones skip the host's checks. Whatever is amiss sends them the long way."""
    left, key = glance(A), None
    right = left if B is A else glance(B)
    if left and right and isinstance(device, str) and isinstance(effort, str):
        key = left[0], right[0], device, plan, effort, winners.changes()
        if (shortcut := _shortcuts.get(key)) and shortcut[0].home.is_current():
            setting, schedule = shortcut
            try:
                analysis = Analysis(schedule, setting.home, left[1], right[1])
                analysis.count()
                if analysis.entries <= MOST_NARROW_ENTRIES:
                    return setting.result(analysis.fill())
            except (NotSortedCsr, MemoryError, RuntimeError):
                pass

    A, B = _as_plain(A, B)
    setting = _setting_for(A, B, device)
    with setting.device.active():
        try:
            try:
                a = setting.as_given(A) or setting.sorted_copy(A)
                b = a if B is A else setting.as_given(B) or setting.sorted_copy(B)
                analysis = setting.analyse(a, b, plan, effort)
                if key and setting.used_in_place(analysis.a, A) and setting.used_in_place(analysis.b, B):
                    if len(_shortcuts) >= _MOST_SHORTCUTS:
                        _shortcuts.clear()
                    _shortcuts[key] = setting, analysis.schedule
            except NotSortedCsr:
                a = setting.sorted_copy(A)
                analysis = setting.analyse(a, a if B is A else setting.sorted_copy(B), plan, effort)
            return setting.result(analysis.fill())
        except MemoryError as error:
            raise _out_of_memory(error) from None


def prepare(A: Any, B: Any, device: str, plan: SpgemmPlan | None, effort: str = "none") -> "PreparedProduct":
    A, B = _as_plain(A, B)
    setting = _setting_for(A, B, device)
    with setting.device.active():
        try:
            a = setting.as_given(A, copy=True)
            b = a if B is A else setting.as_given(B, copy=True)
            if not a or not b:
                raise NotSortedCsr("an operand is not CSR")
            winner = None if plan else prepared.recall(setting.multiplier, a, b, effort)
            analysis = setting.analyse(a, b, winner.plan if winner else plan, effort, repeated=True)
            columns = analysis.fill().columns
        except NotSortedCsr:
            setting.sorted_copy(A), setting.sorted_copy(B)  # these name any fault that sorting would not cure
            raise InputError(
                "prepare_spgemm needs A and B as sorted CSR without duplicates, so that their values have one order; "
                "in SciPy and CuPy, call tocsr() and sum_duplicates()"
            ) from None
        except MemoryError as error:
            raise _out_of_memory(error) from None
        analysis.a, analysis.b = analysis.a._replace(values=None), analysis.b._replace(values=None)
        setting.working.to_host(analysis.offsets[:1])  # waits, since calls may come on any stream
    return PreparedProduct(setting, prepared.refined(analysis, winner), columns)


class PreparedProduct:
    """Multiplies matrices of two fixed patterns. `gsparse.prepare_spgemm` makes these."""

    def __init__(self, setting: Setting, analysis: Analysis, columns: Any) -> None:
        self._setting, self._analysis, self._columns = setting, analysis, columns
        self._pattern = ResultPattern(setting, analysis.offsets, columns)
        self._lifetime = Lifetime(setting.device, analysis, columns)
        self._shape = analysis.a.shape[0], analysis.b.shape[1]
        itemsize = setting.precision.itemsize
        self._bytes = [itemsize * each for each in (*analysis.schedule.sizes[3:], analysis.entries)]  # of A, B and C
        self._looks: object = None  # of the latest arguments that kernels could use as they were

    def __call__(self, a_values: Any, b_values: Any, /, *, out: Any = None) -> Any:
        """The product for these values of A's and B's entries: a new matrix, or new values in `out`, an earlier one."""
        setting, analysis = self._setting, self._analysis
        home, in_place = setting.home, setting.working is setting.home
        left, right = glance(a_values), glance(b_values)
        result = glance(out.data) if self._pattern.is_verified(out) else None
        looks = (left[0], right[0], result[0], type(out), out.shape) if left and right and result else None
        if left and right and result and looks == self._looks and home.is_current():
            self._check_apart(left[1], right[1], result[1])
            try:
                self._enqueue(a_values, b_values, out.data)
                return out
            except (MemoryError, RuntimeError):  # the long way names it
                pass

        with setting.device.active():
            try:
                a = setting.values(a_values, "A", len(analysis.a.columns))
                b = setting.values(b_values, "B", len(analysis.b.columns))
                given = None if out is None else self._values_of(out, a, b)
                values = given if in_place and given is not None else analysis.new_entries(setting.precision.dtype)
                self._enqueue(a, b, values, None if a is a_values else a, None if b is b_values else b)
                if given is None:
                    pattern = analysis.offsets, self._columns  # the caller may change the result's in place
                    offsets, columns = map(home.copy, pattern) if in_place else pattern
                    self._pattern.remember(new := setting.result(Compressed(self._shape, offsets, columns, values)))
                    return new
                if not in_place:
                    home.to_host(given)[:] = setting.working.to_host(values)
                elif left and right and (left[1], right[1]) == (home.address(a), home.address(b)):
                    self._looks = looks
                return out
            except MemoryError as error:
                raise _out_of_memory(error) from None

    def __reduce__(self) -> NoReturn:
        raise InputError("a prepared product cannot be copied or pickled: call prepare_spgemm again")

    def _enqueue(self, a: Any, b: Any, c: Any, *temporaries: Any) -> None:
        """A graph keeps the call's temporaries. Its instances take turns, since long rows are added up in C itself."""
        stream = self._setting.working.stream()
        if capture := self._lifetime.join_capture(stream):
            with capture.turn(stream):
                panel = self._analysis.fill_again(a, b, self._columns, c)
            Lifetime(self._setting.device, panel, *temporaries).join_capture(stream)
        else:
            self._analysis.fill_again(a, b, self._columns, c)
            self._lifetime.record_call(stream)

    def _values_of(self, out: Any, a_values: Any, b_values: Any) -> Any:
        home, entries, dtype = self._setting.home, self._analysis.entries, self._setting.precision.dtype
        check_parts(out, "out")
        c = home.unpacked(out) if library_of(out) is home else None
        if c is None or c.shape != self._shape or c.values.shape != (entries,) or not home.is_writable(c.values, dtype):
            raise InputError(f"out must be an earlier result of this product, with {entries} entries of {dtype}")
        if self._setting.working is home:
            self._check_apart(*map(home.address, (a_values, b_values, c.values)))
        self._pattern.ensure(out, c)
        return c.values

    def _check_apart(self, a: int, b: int, c: int) -> None:
        a_bytes, b_bytes, c_bytes = self._bytes
        if c_bytes and (-a_bytes < a - c < c_bytes or -b_bytes < b - c < c_bytes):
            raise InputError("out shares memory with the values of A or B")


def _as_plain(A: Any, B: Any) -> tuple[Any, Any]:
    left = to_plain_tensor(A)
    return left, left if B is A else to_plain_tensor(B)


def _setting_for(A: Any, B: Any, device: str) -> Setting:
    check_parts(A, "A")
    check_parts(B, "B")
    home = library_of(A)
    if B is not A and (other := library_of(B)) is not home:
        raise InputError(f"A and B must be of one library and in one place, not of {home} and of {other}")
    for name, matrix in (("A", A), ("B", B)):
        if not hasattr(matrix, "shape") or not hasattr(matrix, "dtype"):
            raise InputError(f"{name} must be a sparse matrix or a 2-D array, not a {type(matrix).__name__}")
    left, right = A.shape, B.shape
    if not len(left) == len(right) == 2 or max(*left, *right) > MAX_SIZE:
        check_size(left), check_size(right)  # type: ignore[func-returns-value]
    if left[1] != right[0]:
        raise InputError(f"A is {left[0]} x {left[1]}, so B needs {left[1]} rows, but it is {right[0]} x {right[1]}")
    opened = _gpu_numbered(home.gpu) if home.gpu is not None and device == "auto" else open_device(device)
    return _setting(home, opened, device == "auto", home.dtype_of(A), home.dtype_of(B), type(A))  # type: ignore[arg-type]


@cache
def _gpu_numbered(index: int) -> Device:
    return open_device(f"cuda:{index}")


def _out_of_memory(error: MemoryError) -> OutOfMemoryError:
    return OutOfMemoryError(f"there is too little memory for the product: {error}".splitlines()[0])
