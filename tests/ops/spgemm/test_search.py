"""From the rows of a sparse product to its plan."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import scipy.sparse
from gsparse.ops.spgemm.bench import ExactCheck, SpgemmBench
from gsparse.ops.spgemm.explaining import explain

import gsparse
from gsparse.core.precision import FP32, FP64
from gsparse.ops.spgemm import model, search, space, training, winners
from gsparse.ops.spgemm.features import grouped
from gsparse.ops.spgemm.phases import Analysis
from gsparse.ops.spgemm.plan import Sizes, SpgemmPlan
from gsparse.ops.spgemm.planner import Planner
from gsparse.runtime.emulator import LIKE_H100
from tests.ops.spgemm.operands import PANEL, TINY, assert_is_product, of_kinds, on

KINDS = [(3, 4, 12, 100), (20, 20, 200, 400), (15, 12, 170, 100_000)]


@pytest.fixture
def pair():
    return of_kinds(KINDS, np.random.default_rng(0))


@pytest.fixture
def bench(device, pair):
    return SpgemmBench(*(on(device, each) for each in pair), FP32, device)


@pytest.fixture
def own_winners(monkeypatch, tmp_path):
    (folder := tmp_path / "sparse winners").mkdir()
    monkeypatch.setattr(winners, "cache_folder", lambda kind: folder)
    search._known.cache_clear()
    yield folder
    search._known.cache_clear()


def groups_like(*kinds):
    """Each kind: rows, and the ways, products, entries and span of each."""
    rows, *columns = np.array(kinds).T
    features = {
        n: np.repeat(each, rows) for n, each in zip(("ways", "products", "entries", "span"), columns, strict=True)
    }
    return grouped(features | {f"rounds{lanes}": features["products"] / 4 / 32 for lanes in (8, 32)})[0]


def test_groups_hold_the_rows_of_the_product(bench, pair):
    ones = [scipy.sparse.csr_array((np.ones(each.nnz), each.indices, each.indptr), each.shape) for each in pair]
    c, groups = ones[0] @ ones[1], bench.groups
    totals = {name: round(groups.rows @ groups.mean[name]) for name in ("ways", "products", "entries")}
    assert totals == {"ways": pair[0].nnz, "products": c.sum(), "entries": c.nnz}
    assert groups.most["entries"].max() == np.diff(c.indptr).max()
    assert "Filling, estimated" in explain(bench)


def test_the_planned_bins_take_every_row_and_are_right(bench):
    planner = bench.planner
    plan = planner.plan(planner.counting.best(), planner.filling.best(), blind=True)
    assert bench.multiplier.analyse(bench.a, bench.b, plan).counting[-1] == 0
    assert bench.measure(bench.call_of(plan)).verified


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
    plan = space.default_plan(Sizes(40, 90_000, 40, 600_000, 600_000), FP32, LIKE_H100)
    assert plan.panel
    assert 40 * plan.parts > LIKE_H100.multiprocessors
    assert not space.default_plan(Sizes(10**5, 10**5, 10**5, 10**6, 10**6), FP32, LIKE_H100).panel


def test_the_exact_check_fails_a_plan_that_skips_a_bin(bench, monkeypatch):
    check = ExactCheck(bench)
    assert check.measure(TINY, repeated=False).verified
    assert check.measure(TINY, repeated=True).verified
    fill = Analysis.fill
    monkeypatch.setattr(Analysis, "fill", lambda self: (self.filling.__setitem__(-1, 0), fill(self))[1])
    assert not check.measure(TINY, repeated=False).verified


def test_a_search_picks_the_fastest_and_is_remembered(monkeypatch, own_winners, pair):
    """With a made-up clock, on which only blind plans are slow."""
    device, tried = gsparse.runtime.devices.open_device("emulator"), []

    def measure(check, plan, repeated):
        tried.append(plan)
        return search.Measurement(True, 0.0, 100 + 50 * plan.blind + len(plan.filling))

    monkeypatch.setattr(ExactCheck, "measure", measure)
    monkeypatch.setattr(search, "_is_timed", lambda effort, *_: effort != "none")
    assert_is_product(gsparse.spgemm(*pair, device="emulator", effort="default"), *pair)
    trials, bench = len(tried), SpgemmBench(*(on(device, each) for each in pair), FP32, device)
    winner = search.tune(bench, "none").best.plan
    assert trials > 5
    assert (winner.blind, len(winner.filling)) == (False, min(len(plan.filling) for plan in tried if not plan.blind))
    assert search.tune(bench, "default").best.plan == winner
    assert len(tried) == trials


def test_a_search_without_room_for_two_results_settles_for_the_first_plan(bench, monkeypatch):
    def measure(*_):
        raise gsparse.core.errors.OutOfMemoryError("no room")

    monkeypatch.setattr(ExactCheck, "measure", measure)
    monkeypatch.setattr(search, "_is_timed", lambda *_: True)
    best = search.tune(bench, remembered=False).best
    assert best.plan == space.default_plan(bench.sizes, FP32, bench.device.hardware)


def test_winners_serve_lesser_efforts_and_a_damaged_one_is_ignored(own_winners):
    case = winners.Case(Sizes(1, 2, 3, 4, 5), FP32, LIKE_H100, False)
    winners.remember(case, "default", PANEL)
    assert [winners.recall(case, effort) for effort in ("none", "default", "full")] == [PANEL, PANEL, None]
    assert winners.recall(case._replace(repeated=True), "none") is None
    (path,) = own_winners.iterdir()
    path.write_bytes(path.read_bytes().replace(b"3000", b"3001"))
    assert winners.recall(case, "none") is None


def test_a_winner_counts_as_a_change_only_once_it_is_stored(own_winners, monkeypatch):
    case, before = winners.Case(Sizes(1, 2, 3, 4, 5), FP32, LIKE_H100, False), winners.changes()
    winners.remember(case, "default", PANEL)
    assert winners.changes() == before + 1

    def full(_):
        raise OSError("no room")

    monkeypatch.setattr(winners, "replacing", full)
    winners.remember(case, "full", TINY)
    assert (winners.changes(), winners.recall(case, "none")) == (before + 1, PANEL)


def test_a_plan_survives_json():
    assert SpgemmPlan.from_fields(json.loads(json.dumps(asdict(TINY)))) == TINY


def test_training_recovers_the_times_of_a_slower_gpu():
    served = space.KERNELS[True][0]._replace(entries=16)
    sets = [groups_like((rows, 3, 9, entries, 99)) for rows in (100, 10**4, 10**6) for entries in (3, 9)]
    times = [4 + 2 * (model.microseconds_alone(served, True, each, FP32, LIKE_H100) - 4) for each in sets]
    samples = [training.Sample(served, True, *pair) for pair in zip(sets, times, strict=True)]
    weights = {kind: np.array(each) for kind, each in training.fitted(samples, LIKE_H100).items()}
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
