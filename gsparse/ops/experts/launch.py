"""The sources and launches of the expert cache's kernels: its directory, copies, lock and products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

from gsparse.core.launch import Field, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.ops.experts import directory, predictor
from gsparse.ops.spmm.program import render
from gsparse.ops.spmm.tiles import launch as tiles
from gsparse.ops.spmm.tiles.encoding import TilesEncoding
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.runtime.device import Device, Launcher, View, address_of

GRAIN = 8  # An expert's rows and columns are multiples of this: a block's rows, and 16 bytes of the narrowest type.
COPY_BLOCKS, COPY_THREADS, COPIES_IN_FLIGHT = 32, 256, 4  # A quarter of these blocks just fill an H100's PCIe 5.
NARROW_PANEL = 8  # Choices with more columns take a second kernel.

_DIRECTORY_PARAMS = Struct(
    "Params",
    Field("State*", "state"),
    Field("const int*", "table", "the predictor's weights, or the oracle's future"),
    Field("const i64*", "chosen", "tokens x k"),
    Field("int*", "slots", "the slot of each choice"),
    Field("int", "table_rows, slot_count, layer, tokens, choices"),
    Field("int", "first, last", "the experts that this round serves"),
)
_MATRICES = Struct(
    "Matrices",
    Field("const uint4*", "experts", "one layer's experts, on the host"),
    Field("uint4*", "slots"),
    Field("u64", "length", "of each matrix, in units of 16 bytes"),
)
_COPY_PARAMS = Struct(
    "Params", Field("const int*", "list", "a count, followed by so many Copy"), Field(_MATRICES, "first, second")
)
_LOCK_PARAMS = Struct("Params", Field("u32*", "lock"))
_ROUTING = Struct(
    "Routing",
    Field("const int*", "slots", "the slot of each choice; a negative one gives zeros"),
    Field("u64", "slot_bytes"),
    Field("u32", "choices_per_input"),
)
_DENSE_PARAMS = Struct(
    "Params",
    Field(_ROUTING, "routing"),
    Field("const Piece*", "x", "inputs x DEPTH"),
    Field("Element*", "y", "choices x ROWS"),
    Field("const u8*", "matrices"),
)
_TILE_PARAMS = Struct(
    "Params",
    Field(_ROUTING, "routing"),
    Field(Struct("TileParams", *tiles.PARAMS.fields), "first", "for the first slot and the first choice"),
)

_pack_directory = _DIRECTORY_PARAMS.packer(*_DIRECTORY_PARAMS.names)
_pack_dense = _DENSE_PARAMS.packer("routing", "x", "y", "matrices")
_pack_routing, _pack_operands = _TILE_PARAMS.packer("routing"), tiles.PARAMS.packer("call")


class Directory:
    """The directory's kernel, loaded on a device."""

    def __init__(self, device: Device, layers: int, experts: int, policy: str) -> None:
        threads = 512 if experts <= 512 else 1024
        self.source = render(
            "experts/directory.cu.j2",
            params=_DIRECTORY_PARAMS,
            policy=policy,
            layers=layers,
            experts=experts,
            threads=threads,
            one_bits=directory.ONE_BITS,
            least_chance=directory.LEAST_CHANCE,
            worth_guessing=directory.WORTH_GUESSING,
            averaged_tokens=predictor.AVERAGED_TOKENS,
        )
        self._launch = device.launcher(self.source, LaunchConfig((1, 1, 1), threads, 8 * experts + threads // 2))

    def __call__(self, addresses: Sequence[int], sizes: Sequence[int], stream: int) -> None:
        """Enqueue one round, given the pointers and the numbers of its `struct Params`."""
        self._launch(_pack_directory(*addresses, *sizes), stream)


class Matrices(NamedTuple):
    """The addresses of one kind of matrix of a layer's experts."""

    experts: int  # They lie in pinned host memory.
    slots: int
    nbytes: int  # The size of each matrix.


def copier(device: Device, copies: int, first: Matrices, second: Matrices) -> Callable[[int], None]:
    """Return a function that enqueues the copies which the `struct Copies` at `copies` lists when they run."""
    matrices = [(each.experts, each.slots, each.nbytes // 16) for each in (first, second)]
    launch = device.launcher(copier_source(), LaunchConfig((COPY_BLOCKS, 1, 1), COPY_THREADS))
    return partial(launch, _COPY_PARAMS.pack({"list": copies, "first": matrices[0], "second": matrices[1]}))


def copier_source() -> str:
    return render("experts/copy.cu.j2", params=_COPY_PARAMS, threads=COPY_THREADS, in_flight=COPIES_IN_FLIGHT)


def locker(device: Device, lock: int) -> Callable[[int], None]:
    """Return a function that enqueues a kernel which waits for the 32-bit lock at this address, and takes it."""
    return partial(device.launcher(locker_source(), LaunchConfig((1, 1, 1), 32)), _LOCK_PARAMS.pack({"lock": lock}))


def locker_source() -> str:
    return render("experts/lock.cu.j2", params=_LOCK_PARAMS)


def dense_source(shape: tuple[int, int], precision: Precision) -> str:
    return render(
        "experts/dense.cu.j2", routed=_DENSE_PARAMS, precision=precision, rows=shape[0], depth=shape[1], warps=GRAIN
    )


class DenseProducts:
    """A kernel that multiplies each choice's input by the dense matrix in its slot.

    `pool` holds the bytes of the slots, one in each row. If `rows` is given, only so many rows are multiplied.
    """

    def __init__(
        self, device: Device, shape: tuple[int, int], precision: Precision, pool: Array, rows: int | None = None
    ) -> None:
        source, blocks = dense_source(shape, precision), (rows or shape[0]) // GRAIN
        self._launcher = cache(lambda choices: device.launcher(source, LaunchConfig((blocks, choices, 1), 32 * GRAIN)))
        self._matrices, self._nbytes = address_of(pool), pool.shape[1]

    def __call__(self, slots: int, x: int, y: int, choices: int, per_input: int, stream: int) -> None:
        self._launcher(choices)(_pack_dense(slots, self._nbytes, per_input, x, y, self._matrices), stream)


class TileProducts:
    """A kernel that multiplies each choice's input by the compressed matrix in its slot.

    All matrices are laid out as `layout` says. A single choice may have many columns.
    """

    def __init__(self, device: Device, layout: TilesEncoding, pool: Array) -> None:
        first, kernel_for = replace(layout, data=pool), cache(partial(tile_kernel, layout))

        @lru_cache(maxsize=1024)
        def launch_for(choices: int, columns: int) -> tuple[Launcher, bytes]:
            plan, source = kernel_for(min(columns, NARROW_PANEL + 1))
            b, c = _operands(first, columns)
            config, values, _ = tiles.configure(plan, first, b, c, device.hardware, dependent=False)
            config = config._replace(grid=(config.grid[0], choices, 1))
            return device.launcher(source, config), tiles.PARAMS.pack(values)

        self._launch_for, self._nbytes = launch_for, pool.shape[1]

    def __call__(self, slots: int, x: int, y: int, choices: int, per_input: int, stream: int, columns: int = 1) -> None:
        launch, rest = self._launch_for(choices, columns)
        launch(_pack_routing(slots, self._nbytes, per_input) + _pack_operands(x, y, 0, 0, 0, 1, 0) + rest, stream)


def tile_kernel(layout: TilesEncoding, columns: int) -> tuple[TilesPlan, str]:
    """Return the plan and the source for a choice with so many columns."""
    # No block shares its rows, so no scratch memory is needed: the choices fill the GPU instead.
    panel, warps, resident = (NARROW_PANEL, 8, 16) if columns <= NARROW_PANEL else (32, 4, 8)
    quantize = str(layout.quantised.quantisation) if layout.quantised else ""
    plan = TilesPlan(layout.format, panel, k_warps=warps, resident=resident, quantize=quantize)
    return plan, tile_source(plan, layout.precision, *_operands(layout, panel))


def tile_source(plan: TilesPlan, precision: Precision, b: View, c: View) -> str:
    return tiles.source(plan, precision, b, c, "experts/tiles.cu.j2", routed=_TILE_PARAMS)


def _operands(layout: TilesEncoding, columns: int) -> tuple[View, View]:
    rows, depth = layout.shape
    return View(0, depth, columns, 1, depth), View(0, rows, columns, 1, rows)
