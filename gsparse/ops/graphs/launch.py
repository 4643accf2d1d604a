"""Divides a graph's edges among threads, and launches a kernel. No kernel's source depends on a graph or its size."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from gsparse.core.errors import InputError
from gsparse.core.launch import LaunchConfig
from gsparse.core.precision import Precision
from gsparse.core.templates import make_renderer
from gsparse.ops.graphs.designs import FOR_LAYERS, WIDEST_LOAD, Design
from gsparse.runtime.device import Device, Hardware, Launcher

THREADS = 128
FAN_IN = 16  # The parts of a split row are merged so many at a time.
ROWS_PER_FILL = 8
NODES_IN_FLIGHT = 4
# So many blocks of the two kernels of `nodes.cu.j2` share a multiprocessor.
SUMMING_BLOCKS, MULTIPLYING_BLOCKS = 6, 3
RUN = 8  # A thread of `scatter.cu.j2` takes so many edges.
# Short chunks give a small graph enough threads. Long ones split fewer rows, and need less scratch memory.
LEAST_LOG_CHUNK, MOST_LOG_CHUNK = 4, 7
GRID_BITS = 5  # A grid is rounded up to so many significant bits, so that graphs of similar sizes share a launcher.
MOST_ITEMS = 2**32 - 2**28  # Kernels count in 32 bits, also in the blocks that the rounding adds.

render = make_renderer(Path(__file__).parent)


class Kernel(NamedTuple):
    design: Design
    precision: Precision
    vector: int  # A piece has so many elements.
    given: tuple[str, ...] = ()  # These are the optional operands that it takes.

    def __str__(self) -> str:
        return f"the graph kernel {self.design.name} in {self.precision} (vectors of {self.vector})"

    @property
    def source(self) -> str:
        return _source(self)

    def launch(self, device: Device, threads: int, values: Mapping[str, Any], stream: int) -> None:
        """Enqueue at least so many threads, with the value of each member of `Params`."""
        blocks = -(-threads // THREADS)
        step = 1 << max(blocks.bit_length() - GRID_BITS, 0)
        _launcher(device, self, blocks + -blocks % step)(self.design.pack(values), stream)


class Walk(NamedTuple):
    """How `rows.cu.j2` divides its work."""

    log_chunk: int
    tasks: int
    threads: int

    @classmethod
    def over(cls, height: int, edges: int, pieces: int, hardware: Hardware) -> Self:
        """Return the longest chunks that still fill the GPU."""
        per_thread = edges * pieces // (hardware.multiprocessors * hardware.resident_threads)
        log_chunk = min(max(per_thread.bit_length() - 1, LEAST_LOG_CHUNK), MOST_LOG_CHUNK)
        tasks = -(-edges >> log_chunk)
        return cls(log_chunk, tasks, checked_items((tasks + -(-height // ROWS_PER_FILL)) * pieces))


class NodeSum(NamedTuple):
    """How `nodes.cu.j2` divides its work."""

    nodes: int
    items: int
    groups: int
    log_lanes: int

    @classmethod
    def over(cls, nodes: int, items: int, blocks: int) -> Self:
        """Return as many groups as keep all threads busy, in about so many blocks at most."""
        log_lanes = min((items - 1).bit_length(), 5)
        turns, slabs = THREADS >> log_lanes, -(-items >> log_lanes)
        return cls(nodes, items, max(min(-(-nodes // (turns * NODES_IN_FLIGHT)), blocks // slabs), 1), log_lanes)

    @classmethod
    def of_groups(cls, groups: int, items: int) -> Self:
        """Return the launch that adds the groups' sums. Narrow blocks leave each thread few of them."""
        return cls(groups, items, 1, 1)

    @property
    def threads(self) -> int:
        return checked_items(self.groups * -(-self.items >> self.log_lanes) * THREADS)


def vector_for(width: int, precision: Precision) -> int:
    """Return the elements of the widest piece that divides a head."""
    return math.gcd(width, WIDEST_LOAD // precision.itemsize)


def log_lanes_for(span: int) -> int:
    """Return the size of a group in `dots.cu.j2`. With two pieces or more for each lane, it needs fewer shuffles."""
    return min(max(span.bit_length() - 2, 0), 5)


def checked_items(items: int) -> int:
    if items > MOST_ITEMS:
        raise InputError("this call is too large for one launch: divide the heads or the width among several calls")
    return items


@cache
def _source(kernel: Kernel) -> str:
    constants = {"threads": THREADS, "fan_in": FAN_IN, "rows_per_fill": ROWS_PER_FILL, "run": RUN}
    return render(kernel.design.template, **kernel._asdict(), **constants, multiplying_blocks=MULTIPLYING_BLOCKS)


@lru_cache(1024)
def _launcher(device: Device, kernel: Kernel, blocks: int) -> Launcher:
    config = LaunchConfig((blocks, 1, 1), THREADS)
    if kernel.design in FOR_LAYERS:
        shared_bytes = THREADS * kernel.design.state_bytes(kernel.precision, kernel.vector)
        config = config._replace(shared_bytes=shared_bytes, dependent=device.hardware.arch >= 90)
    return device.launcher(kernel.source, config)
