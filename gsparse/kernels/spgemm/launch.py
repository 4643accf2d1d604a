"""A plan's kernels: their text, and launchers that are built once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gsparse.kernels.rendering import render
from gsparse.kernels.spgemm.plan import ANY, MOST_BINS, Bin, SpgemmPlan
from gsparse.precision import Precision
from gsparse.runtime.device import RESERVED_SHARED_BYTES, Device, Launcher, Shape

STEP_THREADS = 256  # of the kernels that serve all rows
_STEP_SHARED_BYTES = 512
_MOST_BLOCKS = 2**16  # past this, blocks loop
_RESIDENT_THREADS = 1280  # leaves each at least 48 registers; unbidden, ptxas spills to reach 32
_CONDITIONS = {
    "ways": "ways <= {}",
    "products": "row.products <= {}",
    "entries": "row.entries <= {}",
    "span": "row.span <= {}",
    "spread": "row.span <= {}ull * row.entries",
}


class Kernel(NamedTuple):
    source: str
    threads: int
    shared_bytes: int


class Kernels:
    """The kernels of one plan for one type of value and of index. Each is compiled when it is first needed."""

    def __init__(self, device: Device, plan: SpgemmPlan, precision: Precision, index: np.dtype) -> None:
        self.device, self.plan, self.precision, self.index = device, plan, precision, index
        self.overlap = plan.overlap and device.hardware.arch >= 90
        self._types = {"index": "int" if index.itemsize == 4 else "i64", "most_bins": MOST_BINS}
        self.survey = self._step("survey", plan.counting)
        self.regroup = self._step("regroup", plan.filling)
        self.offsets = self._step("offsets", ())
        self._built: set[Kernel] = set()
        self._launchers: dict[tuple[Kernel, int, bool], Launcher] = {}

    @cached_property
    def counting(self) -> list[Kernel]:
        return [self._bin(each, fills=False) for each in self.plan.counting]

    @cached_property
    def filling(self) -> list[Kernel]:
        return [self._bin(each, fills=True) for each in self.plan.filling]

    @cached_property
    def capacity(self) -> int:
        """All the device's memory, in bytes. What is free of it only an allocation can tell, since pools hold some."""
        if self.device.emulated:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with self.device.active():
            return self.device.xp.cuda.runtime.memGetInfo()[1]

    def build(self, kernels: Sequence[Kernel]) -> None:
        """Compiles those that are new, side by side."""
        if new := [kernel for kernel in kernels if kernel not in self._built]:
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.device.build, [kernel.source for kernel in new]))
            self._built.update(new)

    def launcher(self, kernel: Kernel, blocks: int, dependent: bool = False) -> Launcher:
        """For about so many blocks: their number is rounded up to three significant bits, so that launchers are few."""
        unit = 1 << max(blocks.bit_length() - 3, 0)
        blocks = min(max(-(-blocks // unit) * unit, 1), _MOST_BLOCKS)
        key = kernel, blocks, dependent
        if key not in self._launchers:
            shape = Shape((blocks, 1, 1), kernel.threads, kernel.shared_bytes, dependent)
            self._launchers[key] = self.device.launcher(kernel.source, shape)
        return self._launchers[key]

    def _step(self, step: str, bins: tuple[Bin, ...]) -> Kernel:
        conditions = [
            [text.format(getattr(each, name)) for name, text in _CONDITIONS.items() if getattr(each, name) != ANY]
            for each in bins
        ]
        sizes = {"threads": STEP_THREADS, "shared_bytes": _STEP_SHARED_BYTES}
        return Kernel(render("spgemm/step.cu.j2", step=step, bins=conditions, **sizes, **self._types), **sizes)

    def _bin(self, served: Bin, fills: bool) -> Kernel:
        shared_bytes = served.shared_bytes(self.precision.itemsize if fills else 0)
        hardware = self.device.hardware
        resident_blocks = min(
            min(hardware.resident_threads, _RESIDENT_THREADS) // served.threads,
            hardware.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES),
        )
        source = render(
            "spgemm/bin.cu.j2",
            # These limits only choose rows, so plans that differ in them share the kernel.
            bin=replace(served, products=ANY, spread=ANY),
            fills=fills,
            value=self.precision.ctype if fills else "float",
            depth=self.plan.depth,
            resident_blocks=max(resident_blocks, 1),
            shared_bytes=shared_bytes,
            **self._types,
        )
        return Kernel(source, served.threads, shared_bytes)


kernels_of: Callable[..., Kernels] = cache(Kernels)
