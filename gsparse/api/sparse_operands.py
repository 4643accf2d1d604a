"""Brings the operands of a sparse product to where they are multiplied, and its result back."""

import operator
from typing import Any

import numpy as np

from gsparse.api.operator import check_emulated_work
from gsparse.core.errors import InputError, PlanError
from gsparse.core.precision import FP32, FP64
from gsparse.matrices.convert import precision_holding, to_csr
from gsparse.matrices.limits import MAX_SIZE, check_size
from gsparse.ops.spgemm.libraries import HOST, Library, is_legacy, library_of, library_on
from gsparse.ops.spgemm.phases import INT32, Analysis, Compressed, Multiplier, products_of, sizes_of
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.ops.spgemm.search import best_plan
from gsparse.runtime import arrays
from gsparse.runtime.device import Device
from gsparse.tuning.planner import check_effort


class Setting:
    """Where operands of some kind lie (`home`), where they are multiplied (`working`), and in what precision."""

    def __init__(self, home: Library, device: Device, auto: bool, a_type: np.dtype, b_type: np.dtype, kind: type):
        own = library_on(device)
        if home.gpu not in (None, own.gpu):
            raise InputError(f"A and B are on cuda:{home.gpu}, but the device is {arrays.device_name(device)}")
        self.device, self.home, self.working = device, home, home if home.gpu == own.gpu else own
        self.precision = FP32 if precision_holding(a_type) is precision_holding(b_type) is FP32 else FP64
        self._legacy = is_legacy(kind)
        check_work = _check_emulated_work if auto and device.emulated else None
        self.multiplier = Multiplier(device, self.working, self.precision, check_work)

    def analyse(
        self, a: Compressed, b: Compressed, plan: SpgemmPlan | None, effort: str, repeated: bool = False
    ) -> Analysis:
        """Raises NotSortedCsr unless both operands are."""
        if plan is None:
            check_effort(effort)
            plan = best_plan(self.multiplier, a, b, effort, repeated)
        elif objection := plan.objection(sizes_of(a, b), self.precision):
            raise PlanError(f"the plan cannot serve this product: {objection}")
        return self.multiplier.analyse(a, b, plan)

    def as_given(self, matrix: Any, copy: bool = False) -> Compressed | None:
        """The operand's own arrays where they are multiplied, unless it is plain that they will not do."""
        home, given = self.home, self.home.unpacked(matrix)
        if given is None or not self._has_sound_arrays(given):
            return None
        if len(given.values) > MAX_SIZE:
            check_size(given.shape, len(given.values))
        if self.working is not home:
            flat = map(home.to_host, (given.offsets, given.columns, home.converted(given.values, self.precision.dtype)))
            return Compressed(given.shape, *map(self.working.from_host, flat))
        return given._replace(offsets=home.copy(given.offsets), columns=home.copy(given.columns)) if copy else given

    def used_in_place(self, used: Compressed, matrix: Any) -> bool:
        own = self.home.unpacked(matrix)
        return not self.multiplier.check_work and own is not None and all(map(operator.is_, used[1:], own[1:]))

    def sorted_copy(self, matrix: Any) -> Compressed:
        if copy := self.home.sorted_on_gpu(matrix, self.precision.dtype):
            return copy
        csr = to_csr(matrix, self.precision).moved_to(np)
        flat = csr.indptr.astype(INT32), csr.indices, csr.values
        return Compressed(csr.shape, *map(self.working.from_host, flat))

    def values(self, values: Any, owner: str, count: int) -> Any:
        if getattr(values, "ndim", 1) == 2:
            raise InputError(f"a prepared product takes flat values, such as {owner}.data, not a matrix")
        library, dtype = library_of(values), self.precision.dtype
        if library is not self.home and (library.gpu, self.home.gpu) != (None, None):
            raise InputError(f"the values of {owner} are of {library}, but the product was prepared from {self.home}")
        if library.gpu is None:
            role = f"the array of {owner}'s values"
            values, library = arrays.stored_as(arrays.host_array(values, role), role, self.precision), HOST
        elif library.dtype_of(values) != dtype:
            raise InputError(f"the values of {owner} have type {values.dtype}, but the product's is {self.precision}")
        if values.shape != (count,):
            raise InputError(f"{owner} has {count} entries, but its values have shape {tuple(values.shape)}")
        if library.gpu is None:
            return self.working.from_host(np.require(values, dtype, ("C", "A", "W")))
        return library.converted(values, dtype)

    def result(self, c: Compressed) -> Any:
        if self.working is not self.home:
            c = Compressed(c.shape, *(self.home.from_host(self.working.to_host(array)) for array in c[1:]))
        return self.home.packed(c, self._legacy)

    def _has_sound_arrays(self, matrix: Compressed) -> bool:
        """All that the kernels cannot check for themselves."""
        return (
            matrix.offsets.shape == (matrix.shape[0] + 1,)
            and matrix.columns.ndim == 1
            and matrix.columns.shape == matrix.values.shape
            and self.home.dtype_of(matrix.offsets).kind == self.home.dtype_of(matrix.columns).kind == "i"
        )


def _check_emulated_work(a: Compressed, b: Compressed) -> None:
    flat = (Compressed(each.shape, *map(library_of(each.values).to_host, each[1:])) for each in (a, b))
    check_emulated_work(products_of(*flat), a.shape[0], 1)
