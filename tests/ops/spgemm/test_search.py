"""From the rows of a sparse product to its plan."""

import json

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.core.errors import OutOfMemoryError
from gsparse.core.precision import FP32, FP64
from gsparse.ops.spgemm import model, training
from gsparse.ops.spgemm.model import group_rows
from gsparse.ops.spgemm.operation import Problem, Spgemm
from gsparse.ops.spgemm.phases import Analysis, sizes_of
from gsparse.ops.spgemm.plan import KERNELS, Sizes, default_plan
from gsparse.ops.spgemm.planner import Planner
from gsparse.ops.spgemm.workload import SpgemmWorkload
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import LIKE_H100
from gsparse.tuning import planner as planning
from gsparse.tuning import search, winners
from gsparse.tuning.bench import Bench
from gsparse.tuning.explain import explain
from gsparse.tuning.planner import Options
from tests.ops.spgemm.operands import PANEL, TINY, assert_is_product, of_kinds, on

KINDS = [(3, 4, 12, 100), (20, 20, 200, 400), (15, 12, 170, 100_000)]


@pytest.fixture
def pair():
    return of_kinds(KINDS, np.random.default_rng(0))


def bench_on(device, pair):
    a, b = (on(device, each) for each in pair)
    return Bench(Spgemm(sizes_of(a, b), FP32, Problem(), lambda device: (a, b)).workload(device))


@pytest.fixture
def bench(device, pair):
    return bench_on(device, pair)


@pytest.fixture
def own_winners(monkeypatch, tmp_path):
    """Give the test an empty folder of winners. A new count of changes makes the cached plans stale."""
    (folder := tmp_path / "sparse winners").mkdir()
    monkeypatch.setattr(winners.WINNERS, "name", folder)
    winners._changes += 1
    yield folder
    winners._changes += 1


@pytest.fixture
def timed_plans(monkeypatch):
    """Search on the emulator too, with a made-up clock on which blind plans and long ones are slow."""
    timed = []

    def made_up_time(bench, runner, inputs):
        timed.append(plan := runner._plan)
        return 100 + 50 * plan.blind + len(plan.filling)

    monkeypatch.setattr(planning.Planner, "effort", property(lambda planner: planner.options.effort))
    monkeypatch.setattr(Bench, "_time_by_wall_clock", made_up_time)
    return timed


def groups_like(*kinds):
    """Return groups from tuples of a number of rows, and of each row's ways, products, entries and span."""
    rows, *columns = np.array(kinds).T
    features = {
        n: np.repeat(each, rows) for n, each in zip(("ways", "products", "entries", "span"), columns, strict=True)
    }
    return group_rows(features | {f"rounds{lanes}": features["products"] / 4 / 32 for lanes in (8, 32)})[0]


def test_groups_hold_the_rows_of_the_product(bench, pair):
    ones = [scipy.sparse.csr_array((np.ones(each.nnz), each.indices, each.indptr), each.shape) for each in pair]
    c, groups = ones[0] @ ones[1], bench.workload.groups
    totals = {name: round(groups.rows @ groups.mean[name]) for name in ("ways", "products", "entries")}
    assert totals == {"ways": pair[0].nnz, "products": c.sum(), "entries": c.nnz}
    assert groups.maximum["entries"].max() == np.diff(c.indptr).max()
    assert "Filling, estimated" in explain(
        planning.Planner(bench.operation, bench.device.hardware, Options()), bench.workload
    )


def test_the_planned_bins_take_every_row_and_are_right(bench):
    workload = bench.workload
    planner = workload.planner
    plan = planner.plan(planner.counting.best(), planner.filling.best(), blind=True)
    assert workload.multiplier.analyse(workload.a, workload.b, plan).counting[-1] == 0
    assert bench.trial(plan).measurement.verified


@pytest.mark.parametrize(
    ("kind", "accumulator"),
    [
        ((100_000, 3, 9, 6, 1000), "merge"),
        ((20_000, 12, 200, 100, 10**7), "hash"),
        ((20_000, 20, 3000, 2000, 60_000), "bitmap"),
        ((5000, 100, 50_000, 7000, 10_000), "dense"),
    ],
)
def test_the_model_gives_each_kind_of_row_its_accumulator(kind, accumulator):
    planner = Planner(groups_like(kind), Sizes(kind[0], 1, kind[4], 1, 1), FP32, LIKE_H100)
    assert planner.filling.bins(planner.filling.best())[0].accumulator == accumulator


@pytest.mark.parametrize("precision", [FP32, FP64], ids=str)
def test_all_that_the_planner_proposes_is_legal(precision):
    groups = groups_like((5000, 2, 9, 6, 900), (900, 30, 900, 300, 10**6), (3, 4000, 10**6, 10**5, 10**7))
    sizes = Sizes(5903, 10**4, 10**7, 10**5, 10**6)
    planner = Planner(groups, sizes, precision, LIKE_H100)
    counting, filling = planner.counting.best(), planner.filling.best()
    plans = [planner.plan(each, filling, True) for each in planner.counting.neighbours(counting)]
    plans += [planner.plan(counting, each, False) for each in planner.filling.neighbours(filling)]
    assert len(plans) > 4
    assert all(plan.fits(precision, LIKE_H100) and not plan.unsupported(sizes, precision) for plan in plans)
    assert not planner.panels()


def test_few_long_rows_are_split_without_any_timing():
    plan = default_plan(Sizes(40, 90_000, 40, 600_000, 600_000), FP32, LIKE_H100)
    assert plan.panel
    assert 40 * plan.parts > LIKE_H100.multiprocessors
    assert not default_plan(Sizes(10**5, 10**5, 10**5, 10**6, 10**6), FP32, LIKE_H100).panel


def test_the_exact_check_fails_a_plan_that_skips_a_bin(bench, monkeypatch):
    assert bench.workload.is_exact(TINY)
    assert bench.for_problem(Problem(repeated=True)).workload.is_exact(TINY)
    fill = Analysis.fill
    monkeypatch.setattr(Analysis, "fill", lambda self: (self.filling.__setitem__(-1, 0), fill(self))[1])
    assert not bench.workload.is_exact(TINY)


def test_a_search_picks_the_fastest_and_is_remembered(monkeypatch, own_winners, timed_plans, pair):
    monkeypatch.setattr(SpgemmWorkload, "is_exact", lambda *_: True)  # This spares compiling every plan's kernels.
    assert_is_product(gsparse.spgemm(*pair, device="emulator", effort="default"), *pair)
    trials, bench = len(timed_plans), bench_on(open_device("emulator"), pair)
    untimed, timed = (
        search.choose(bench.operation, bench.device, Options(effort=each)) for each in ("none", "default")
    )
    assert trials > 5
    assert not untimed.plan.blind
    assert len(untimed.plan.filling) == min(len(plan.filling) for plan in timed_plans if not plan.blind)
    assert (timed, len(timed_plans)) == (untimed, trials)


@pytest.mark.usefixtures("timed_plans")
def test_a_search_without_room_for_two_results_settles_for_the_first_plan(bench, monkeypatch):
    def is_exact(*_):
        raise OutOfMemoryError("no room")

    monkeypatch.setattr(SpgemmWorkload, "is_exact", is_exact)
    best = search.tune(bench, Options(), remembered=False).best
    assert best.plan == default_plan(bench.operation.sizes, FP32, bench.device.hardware)


def test_a_winner_serves_operands_of_its_sizes_for_its_own_problem(own_winners):
    def planner_for(sizes, repeated=False):
        return planning.Planner(Spgemm(sizes, FP32, Problem(repeated)), LIKE_H100, Options())

    sizes, before = Sizes(1, 2, 3, 4, 5), winners.changes()
    winners.remember(planner_for(sizes), "default", PANEL)
    assert (winners.recall(planner_for(sizes)), winners.changes()) == (PANEL, before + 1)
    assert winners.recall(planner_for(sizes, repeated=True)) is None
    assert winners.recall(planner_for(sizes._replace(b_entries=6))) is None


def test_a_plan_survives_json():
    assert Spgemm.plan_from_data(json.loads(json.dumps(Spgemm.plan_to_data(TINY)))) == TINY


def test_training_recovers_the_times_of_a_slower_gpu():
    served = KERNELS[True][0]._replace(entries=16)
    sets = [groups_like((rows, 3, 9, entries, 99)) for rows in (100, 10**4, 10**6) for entries in (3, 9)]
    times = [4 + 2 * (model.microseconds_alone(served, True, each, FP32, LIKE_H100) - 4) for each in sets]
    samples = [training.Sample(served, True, *pair) for pair in zip(sets, times, strict=True)]
    weights = {kind: np.array(each) for kind, each in training.fit_weights(samples, LIKE_H100).items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "weights", lambda: weights)
        found = [model.microseconds_alone(served, True, each, FP32, LIKE_H100) for each in sets]
    np.testing.assert_allclose(found, times, rtol=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("multiply", [gsparse.spgemm, gsparse.prepare_spgemm])
def test_a_timed_search_on_the_gpu(own_winners, pair, multiply):
    c = multiply(*pair, effort="default")
    assert_is_product(c(pair[0].data, pair[1].data) if callable(c) else c, *pair)
    assert len(list(own_winners.iterdir())) == 1


def test_an_unknown_effort_is_named(pair):
    with pytest.raises(gsparse.Error, match="unknown effort"):
        gsparse.spgemm(*pair, device="emulator", effort="hard")
