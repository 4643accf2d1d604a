"""Times SpGEMM's kernels, and fits the weights of its cost model to those times. The study `spgemm_model` runs this.

Each kernel is timed alone, on those rows of A A (or A A^T) whose numbers of entries lie within a factor of four.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array

from gsparse.core.files import write_atomically
from gsparse.core.precision import FP32
from gsparse.matrices.convert import to_csr
from gsparse.ops.spgemm import model
from gsparse.ops.spgemm.launch import BinKernel, Kernels, LoadedLaunch
from gsparse.ops.spgemm.model import Groups, row_features
from gsparse.ops.spgemm.operation import Problem, Spgemm
from gsparse.ops.spgemm.phases import INT32, Analysis, Schedule, addresses_of, sizes_of
from gsparse.ops.spgemm.plan import ANY, KERNELS, Bin, SpgemmPlan, capacities, general_plan, last_bin, round_limit
from gsparse.ops.spgemm.workload import SpgemmWorkload
from gsparse.runtime.arrays import Compressed, Library
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.timing import timing_lock

_CUTOFF = 5  # A kernel is not timed if the present model expects it to be so many times slower than the best.
_EVENT_MICROSECONDS = 2  # The events add so much to a launch, beyond what the model counts.
_ENTRY_BOUNDS = (0, 32, 64, 256, 1024, 4096)  # These divide the rows of C into classes by their number of entries.
_REPEATS = 3


class Sample(NamedTuple):
    """The time that one bin's kernel took to count or to fill some groups of rows."""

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

    def time_phases(self, library: Library, a: Compressed, b: Compressed) -> dict[bool, float]:
        """Run one product, and return the microseconds of counting (False) and of filling (True)."""
        analysis = Analysis(Schedule(self, sizes_of(a, b)), library, addresses_of(library, a), addresses_of(library, b))
        analysis.count()
        analysis.fill()
        cuda = self.device.xp.cuda
        cuda.runtime.deviceSynchronize()
        return {fills: 1e3 * cuda.get_elapsed_time(*pair) for fills, pair in self._events.items()}


def split_rows(matrix: csr_array, device: Device) -> Iterator[tuple[str, SpgemmWorkload]]:
    """Yield a description and a product for each class of rows.

    Short rows are also split by their number of entries in A, which is the number of ways that a merge needs.
    """
    b = to_csr(matrix if matrix.shape[0] == matrix.shape[1] else matrix.T, FP32).moved_to(device.xp)
    whole = Spgemm.from_matrix(to_csr(matrix, FP32), Problem(), b).workload(device)
    rows = row_features(whole.multiplier.analyse(whole.a, whole.b, general_plan(device.hardware, FP32)))
    bands = np.searchsorted(_ENTRY_BOUNDS, rows["entries"])
    for band in np.unique(bands[bands > 0]):
        taken = 0
        for ways in (4, 8, 16, ANY) if band < 3 else (ANY,):
            chosen = np.flatnonzero((bands == band) & (rows["ways"] <= ways))
            if len(chosen) > 1.1 * taken:
                taken = len(chosen)
                label = f"from {_ENTRY_BOUNDS[band - 1] + 1} entries" + (f", up to {ways} ways" if ways != ANY else "")
                yield label, Spgemm.from_matrix(to_csr(matrix[chosen], FP32), Problem(), b).workload(device)


def sample_kernels(workload: SpgemmWorkload, known_us: Callable[[Bin, bool], float | None]) -> Iterator[Sample]:
    """Yield a sample of each promising kernel. A kernel is timed unless `known_us` returns its time."""
    groups, hardware = {False: workload.groups.while_counting(), True: workload.groups}, workload.device.hardware
    if not len(groups[False].rows):
        return
    kernels = {fills: _list_promising(KERNELS[fills], groups[fills], fills, hardware) for fills in groups}
    if not all(kernels.values()):
        return
    untimed: dict[bool, list[Bin]] = {False: [], True: []}
    for fills, bins in kernels.items():
        for served in bins:
            if (time_us := known_us(served, fills)) is None:
                untimed[fills].append(served)
            else:
                yield Sample(served, fills, groups[fills], time_us)
    # One product times a counting kernel and a filling one. A phase that has none left runs its best again.
    for pair in zip_longest(untimed[False], untimed[True]):
        times = time_phases(workload, pair[False] or kernels[False][0], pair[True] or kernels[True][0])
        yield from (Sample(pair[fills], fills, groups[fills], times[fills]) for fills in times if pair[fills])


def time_phases(workload: SpgemmWorkload, counting: Bin, filling: Bin) -> dict[bool, float]:
    """Return the least microseconds of counting (False) and of filling (True) all rows with these bins."""
    device = workload.device
    last_counting, last_filling = (last_bin(fills, FP32, device.hardware) for fills in (False, True))
    kernels = _TimedKernels(device, SpgemmPlan((counting, last_counting), (filling, last_filling)))
    with timing_lock(device):
        runs = [kernels.time_phases(workload.multiplier.library, workload.a, workload.b) for _ in range(_REPEATS)]
    return {fills: round(min(run[fills] for run in runs) - _EVENT_MICROSECONDS, 2) for fills in runs[0]}


def _list_promising(kernels: Sequence[Bin], groups: Groups, fills: bool, hardware: Hardware) -> list[Bin]:
    """Return the kernels that are worth timing, each sized to take all the rows, with the likely fastest first."""
    maximum, estimates = {name: int(each.max()) for name, each in groups.maximum.items()}, {}
    for kernel in kernels:
        limits = {name: round_limit(maximum[name], unit) for name, unit in capacities(kernel, fills).items()}
        served = kernel._replace(**limits)  # type: ignore[arg-type]
        if served.fits(fills, FP32, hardware) and all(maximum[name] <= getattr(served, name) for name in maximum):
            estimates[served] = model.microseconds_alone(served, fills, groups, FP32, hardware)
    ranked = sorted(estimates, key=estimates.__getitem__)
    return [each for each in ranked if estimates[each] < _CUTOFF * estimates[ranked[0]]]


def fit_weights(samples: Iterable[Sample], hardware: Hardware) -> dict[str, list]:
    """Return the weights for each kind of bin that has samples."""
    of_kind = defaultdict(list)
    for sample in samples:
        of_kind[model.kind_of(sample.served, sample.fills)].append(sample)
    return {kind: _fit_kind(of_kind[kind], hardware) for kind in sorted(of_kind)}


def _fit_kind(samples: list[Sample], hardware: Hardware) -> list:
    """Return the positive weights that minimise the errors in the logarithms of the samples' times."""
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


def write_weights(weights: dict[str, list], path: Path) -> None:
    """Write a model's file. A kind of bin that `weights` lacks keeps the package's weights."""
    weights = json.loads(model.WEIGHTS.read_text()) | weights
    lines = ",\n".join(f'  "{kind}": {each}' for kind, each in weights.items())
    write_atomically(path, f"{{\n{lines}\n}}\n".encode())
