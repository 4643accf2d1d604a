"""Fits the cost model to this GPU: `python -m gsparse.ops.spgemm.training MATRIX...` rewrites model.json.

Each kernel is timed alone, on the rows of A A (or A A^T) whose entries lie within a factor of four.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array

from gsparse.core.files import atomic_path
from gsparse.core.precision import FP32
from gsparse.matrices.convert import to_csr
from gsparse.matrices.reading import read
from gsparse.ops.spgemm import model, space
from gsparse.ops.spgemm.features import Groups, rows_of
from gsparse.ops.spgemm.launch import BinKernel, Kernels, LoadedLaunch
from gsparse.ops.spgemm.operation import Problem, Spgemm
from gsparse.ops.spgemm.phases import INT32, Analysis, Memory, Schedule, addresses_of, sizes_of
from gsparse.ops.spgemm.plan import ANY, Bin, SpgemmPlan
from gsparse.ops.spgemm.workload import SpgemmWorkload
from gsparse.runtime.arrays import Compressed
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.devices import open_device

_HOPELESS = 5  # a kernel that the present model thinks so many times slower than the best is not timed
_EMPTY_MICROSECONDS = 2  # that the events see of a launch, besides what the model does


class Sample(NamedTuple):
    served: Bin
    fills: bool
    groups: Groups
    time_us: float


class _TimedKernels(Kernels):
    """The kernels of a plan, with an event before and after the bins of each phase."""

    def __init__(self, device: Device, plan: SpgemmPlan) -> None:
        super().__init__(device, plan, FP32, INT32)
        self._events: dict[bool, tuple] = {}

    def load_bins(self, bins: list[BinKernel], counts: list[int]) -> list[LoadedLaunch]:
        start, end = self._events[bins is self.filling] = self.device.xp.cuda.Event(), self.device.xp.cuda.Event()
        return [(lambda *_: start.record(), b""), *super().load_bins(bins, counts), (lambda *_: end.record(), b"")]

    def time_phases(self, memory: Memory, a: Compressed, b: Compressed) -> dict[bool, float]:
        """Run one product, and return the microseconds of counting (False) and of filling (True)."""
        analysis = Analysis(Schedule(self, sizes_of(a, b)), memory, addresses_of(memory, a), addresses_of(memory, b))
        analysis.count()
        analysis.fill()
        cuda = self.device.xp.cuda
        cuda.runtime.deviceSynchronize()
        return {fills: 1e3 * cuda.get_elapsed_time(*pair) for fills, pair in self._events.items()}


def classes_of(matrix: csr_array, device: Device) -> Iterator[SpgemmWorkload]:
    """Products of some of its rows. Those with few ways come apart too, for the merges."""
    b = to_csr(matrix if matrix.shape[0] == matrix.shape[1] else matrix.T, FP32).moved_to(device.xp)
    whole = Spgemm.from_matrix(to_csr(matrix, FP32), Problem(), b).workload(device)
    rows = rows_of(whole.multiplier.analyse(whole.a, whole.b, space.general_plan(device.hardware, FP32)))
    bands = np.searchsorted([0, 32, 64, 256, 1024, 4096], rows["entries"])
    for band in np.unique(bands[bands > 0]):
        taken = 0
        for ways in (4, 8, 16, ANY) if band < 3 else (ANY,):
            chosen = np.flatnonzero((bands == band) & (rows["ways"] <= ways))
            if len(chosen) > 1.1 * taken:
                taken = len(chosen)
                yield Spgemm.from_matrix(to_csr(matrix[chosen], FP32), Problem(), b).workload(device)


def samples_of(workload: SpgemmWorkload, kernels: Mapping[bool, Sequence[Bin]]) -> Iterator[Sample]:
    groups, hardware = {False: workload.groups.while_counting(), True: workload.groups}, workload.device.hardware
    if not len(groups[False].rows):
        return
    counting, filling = (_promising(kernels[fills], groups[fills], fills, hardware) for fills in (False, True))
    if not counting or not filling:
        return
    for pair in zip_longest(counting, filling):
        bins = pair[0] or counting[0], pair[1] or filling[0]
        plan = SpgemmPlan(*((bins[fills], space.last_bin(fills, FP32, hardware)) for fills in (False, True)))  # type: ignore[arg-type]
        timed = _TimedKernels(workload.device, plan)
        runs = [timed.time_phases(workload.multiplier.memory, workload.a, workload.b) for _ in range(3)]
        for fills in runs[0]:
            if pair[fills]:
                yield Sample(bins[fills], fills, groups[fills], min(run[fills] for run in runs) - _EMPTY_MICROSECONDS)


def _promising(kernels: Sequence[Bin], groups: Groups, fills: bool, hardware: Hardware) -> list[Bin]:
    """Each sized to take all the rows."""
    most, estimates = {name: int(each.max()) for name, each in groups.most.items()}, {}
    for kernel in kernels:
        limits = {name: space.rounded(most[name], unit) for name, unit in space.capacities(kernel, fills).items()}
        served = kernel._replace(**limits)  # type: ignore[arg-type]
        if served.fits(fills, FP32, hardware) and all(most[name] <= getattr(served, name) for name in most):
            estimates[served] = model.microseconds_alone(served, fills, groups, FP32, hardware)
    ranked = sorted(estimates, key=estimates.__getitem__)
    return [each for each in ranked if estimates[each] < _HOPELESS * estimates[ranked[0]]]


def fitted(samples: Iterable[Sample], hardware: Hardware) -> dict[str, list]:
    of_kind = defaultdict(list)
    for sample in samples:
        of_kind[model.kind_of(sample.served, sample.fills)].append(sample)
    return {kind: _weights_for(of_kind[kind], hardware) for kind in sorted(of_kind)}


def _weights_for(samples: list[Sample], hardware: Hardware) -> list:
    """Positive ones, that make the errors of the logarithms small."""
    terms = np.hstack([model.terms_of(each.served, each.groups.mean) for each in samples])
    counts = [len(each.groups.rows) for each in samples]
    rows, starts = np.concatenate([each.groups.rows for each in samples]), np.cumsum([0, *counts[:-1]])
    team = np.repeat([each.served.team for each in samples], counts)
    teams = np.repeat([model.teams_at_once(each.served, each.fills, FP32, hardware) for each in samples], counts)
    times, prior = np.array([each.time_us for each in samples]), np.log(np.repeat([0.003, 0.1], len(terms)))

    def errors(logs: np.ndarray) -> np.ndarray:
        work, latency = model.row_costs(terms, np.exp(logs).reshape(2, -1), team, teams, hardware)
        total, longest = np.add.reduceat(work * rows, starts), np.maximum.reduceat(latency, starts)
        return np.append(np.log(model.phase_microseconds([total], [longest]) / times), 0.03 * (logs - prior))

    weights = np.exp(least_squares(errors, prior, loss="soft_l1", f_scale=0.1).x).reshape(2, -1)
    return [[float(f"{each:.3g}") for each in line] for line in weights]


def save(weights: dict[str, list]) -> None:
    """Kinds without samples keep the weights that they had."""
    weights = json.loads(model.WEIGHTS.read_text()) | weights
    with atomic_path(model.WEIGHTS) as draft:
        draft.write_text("{\n" + ",\n".join(f'  "{kind}": {each}' for kind, each in weights.items()) + "\n}\n")
    model.weights.cache_clear()


if __name__ == "__main__":
    gpu = open_device("cuda")
    workloads = (workload for path in sys.argv[1:] for workload in classes_of(read(path), gpu))
    save(fitted((sample for workload in workloads for sample in samples_of(workload, space.KERNELS)), gpu.hardware))
