"""An operation from outside the package is tuned, verified and tabulated with no change to gsparse."""

import csv
from dataclasses import dataclass, replace

import numpy as np
import pytest

import gsparse
from gsparse import ops
from gsparse.core.launch import Field, LaunchConfig, Struct
from gsparse.core.precision import FP32
from gsparse.core.protocol import ArrayInputs, Family, Operation, Runner, Workload
from gsparse.evaluation.experiments.cases import Case, ProblemKeys
from gsparse.evaluation.provenance import probe
from gsparse.evaluation.stages.measuring import Measurer
from gsparse.evaluation.store.results import merge
from gsparse.evaluation.tables.experiments import write_tables
from gsparse.matrices.convert import to_csr
from gsparse.matrices.sources import Source
from gsparse.runtime.checks import random_array
from gsparse.runtime.device import address_of
from gsparse.runtime.devices import open_device
from gsparse.tuning import winners
from gsparse.tuning.bench import Bench
from gsparse.tuning.explain import explain
from gsparse.tuning.planner import Options, Planner
from gsparse.tuning.search import choose, tune
from tests.matrix_cases import scattered

PARAMS = Struct(
    "Params",
    Field("const i64*", "offsets"),
    Field("const float*", "values"),
    Field("float*", "sums"),
    Field("u32", "rows"),
)
KERNEL = """
#include "device.cuh"

struct Params {
MEMBERS
};

extern "C" __global__ void entry(const Params p) {
    const u32 row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= p.rows) return;
    float sum = 0;
    for (i64 entry = p.offsets[row]; entry < p.offsets[row + 1]; entry += STEP) sum += p.values[entry];
    p.sums[row] = sum;
}
"""


@dataclass(frozen=True)
class SumPlan:
    threads: int
    step: int = 1  # Any other step skips entries, which makes the plan wrong.
    name, deterministic = "thread_per_row", True


class ThreadPerRow(Family):
    name, plan_type, strategies = "rows", SumPlan, ("thread_per_row",)

    def plans(self, operation, hardware, strategy):
        return [SumPlan(32), SumPlan(64, step=2), SumPlan(128), SumPlan(256)]


class SumRunner(Runner):
    name, nbytes = "thread_per_row", 0

    def __init__(self, plan, operation, device):
        self.plan, self.rows, self.offsets = plan, operation.sizes[0], device.xp.asarray(operation.matrix.indptr)
        config = LaunchConfig((-(-self.rows // plan.threads), 1, 1), plan.threads)
        self.launch = device.launcher(operation.sources(plan, device.hardware)[0], config)

    def bind(self, values, sums):
        params = PARAMS.packer("offsets", "values", "sums", "rows")(
            *map(address_of, (self.offsets, values, sums)), self.rows
        )
        return lambda stream: self.launch(params, stream)


class SumWorkload(Workload):
    def inputs(self, runner):
        matrix, xp = self.operation.matrix.moved_to(np), self.device.xp
        values = random_array((matrix.nnz,), FP32, np, seed=0)
        wide = matrix.with_values(values).to_scipy().astype(np.float64)
        arrays = values, np.empty(matrix.shape[0], np.float32), wide.sum(axis=1), abs(wide).sum(axis=1)
        values, sums, expected, magnitude = map(xp.asarray, arrays)
        return ArrayInputs((values, sums), expected, magnitude, matrix.shape[1], FP32)

    def baseline(self, name):
        return [self.prepare(SumPlan(32))]


class RowSums(Operation):
    """The sum of each row's values, for a fixed pattern."""

    name, families, baselines, precisions = "row_sums", (ThreadPerRow(),), ("small_blocks",), ("fp32",)

    def __init__(self, matrix, problem):
        self.matrix, self.problem, self.precision = matrix, problem, matrix.precision

    @property
    def sizes(self):
        return *self.matrix.shape, self.matrix.nnz

    def sources(self, plan, hardware):
        return [KERNEL.replace("MEMBERS", PARAMS.members("Params")).replace("STEP", str(plan.step))]

    def prepare(self, plan, device):
        return SumRunner(plan, self, device)

    def workload(self, device):
        return SumWorkload(self, device)


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setattr(ops, "OPERATIONS", dict(ops.OPERATIONS))
    monkeypatch.setattr(winners.WINNERS, "name", tmp_path / "winners")
    ops.register(RowSums)


@pytest.fixture
def operation():
    kind = ops.operation_named("row_sums")
    return kind.from_matrix(to_csr(scattered(150, 40, 0.3), FP32), kind.problem_from({"columns": 8}))


class MadeUpClock:
    """The emulator, posing as a GPU. Its kernels really run, and a call's time is invented from its plan."""

    emulated = False

    def __init__(self, monkeypatch):
        self._emulator = open_device("emulator")
        self.hardware, self.timed = replace(self._emulator.hardware, name="made up", emulated=False), []
        monkeypatch.setattr("gsparse.tuning.bench.time_graph_us", self._time)

    def __getattr__(self, name):
        return getattr(self._emulator, name)

    def launcher(self, source, config):
        launch = self._emulator.launcher(source, config)
        return lambda params, stream: (launch(params, stream), config.threads)[1]

    def _time(self, device, rotation, reset, cutoff):
        reset()
        self.timed.append(threads := rotation[0](0))
        return {32: 4.0, 64: 1.0, 128: 2.0, 256: 3.0}[threads]


def test_a_right_plan_passes_and_a_wrong_one_fails(operation, device):
    bench = Bench(operation.workload(device))
    right, wrong = (bench.trial(SumPlan(64, step)).measurement for step in (1, 2))
    assert right.verified
    assert (right.time_us is None) == device.emulated
    assert (wrong.verified, wrong.time_us) == (False, None)
    assert "times its bound" in wrong.failure


def test_a_search_picks_the_fastest_right_plan_and_remembers_it(operation, monkeypatch):
    device = MadeUpClock(monkeypatch)
    tuning = tune(Bench(operation.workload(device)), Options())
    assert [each.measurement.time_us for each in tuning.trials] == [4.0, None, 2.0, 3.0]
    assert tuning.best.plan == SumPlan(128)
    assert choose(operation, device, Options()).plan == SumPlan(128)
    assert device.timed == [32, 128, 256, 128]


def test_the_workflow_measures_and_tabulates_it(operation, monkeypatch, tmp_path):
    device = MadeUpClock(monkeypatch)
    machine = replace(probe("emulator"), device="cuda:0", hardware=device.hardware, compiler="")
    monkeypatch.setattr("gsparse.evaluation.stages.measuring.open_device", lambda name: device)
    monkeypatch.setattr("gsparse.evaluation.stages.measuring.release_idle_memory", lambda device: None)
    measurer = Measurer(machine, load=lambda *_: operation.matrix, progress=lambda *_: None)
    cases = [
        Case("toy", Source("a", "file", "a"), "fp32", ProblemKeys(0), contender, operator="row_sums")
        for contender in ("gsparse", "small_blocks")
    ]
    ours, baseline = map(measurer.measure, cases)
    assert (ours.record.verified, ours.record.strategy, ours.record.time_us) == (True, "thread_per_row", 2.0)
    assert [bool(each.failure) for each in ours.candidates] == [False, True, False, False]

    merge(tmp_path, [ours, baseline])
    write_tables(tmp_path)
    (row,) = csv.DictReader((tmp_path / "tables" / "toy" / "speedup.csv").read_text().splitlines())
    assert (row["baseline"], row["contender"], float(row["mean"])) == ("small_blocks", "gsparse", 2.0)


def test_a_collective_ranks_by_its_slowest_rank(operation, monkeypatch):
    """The other rank takes 9 us with the plan that is fastest on this one."""
    monkeypatch.setattr(SumWorkload, "agree", lambda _, own: replace(own, time_us=9.0) if own.time_us == 2 else own)
    assert choose(operation, MadeUpClock(monkeypatch), Options()).plan == SumPlan(256)


def test_plans_without_a_cost_model_are_explained_in_their_order(operation, monkeypatch):
    text = explain(Planner(operation, MadeUpClock(monkeypatch).hardware, Options()))
    assert "4 of 4 plans, in their family's own order" in text
    assert "1.* no estimate: SumPlan(threads=32" in text


def test_an_installed_package_offers_its_operation_through_an_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[gsparse.operations]\nrow_sums = {__name__}:RowSums\n")
    monkeypatch.syspath_prepend(tmp_path)
    del ops.OPERATIONS["row_sums"]
    assert ops.operation_named("row_sums") is RowSums
    with pytest.raises(gsparse.Error, match=r"unknown operator 'sums'; choose from spmv, spmm, .*row_sums"):
        ops.operation_named("sums")


def test_a_name_is_registered_only_once():
    with pytest.raises(gsparse.Error, match="registered already"):
        ops.register(RowSums)
