"""The launches of a product. The host waits twice: for the survey, and for the number of entries.

survey -> read -> count each bin -> regroup -> offsets -> read -> fill each bin
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gsparse.errors import DeviceError, InputError
from gsparse.kernels.spgemm.launch import STEP_THREADS, Kernel, Kernels, kernels_of
from gsparse.kernels.spgemm.plan import MOST_BINS, Bin, SpgemmPlan
from gsparse.precision import Precision
from gsparse.runtime.device import Device

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
MOST_NARROW_ENTRIES = 2**31 - 1  # a larger result gets 64-bit indices
_MOST_TILES = 1024
_ROW_BYTES = 16
# The three parts of `struct Params` in params.cuh: what a call fixes, what a phase fixes, and what a launch does.
_CALL, _PHASE, _LAUNCH = struct.Struct("3Q2I3Q2I4Q"), struct.Struct("4Q"), struct.Struct("2Q")


class Memory(Protocol):
    """One library's flat arrays in the device's memory, on its current stream. A full device is a MemoryError."""

    def empty(self, count: int, dtype: np.dtype) -> Any: ...

    def zeros(self, count: int, dtype: np.dtype) -> Any: ...

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        """The array itself, if it is contiguous and of this type."""

    def dtype_of(self, array: Any) -> np.dtype: ...

    def address(self, array: Any) -> int: ...

    def to_host(self, array: Any) -> np.ndarray: ...

    def stream(self) -> int: ...


class Compressed(NamedTuple):
    """CSR in the arrays of some `Memory`. Their lengths agree with the shape; their contents may be anything."""

    shape: tuple[int, int]
    offsets: Any
    columns: Any
    values: Any


class NotSortedCsr(InputError):
    """An operand's indices are out of order, repeated or out of range."""


@dataclass(frozen=True)
class Multiplier:
    device: Device
    memory: Memory
    plan: SpgemmPlan
    precision: Precision
    check_work: Callable[[int], None] | None = None  # sees the number of products before any is formed

    def analyse(self, a: Compressed, b: Compressed, wide: bool = False) -> "Analysis":
        """The symbolic phase."""
        memory = self.memory
        wide = wide or any(memory.dtype_of(each) != INT32 for each in (a.offsets, a.columns, b.offsets, b.columns))
        index = INT64 if wide else INT32
        a, b = (
            Compressed(
                each.shape,
                memory.converted(each.offsets, index),
                memory.converted(each.columns, index),
                memory.converted(each.values, self.precision.dtype),
            )
            for each in (a, b)
        )
        analysis = Analysis(kernels_of(self.device, self.plan, self.precision, index), memory, a, b)
        analysis.survey()
        if self.check_work:
            self.check_work(analysis.products)
        analysis.count()
        return analysis if wide or analysis.entries <= MOST_NARROW_ENTRIES else self.analyse(a, b, wide=True)


class Analysis:
    """What the patterns of A and B decide: C's offsets, and the bin of each row."""

    def __init__(self, kernels: Kernels, memory: Memory, a: Compressed, b: Compressed) -> None:
        self.kernels, self.memory, self.a, self.b = kernels, memory, a, b
        self.products = self.entries = 0
        self.counting: list[int] = []  # the rows in each bin
        self.filling: list[int] = []
        rows, bins = a.shape[0], max(len(kernels.plan.counting), len(kernels.plan.filling))
        self.offsets = memory.empty(rows + 1, kernels.index)
        self._tally = memory.zeros(4 + 2 * MOST_BINS, INT64)
        self._workspace = memory.empty((8 * _MOST_TILES + (_ROW_BYTES + 4 * bins) * rows) // 4, INT32)
        self._tiles = memory.address(self._workspace)
        self._rows = self._tiles + 8 * _MOST_TILES
        self._lists = self._rows + _ROW_BYTES * rows
        self._symbolic = self._call(0, 0) + _PHASE.pack(memory.address(self.offsets), 0, 0, 0)

    def survey(self) -> None:
        kernels, rows, entries = self.kernels, self.a.shape[0], len(self.a.columns)
        lanes = min(1 << (entries // max(4 * rows, 1)).bit_length(), 32)  # for about four entries each
        threads = max(rows * lanes, len(self.b.columns) // 8, self.b.shape[0] // 8)
        blocks = min(-(-threads // STEP_THREADS), 16 * kernels.device.hardware.multiprocessors)
        kernels.build((kernels.survey, kernels.regroup, kernels.offsets))
        launch = kernels.launcher(kernels.survey, blocks)
        launch(self._symbolic + _LAUNCH.pack(self._lists, lanes), self.memory.stream())

        flaws, self.products, fewest_entries, _, *counts = self.memory.to_host(self._tally).tolist()
        if flaws:
            raise NotSortedCsr("an operand is not sorted CSR without duplicates")
        if self._bytes_for(fewest_entries) > kernels.capacity:
            raise self._too_large(fewest_entries, "at least ")
        self.counting = counts[: len(kernels.plan.counting)]

    def count(self) -> None:
        kernels, rows, stream = self.kernels, self.a.shape[0], self.memory.stream()
        self._serve(kernels.plan.counting, kernels.counting, self.counting, self._symbolic, stream)
        tile = STEP_THREADS * max(-(-rows // (STEP_THREADS * _MOST_TILES)), 1)
        parameters = self._symbolic + _LAUNCH.pack(self._lists, tile)
        for kernel in (kernels.regroup, kernels.offsets):
            kernels.launcher(kernel, -(-rows // tile))(parameters, stream)

        _, _, _, self.entries, *counts = self.memory.to_host(self._tally).tolist()
        if self._bytes_for(self.entries) > kernels.capacity:
            raise self._too_large(self.entries)
        self.filling = counts[MOST_BINS : MOST_BINS + len(kernels.plan.filling)]

    def fill(self, a_values: Any, b_values: Any, known_columns: Any = None) -> Compressed:
        """Enqueues the numeric phase. The result shares this object's offsets, and any columns that it was given."""
        kernels, memory, address = self.kernels, self.memory, self.memory.address
        known = known_columns is not None
        try:
            columns = known_columns if known else memory.empty(self.entries, kernels.index)
            values = memory.empty(self.entries, kernels.precision.dtype)
        except MemoryError:
            raise self._too_large(self.entries) from None
        parameters = self._call(address(a_values), address(b_values))
        parameters += _PHASE.pack(address(self.offsets), address(columns), address(values), known)
        self._serve(kernels.plan.filling, kernels.filling, self.filling, parameters, memory.stream())
        return Compressed((self.a.shape[0], self.b.shape[1]), self.offsets, columns, values)

    def _serve(self, bins: Sequence[Bin], of_bins: list[Kernel], counts: list[int], common: bytes, stream: int) -> None:
        """Launches the bins that hold rows, the longest rows first, so that the short ones fill the gaps."""
        used = [number for number in reversed(range(len(bins))) if counts[number]]
        self.kernels.build([of_bins[number] for number in used])
        for number in used:
            blocks = -(-counts[number] * bins[number].team // bins[number].threads)
            launch = self.kernels.launcher(of_bins[number], blocks, self.kernels.overlap and number != used[0])
            launch(common + _LAUNCH.pack(self._lists + 4 * number * self.a.shape[0], counts[number]), stream)

    def _call(self, a_values: int, b_values: int) -> bytes:
        a, b, address = self.a, self.b, self.memory.address
        return _CALL.pack(
            *(address(a.offsets), address(a.columns), a_values, a.shape[0], len(a.columns)),
            *(address(b.offsets), address(b.columns), b_values, b.shape[0], len(b.columns)),
            *(address(self._tally), self._rows, self._tiles, b.shape[1]),
        )

    def _bytes_for(self, entries: int) -> int:
        index_bytes = 8 if entries > MOST_NARROW_ENTRIES else self.kernels.index.itemsize
        return entries * (index_bytes + self.kernels.precision.itemsize) + (self.a.shape[0] + 1) * index_bytes

    def _too_large(self, entries: int, bound: str = "") -> DeviceError:
        return DeviceError(
            f"the product has {bound}{entries:,} entries and needs {bound}{self._bytes_for(entries):,} bytes, "
            f"more than is free of the device's {self.kernels.capacity:,}; multiply fewer rows of A at a time"
        )
