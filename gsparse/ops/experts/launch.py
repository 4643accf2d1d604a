"""The sources and launches of this folder's kernels."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.ops.experts import directory, predictor
from gsparse.ops.rendering import render
from gsparse.ops.spmm.tiles import launch as tiles
from gsparse.ops.spmm.tiles.encoding import TilesEncoding
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.runtime.device import Device, Launcher, Shape, View, address_of

GRAIN = 8  # of a matrix's rows and columns: a block's rows, and 16 bytes of the narrowest type
COPY_BLOCKS, COPY_THREADS, COPIES_IN_FLIGHT = 32, 256, 4  # a quarter of these blocks just fill an H100's PCIe 5
NARROW_PANEL = 8  # Choices with more columns take a second kernel.

_routing = struct.Struct("2QI4x").pack


class Directory:
    def __init__(self, device: Device, layers: int, experts: int, policy: str) -> None:
        threads = 512 if experts <= 512 else 1024
        self.source = render(
            "experts/directory.cu.j2",
            policy=policy,
            layers=layers,
            experts=experts,
            threads=threads,
            one_bits=directory.ONE_BITS,
            least_chance=directory.LEAST_CHANCE,
            worth_guessing=directory.WORTH_GUESSING,
            averaged_tokens=predictor.AVERAGED_TOKENS,
        )
        self._launch = device.launcher(self.source, Shape((1, 1, 1), threads, 8 * experts + threads // 2))

    def __call__(self, addresses: Sequence[int], sizes: Sequence[int], stream: int) -> None:
        """The pointers and the numbers of its `struct Params`."""
        self._launch(struct.pack("4Q7i4x", *addresses, *sizes), stream)


class Matrices(NamedTuple):
    experts: int  # one layer's, in pinned host memory
    slots: int
    nbytes: int  # of each


def copier(device: Device, copies: int, first: Matrices, second: Matrices) -> Callable[[int], None]:
    """Enqueues the `struct Copies` at `copies`, as they are by then."""
    fields = [field for each in (first, second) for field in (each.experts, each.slots, each.nbytes // 16)]
    launch = device.launcher(copier_source(), Shape((COPY_BLOCKS, 1, 1), COPY_THREADS))
    return partial(launch, struct.pack("7Q", copies, *fields))


def copier_source() -> str:
    return render("experts/copy.cu.j2", threads=COPY_THREADS, in_flight=COPIES_IN_FLIGHT)


def locker(device: Device, lock: int) -> Callable[[int], None]:
    """Enqueues a wait for the 32-bit lock at this address, and takes it."""
    return partial(device.launcher(locker_source(), Shape((1, 1, 1), 32)), struct.pack("Q", lock))


def locker_source() -> str:
    return render("experts/lock.cu.j2")


def dense_source(shape: tuple[int, int], precision: Precision) -> str:
    return render("experts/dense.cu.j2", precision=precision, rows=shape[0], depth=shape[1], warps=GRAIN)


class DenseProducts:
    """For each choice, the matrix in its slot times its input. `pool` is the bytes of the slots, one in each row.

    If `rows` is given, only so many of each matrix are multiplied.
    """

    def __init__(
        self, device: Device, shape: tuple[int, int], precision: Precision, pool: Array, rows: int | None = None
    ) -> None:
        source, blocks = dense_source(shape, precision), (rows or shape[0]) // GRAIN
        self._launcher = cache(lambda choices: device.launcher(source, Shape((blocks, choices, 1), 32 * GRAIN)))
        self._matrices, self._nbytes = address_of(pool), pool.shape[1]

    def __call__(self, slots: int, x: int, y: int, choices: int, per_input: int, stream: int) -> None:
        self._launcher(choices)(
            _routing(slots, self._nbytes, per_input) + struct.pack("3Q", x, y, self._matrices), stream
        )


class TileProducts:
    """The same for matrices that all lie as `layout` says. A single choice may have many columns."""

    def __init__(self, device: Device, layout: TilesEncoding, pool: Array) -> None:
        first, kernel_for = replace(layout, data=pool), cache(partial(tile_kernel, layout))

        @lru_cache(maxsize=1024)
        def launch_for(choices: int, columns: int) -> tuple[Launcher, bytes]:
            plan, source = kernel_for(min(columns, NARROW_PANEL + 1))
            shape, rest, _ = tiles.arranged(plan, first, *_operands(first, columns), device.hardware, dependent=False)
            return device.launcher(source, shape._replace(grid=(shape.grid[0], choices, 1))), rest

        self._launch_for, self._nbytes = launch_for, pool.shape[1]

    def __call__(self, slots: int, x: int, y: int, choices: int, per_input: int, stream: int, columns: int = 1) -> None:
        launch, rest = self._launch_for(choices, columns)
        launch(_routing(slots, self._nbytes, per_input) + struct.pack("2Q24x2f", x, y, 1, 0) + rest, stream)


def tile_kernel(layout: TilesEncoding, columns: int) -> tuple[TilesPlan, str]:
    """Returns the plan and the source for a choice with so many columns."""
    # No block shares its rows, so no scratch memory is needed: the choices fill the GPU instead.
    panel, warps, resident = (NARROW_PANEL, 8, 16) if columns <= NARROW_PANEL else (32, 4, 8)
    quantize = str(layout.quantised.quantisation) if layout.quantised else ""
    plan = TilesPlan(layout.format, panel, k_warps=warps, resident=resident, quantize=quantize)
    return plan, tiles.source(plan, layout.precision, *_operands(layout, panel), "experts/tiles.cu.j2")


def _operands(layout: TilesEncoding, columns: int) -> tuple[View, View]:
    rows, depth = layout.shape
    return View(0, depth, columns, 1, depth), View(0, rows, columns, 1, rows)
