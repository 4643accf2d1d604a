"""Holds a check's operands on a device, and compares what contenders write with what they should."""

from typing import Any, NamedTuple, Self

import numpy as np

from gsparse.core.launch import Field, LaunchConfig, Struct
from gsparse.core.protocol import Call, Inputs
from gsparse.core.xp import Array, to_host
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.family import Problem
from gsparse.ops.spmm.program import render
from gsparse.ops.spmm.verification import Check
from gsparse.runtime.device import Device, Layout, View, address_of

PARAMS = Struct(
    "Params",
    Field("const void*", "c"),
    Field("const void*", "expected", "doubles if there is a bound, else floats"),
    Field("const double*", "bound", "null if C must be exact"),
    Field("double*", "shares", "one for each warp"),
    Field("u64", "rows, columns, period"),
    Field("Format", "format", stored_as="u32"),
    Field("u32", "by_column"),
)
SOURCE = render("comparison.cu.j2", params=PARAMS)
FORMATS = ("fp16", "bf16", "fp32", "fp64")  # as in the kernel
THREADS, BLOCKS_PER_MULTIPROCESSOR, FEWEST_PER_THREAD = 256, 8, 4


class SharedOperands(NamedTuple):
    """A B and a C that several checks share."""

    b: Array
    c: Array

    @classmethod
    def empty(cls, matrix: Csr, problem: Problem, device: Device) -> "SharedOperands":
        order, storage = "C" if problem.layout == "row" else "F", matrix.precision.storage
        return cls(*(device.xp.empty((rows, problem.columns), storage, order=order) for rows in matrix.shape[::-1]))


class Comparison(Inputs):
    """One B and one C, which serve every trial of a search.

    With `shared` operands, the check may have fewer columns than they have. Its columns then repeat along them.
    """

    def __init__(self, check: Check, layout: Layout, device: Device, shared: SharedOperands | None = None) -> None:
        order = "C" if layout == "row" else "F"
        arrays = check.b, check.expected, check.bound
        check = Check(
            check.precision, *(None if each is None else device.xp.asarray(each, order=order) for each in arrays)
        )
        self.check, self._device = check, device
        self.b, self.c = shared or (
            check.b,
            device.xp.empty(check.expected.shape, check.precision.storage, order=order),
        )
        self.empty = not self.c.size
        self._nan = check.precision.pack(np.array([np.nan]))[0]
        most_blocks = BLOCKS_PER_MULTIPROCESSOR * device.hardware.multiprocessors
        blocks = min(self.c.size // (THREADS * FEWEST_PER_THREAD) + 1, most_blocks)
        self._shares = device.xp.empty(blocks * THREADS // 32, np.float64)
        self._compare = device.launcher(SOURCE, LaunchConfig((blocks, 1, 1), THREADS))
        values = {
            "c": address_of(self.c),
            "expected": address_of(check.expected),
            "bound": 0 if check.bound is None else address_of(check.bound),
            "shares": address_of(self._shares),
            "rows": self.c.shape[0],
            "columns": self.c.shape[1],
            "period": check.expected.shape[1],
            "format": FORMATS.index(check.precision.name),
            "by_column": order == "F",
        }
        self._parameters = PARAMS.pack(values)

    @property
    def args(self) -> tuple[View, View]:  # type: ignore[override]
        return View.of(self.b), View.of(self.c)

    def loaded(self) -> Self:
        """Write this check's columns into a shared B, and return the comparison."""
        if self.b is not self.check.b:
            period = self.check.b.shape[1]
            for column in range(period):
                self.b[:, column::period] = self.check.b[:, column, None]
        return self

    def poison(self) -> None:
        self.c.fill(self._nan)

    def error_of(self, call: Call) -> float:
        """Return the error of one call, on a C that starts as NaN."""
        self.loaded().poison()
        call(self._device.current_stream())
        return self.error()

    def error(self, result: Any = None) -> float:
        """Return C's largest error as a share of its bound. NaN counts as infinitely wrong."""
        self._compare(self._parameters, self._device.current_stream())
        return float(to_host(self._shares).max())
