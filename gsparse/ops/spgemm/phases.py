"""The launches of a product. The host waits for the number of entries, and unless the plan is blind, for the survey.

survey -> (wait) -> count each bin -> regroup -> wait -> fill each bin

Small products take less time on the GPU than here, so this code does little for each call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.core.xp import namespace
from gsparse.ops.spgemm.launch import CALL_PARAMS, MOST_TILES, Kernels, Launch, kernels_of
from gsparse.ops.spgemm.mailbox import Mailbox
from gsparse.ops.spgemm.plan import MOST_BINS, Sizes, SpgemmPlan
from gsparse.ops.spgemm.schedule import MOST_NARROW_ENTRIES, Schedule, schedule_of
from gsparse.runtime.arrays import Compressed
from gsparse.runtime.device import Device

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
Addresses = tuple[int, int, int]  # of an operand's offsets, columns and values

_pack_head = CALL_PARAMS.packer(*CALL_PARAMS.names[:-3])
_pack_result = CALL_PARAMS.packer("c_columns", "c_values", "c_columns_known")
_NO_RESULT = _pack_result(0, 0, 0)
_COUNTING, _FILLING = 3, 3 + MOST_BINS  # where the tally has the rows in each bin


class Memory(Protocol):
    """One library's flat arrays in the device's memory, on its current stream. A full device is a MemoryError."""

    def empty(self, count: int, dtype: np.dtype) -> Any: ...

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        """The array itself, if it is contiguous and of this type."""

    def dtype_of(self, array: Any) -> np.dtype: ...

    def address(self, array: Any) -> int: ...

    def to_host(self, array: Any) -> np.ndarray: ...

    def stream(self) -> int: ...


class NotSortedCsr(InputError):
    """An operand's indices are out of order, repeated or out of range."""


def sizes_of(a: Compressed, b: Compressed) -> Sizes:
    return Sizes(*a.shape, b.shape[1], len(a.columns), len(b.columns))


def products_of(a: Compressed, b: Compressed) -> int:
    """Of sound operands in NumPy or CuPy arrays."""
    return int(namespace(b.offsets).diff(b.offsets)[a.columns].sum(dtype=np.int64))


class Multiplier(NamedTuple):
    device: Device
    memory: Memory
    precision: Precision
    check_work: Callable[[Compressed, Compressed], None] | None = None  # sees sound operands before any product

    def analyse(self, a: Compressed, b: Compressed, plan: SpgemmPlan, wide: bool = False) -> "Analysis":
        """The symbolic phase."""
        memory, precision = self.memory, self.precision
        dtype_of = memory.dtype_of
        if not wide:
            wide = not dtype_of(a.offsets) == dtype_of(a.columns) == dtype_of(b.offsets) == dtype_of(b.columns) == INT32
        index = INT64 if wide else INT32
        left = _converted(memory, a, index, precision.dtype)
        right = left if b is a else _converted(memory, b, index, precision.dtype)
        schedule = schedule_of(kernels_of(self.device, plan, precision, index), sizes_of(a, b))
        analysis = Analysis(schedule, memory, addresses_of(memory, left), addresses_of(memory, right))
        analysis.a, analysis.b = left, right
        analysis.count(self.check_work and partial(self.check_work, left, right))
        return analysis if wide or analysis.entries <= MOST_NARROW_ENTRIES else self.analyse(a, b, plan, wide=True)


def _converted(memory: Memory, matrix: Compressed, index: np.dtype, dtype: np.dtype) -> Compressed:
    converted, (shape, offsets, columns, values) = memory.converted, matrix
    return Compressed(shape, converted(offsets, index), converted(columns, index), converted(values, dtype))


def addresses_of(memory: Memory, matrix: Compressed) -> Addresses:
    return memory.address(matrix.offsets), memory.address(matrix.columns), memory.address(matrix.values)


class Analysis:
    """What the patterns of A and B decide: C's offsets, and the bin of each row."""

    a: Compressed  # these keep the operands alive, unless the caller does
    b: Compressed
    entries: int
    counting: list[int]  # the rows in each bin
    filling: list[int]
    _again: tuple[Kernels | None, list[Launch]] = None, []

    def __init__(self, schedule: Schedule, memory: Memory, a: Addresses, b: Addresses) -> None:
        self.schedule, self.memory, self._a, self._b = schedule, memory, a, b
        self.kernels = kernels = schedule.kernels
        self.offsets = memory.empty(schedule.sizes[0] + 1, kernels.index)
        self.workspace = memory.empty(schedule.workspace_words, INT32)  # it begins with each `Row`
        self._panel = memory.empty(schedule.panel_values, kernels.precision.dtype) if schedule.panel_values else None
        self._own = memory.address(self.workspace), memory.address(self.offsets)
        self._most_entries = kernels.capacity // kernels.entry_bytes

    def count(self, check_work: Callable[[], None] | None = None) -> None:
        kernels, stream = self.kernels, self.memory.stream()
        try:
            mailbox = kernels.mailboxes.pop()
        except IndexError:
            mailbox = Mailbox(kernels.device)
        self._head = self._packed(self._a[2], self._b[2], self._panel, mailbox.addresses)
        common, tally = self._head + _NO_RESULT, None
        try:
            if self.schedule.blind and not check_work:
                for launch, own in self.schedule.blind:
                    launch(common + own, stream)
                tally = mailbox.receive(stream)
            if not tally or tally[_COUNTING + len(kernels.blind)]:  # or the last bin had rows after all
                tally = self._count_as_surveyed(common, mailbox, stream, check_work)
        except BaseException:
            mailbox.settle(stream)  # and it is dropped, since its tally may not be zero
            raise
        kernels.mailboxes.append(mailbox)

        self._check(tally)
        self.entries, self.counting = tally[2], tally[_COUNTING : _COUNTING + len(kernels.counting)]
        self.filling = tally[_FILLING : _FILLING + len(kernels.filling)]
        if self.entries > self._most_entries:
            raise self.schedule.too_large(self.entries)

    def fill(self) -> Compressed:
        """Enqueues the numeric phase. The result shares this object's offsets."""
        kernels, memory = self.kernels, self.memory
        columns, values = self.new_entries(kernels.index), self.new_entries(kernels.precision.dtype)
        common, stream = self._head + _pack_result(memory.address(columns), memory.address(values), 0), memory.stream()
        for launch, own in kernels.launches(kernels.filling, self.filling):
            launch(common + own, stream)
        self._panel = None
        return Compressed((self.schedule.sizes.rows, self.schedule.sizes.width), self.offsets, columns, values)

    def fill_again(self, a_values: Any, b_values: Any, columns: Any, values: Any) -> Any:
        """Enqueues the numeric phase for other values, given the columns that `fill` found. Returns any panel."""
        kernels, memory, address, count = self.kernels, self.memory, self.memory.address, self.schedule.panel_values
        if self._again[0] is not kernels:
            adding = kernels.launches(kernels.counting, self.counting) if count else []
            self._again = kernels, adding + kernels.launches(kernels.filling, self.filling)
        panel = memory.empty(count, kernels.precision.dtype) if count else None
        head = self._packed(address(a_values), address(b_values), panel, (0, 0))
        common, stream = head + _pack_result(address(columns), address(values), 1), memory.stream()
        for launch, own in self._again[1]:
            launch(common + own, stream)
        return panel

    def new_entries(self, dtype: np.dtype) -> Any:
        try:
            return self.memory.empty(self.entries, dtype)
        except MemoryError:
            raise self.schedule.too_large(self.entries) from None

    def _count_as_surveyed(
        self, common: bytes, mailbox: Mailbox, stream: int, check_work: Callable[[], None] | None
    ) -> list[int]:
        launch, own = self.schedule.survey
        launch(common + own, stream)
        self._check(tally := mailbox.receive(stream))
        if check_work:
            check_work()
        for launch, own in (*self.kernels.launches(self.kernels.counting, tally[_COUNTING:]), self.schedule.regroup):
            launch(common + own, stream)
        return mailbox.receive(stream)

    def _check(self, tally: list[int]) -> None:
        if tally[0]:
            raise NotSortedCsr("an operand is not sorted CSR without duplicates")
        if tally[1] > self._most_entries:
            raise self.schedule.too_large(tally[1], "at least ")

    def _packed(self, a_values: int, b_values: int, panel: Any, mailbox: tuple[int, int]) -> bytes:
        a, b, (start, offsets) = self._a, self._b, self._own
        rows, inner, width, a_entries, b_entries = self.schedule.sizes
        tiles = start + 16 * rows
        return _pack_head(
            a[0], a[1], a_values, rows, a_entries,
            b[0], b[1], b_values, inner, b_entries,
            mailbox[0], mailbox[1], start, tiles, tiles + 8 * MOST_TILES,
            0 if panel is None else self.memory.address(panel), width, self._most_entries, offsets,
        )  # fmt: skip
