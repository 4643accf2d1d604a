"""What kernels and baselines may ask of a device, and the shape in which they are called."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple, Protocol

import numpy as np

from gsparse.core.xp import Array

# How B and C lie in memory. "column" is what nn.Linear has: activations N x K and outputs N x M, each row-major.
Layout = Literal["row", "column"]

RESERVED_SHARED_BYTES = 1024  # for each block, by the driver


def address_of(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


class View(NamedTuple):
    """A 2-D array in a device's memory. Strides count elements."""

    pointer: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, array: Array) -> "View":
        """The view of a 2-D NumPy or CuPy array, which the caller keeps alive."""
        (rows, columns), (row_bytes, column_bytes) = array.shape, array.strides
        return cls(address_of(array), rows, columns, row_bytes // array.itemsize, column_bytes // array.itemsize)


@dataclass(frozen=True)
class Hardware:
    """The facts about a GPU that plans depend on."""

    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    emulated: bool = False  # so it lacks clusters, warpgroup products and the vendor's libraries
    # The defaults are an H100's.
    registers: int = 65536  # of a multiprocessor
    resident_threads: int = 2048  # the most that a multiprocessor holds
    l2_bytes: int = 50 * 2**20
    clock_mhz: int = 1980
    memory_bandwidth: int = 3_352_320  # bytes per microsecond

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """In a multiprocessor's shared memory, if each asks for so much."""
        return (self.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)


class Shape(NamedTuple):
    """How a kernel is launched."""

    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    dependent: bool = False  # may start while the stream's previous kernel still runs
    cluster: int = 1  # neighbouring blocks that run together and reach each other's shared memory


# Enqueues a kernel on a stream, given the bytes of its one parameter.
Launcher = Callable[[bytes, int], None]


class Device(Protocol):
    """A GPU or the emulator. A kernel's source defines `extern "C" __global__ void entry(const Params)`."""

    hardware: Hardware
    xp: ModuleType  # the library whose arrays lie in this device's memory
    emulated: bool

    def __hash__(self) -> int: ...

    def active(self) -> AbstractContextManager[None]:
        """Within this, `xp` allocates on this device, and the device's faults are DeviceErrors."""

    def build(self, source: str) -> object:
        """Compiles `source` into the cache, so that `launcher` is quick. Threads may call it at once."""

    def launcher(self, source: str, shape: Shape) -> Launcher: ...


Call = Callable[[int], None]  # enqueues C = A B on a stream; safe to capture in a graph once it has run eagerly


class Contender(Protocol):
    """One way to multiply by one matrix: a plan of ours, or one algorithm of a vendor's library."""

    @property
    def name(self) -> str: ...

    @property
    def layout(self) -> Layout:
        """How B and C must lie."""

    @property
    def nbytes(self) -> int:
        """The device memory that holds the matrix."""

    def bind(self, b: View, c: View) -> Call:
        """Does all the set-up that these operands allow. Raises PlanError if they are not supported."""

    def copy(self) -> "Contender":
        """The same, with the matrix in memory of its own: cold timing rotates over such copies."""
