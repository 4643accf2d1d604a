"""SDDMM, the sampled dense product: for each entry (i, j) of a pattern, the dot product of rows i of L and j of R.

It is the gradient of a sparse product by its matrix's values. The width and the alignment decide its one plan.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.protocol import ArrayInputs, Call, Family, Operation, Runner, Workload
from gsparse.core.templates import make_renderer
from gsparse.core.xp import Array, expand_offsets
from gsparse.matrices.csr import Csr
from gsparse.ops import import_baselines, source_paths_of
from gsparse.runtime.checks import ensure_checked, is_within_rounding, random_array, sample_values
from gsparse.runtime.device import Device, Hardware, Launcher, address_of

THREADS = 256
DEPTH = 4  # A group of lanes has so many entries in flight.
WIDEST_LOAD = 16
REFERENCE_TERMS = 2**22  # The reference forms so many products at a time.

PARAMS = Struct(
    "Params",
    Field("const Piece*", "left", "the pattern's rows x pieces"),
    Field("const Piece*", "right", "the pattern's columns x pieces"),
    Field("const u32*", "rows", "the row of each entry"),
    Field("const u32*", "columns", "the column of each entry"),
    Field("Element*", "result"),
    Field("u32", "entries, pieces"),
)
_pack = PARAMS.packer(*PARAMS.names)
render = make_renderer(Path(__file__).parent)


@dataclass(frozen=True)
class Problem:
    """The call that a plan is for. L and R are row-major and contiguous."""

    columns: int  # This is the width of L and R.


@dataclass(frozen=True)
class SddmmPlan:
    lanes: int  # So many threads share an entry.
    vector: int  # A thread loads so many adjacent elements at once.

    name = "sampled"
    deterministic = True

    @classmethod
    def for_rows(cls, width: int, alignment: int, precision: Precision) -> Self:
        """Return the plan for rows of this width that begin on multiples of `alignment` bytes."""
        vector = alignment // precision.itemsize
        return cls(min(1 << max(width // vector - 1, 0).bit_length(), 32), vector)

    def __str__(self) -> str:
        return f"{self.name} ({self.lanes} lanes, vectors of {self.vector})"

    def config(self, entries: int) -> LaunchConfig:
        return LaunchConfig((-(-entries // (THREADS // self.lanes * DEPTH)), 1, 1), THREADS)


class Sampled(Family):
    name, plan_type, strategies = "sampled", SddmmPlan, ("sampled",)

    def plans(self, operation: "Sddmm", hardware: Hardware, strategy: str) -> list[SddmmPlan]:
        width, precision = operation.problem.columns, operation.precision
        return [SddmmPlan.for_rows(width, alignment_of(width * precision.itemsize), precision)]


class Sddmm(Operation):
    """The sampled product on one pattern. A runner takes the arrays L and R, and one for the entries' results."""

    name = "sddmm"
    Problem = Problem
    families = (Sampled(),)
    baselines = ("cusparse",)
    unused_settings = ("plan", "layout", "quantize")

    def __init__(self, matrix: Csr, problem: Any) -> None:
        self.matrix, self.problem, self.precision = matrix, problem, matrix.precision

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.matrix.shape, self.matrix.nnz, self.problem.columns

    @classmethod
    def source_paths(cls) -> list[Path]:
        return source_paths_of("sddmm")

    def sources(self, plan: SddmmPlan, hardware: Hardware) -> list[str]:
        return [source(self.precision, plan.lanes, plan.vector)]

    def prepare(self, plan: SddmmPlan, device: Device, coordinates: tuple[Array, Array] | None = None) -> "SddmmRunner":
        """Return a plan's runner. A caller may pass each entry's row and column on the device, in 32 bits each."""
        if coordinates is None:
            with device.active():
                coordinates = _coordinates(self.matrix.moved_to(device.xp))
        return SddmmRunner(plan, self.precision, self.problem.columns, device, coordinates)

    def workload(self, device: Device) -> "SddmmWorkload":
        return SddmmWorkload(self, device)

    def unsupported(self, plan: SddmmPlan, hardware: Hardware) -> str | None:
        return f"its vectors of {plan.vector} do not divide the width" if self.problem.columns % plan.vector else None

    def check_kernels(self, plan: SddmmPlan, device: Device) -> None:
        _check_kernel(plan, self.precision, device)


class SddmmRunner(Runner):
    """A plan with the row and the column of each entry on a device."""

    def __init__(
        self, plan: SddmmPlan, precision: Precision, width: int, device: Device, coordinates: tuple[Array, Array]
    ) -> None:
        self._plan, self._precision, self._device, self._is_checked = plan, precision, device, False
        self._entries, self._pieces = len(coordinates[0]), width // plan.vector
        self._pattern, (self._rows, self._columns) = coordinates, map(address_of, coordinates)

    def __call__(self, left: int, right: int, result: int, stream: int) -> None:
        """Enqueue the product at these addresses, for at least one entry. The first call checks the kernel."""
        if not self._is_checked:
            _check_kernel(self._plan, self._precision, self._device, stream)
            self._is_checked = True
        self._launcher(_pack(left, right, self._rows, self._columns, result, self._entries, self._pieces), stream)

    @property
    def name(self) -> str:
        return self._plan.name

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._pattern)

    def bind(self, left: Array, right: Array, result: Array) -> Call:
        launches = self.launches(left, right, result)
        return partial(self._launcher, launches[0].pack()) if launches else lambda stream: None

    def launches(self, left: Array, right: Array, result: Array) -> list[Any]:
        plan, addresses = self._plan, map(address_of, (left, right, *self._pattern, result))
        values = dict(zip(PARAMS.names, (*addresses, self._entries, self._pieces), strict=True))
        launch = Launch(source(self._precision, plan.lanes, plan.vector), plan.config(self._entries), PARAMS, values)
        return [launch] if self._entries else []

    @cached_property
    def _launcher(self) -> Launcher:
        plan = self._plan
        return self._device.launcher(source(self._precision, plan.lanes, plan.vector), plan.config(self._entries))


class SddmmWorkload(Workload):
    """Seeded L and R, with a float64 reference."""

    def __init__(self, operation: Sddmm, device: Device) -> None:
        super().__init__(operation, device)
        xp, precision, width = device.xp, operation.precision, operation.problem.columns
        with device.active():
            rows, columns = _coordinates(operation.matrix.moved_to(xp))
            shapes = ((size, width) for size in operation.matrix.shape)
            left, right = (random_array(shape, precision, xp, seed) for seed, shape in enumerate(shapes))
            expected, magnitude = xp.empty((2, len(rows)))
            step = -(-REFERENCE_TERMS // width)
            for some in (slice(start, start + step) for start in range(0, len(rows), step)):
                terms = precision.unpack(left[rows[some]]).astype(np.float64) * precision.unpack(right[columns[some]])
                expected[some], magnitude[some] = terms.sum(axis=1), abs(terms).sum(axis=1)
            result = xp.empty(len(rows), precision.storage)
            self._inputs = ArrayInputs((left, right, result), expected, magnitude, width, precision)

    def inputs(self, runner: Any) -> ArrayInputs:
        return self._inputs

    def baseline(self, name: str) -> list[Runner]:
        matrix, cusparse = self.operation.matrix, import_baselines("sddmm", name)
        return [cusparse.CusparseSddmm(matrix.moved_to(self.device.xp))] if 0 < matrix.nnz < 2**31 else []

    def retry(self, runner: Any) -> Runner | None:
        return None if runner.zeroing else replace(runner, zeroing=True)


@cache
def source(precision: Precision, lanes: int, vector: int) -> str:
    return render(
        "kernel.cu.j2", params=PARAMS, precision=precision, lanes=lanes, vector=vector, threads=THREADS, depth=DEPTH
    )


def alignment_of(*addresses_and_sizes: int) -> int:
    """Return the bytes of the widest load that divides all these addresses and sizes."""
    return next(size for size in (WIDEST_LOAD, 8, 4, 2, 1) if not any(each % size for each in addresses_and_sizes))


def _coordinates(matrix: Csr) -> tuple[Array, Array]:
    return expand_offsets(matrix.indptr).astype(np.uint32), matrix.indices.astype(np.uint32)


def _check_kernel(plan: SddmmPlan, precision: Precision, device: Device, stream: int = 0) -> None:
    def is_right(own_stream: int) -> bool:
        """Use entries that fill more than one block, and rows of which the lanes take unequal shares."""
        entries, width = THREADS // plan.lanes * DEPTH + 7, (2 * plan.lanes + 1) * plan.vector
        (left, wide_left), (right, wide_right) = (sample_values((20, width), precision, seed) for seed in (0, 1))
        rows, columns = np.random.default_rng(0).integers(0, 20, (2, entries), np.uint32)
        arrays = list(map(device.xp.asarray, (left, right, precision.pack(np.full(entries, np.nan)))))
        runner = SddmmRunner(plan, precision, width, device, (device.xp.asarray(rows), device.xp.asarray(columns)))
        runner.bind(*arrays)(own_stream)
        terms = wide_left[rows] * wide_right[columns]
        return is_within_rounding(arrays[-1], terms.sum(axis=1), abs(terms).sum(axis=1), precision)

    name = f"the sampled product in {precision} ({plan.lanes} lanes, vectors of {plan.vector})"
    ensure_checked(device, [source(precision, plan.lanes, plan.vector)], name, is_right, stream)
