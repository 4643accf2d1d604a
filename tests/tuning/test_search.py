"""How a search ranks, climbs and re-times."""

import math

import pytest

import gsparse
from gsparse.core.errors import CompileError, OutOfMemoryError
from gsparse.core.precision import FP16, FP32
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.boxes.plan import NAMED
from gsparse.ops.spmm.family import Problem
from gsparse.tuning import search
from gsparse.tuning.planner import DEFAULT_CLIMB, DEFAULT_PLANS, FULL_CLIMB, FULL_PLANS, SAMPLE_PLANS, Planner
from tests.matrix_cases import scattered
from tests.planning import source_of_plan
from tests.tuning.scripted import H100, MATRIX, PROBLEM, WRONG, ScriptedBench

PLANS = search.expected_plans(MATRIX, PROBLEM, H100)


def failures(tuning):
    return {each.plan: each.measurement.failure for each in tuning.trials if not each.measurement.verified}


def source_of(plan):
    return source_of_plan(plan, MATRIX, PROBLEM, H100)


def tried(bench, *arguments, **options):
    return [each.plan for each in search.tune(bench, *arguments, remembered=False, **options).trials]


def test_the_fastest_plan_wins_and_is_timed_afresh():
    tuning = search.tune(ScriptedBench({PLANS[1]: [5.0, 7.0]}))
    assert (tuning.best.plan, tuning.best.measurement.time_us) == (PLANS[1], 7.0)
    assert [each.plan for each in tuning.trials[:DEFAULT_PLANS]] == PLANS


def test_the_default_climbs_once_from_its_fastest_plan_without_compiling():
    climbed = tried(ScriptedBench({PLANS[3]: [50.0]}))[DEFAULT_PLANS:]
    assert len(climbed) == DEFAULT_CLIMB
    assert climbed[0] in Planner(MATRIX, PROBLEM, H100).neighbours(PLANS[3])
    assert {*map(source_of, climbed)} <= {*map(source_of, PLANS)}
    assert search.tune(ScriptedBench({PLANS[3]: [50.0], climbed[-1]: [45.0]})).best.plan == climbed[-1]


def test_plans_far_behind_may_be_timed_briefly_but_never_the_winner():
    bench = ScriptedBench({PLANS[1]: [5.0], PLANS[2]: [WRONG]})
    search.tune(bench)
    assert bench.limits == [math.inf, 300, *[15] * (len(bench.limits) - 3), math.inf]


def test_a_failing_plan_is_recorded_and_never_ranked():
    tuning = search.tune(ScriptedBench({PLANS[0]: [WRONG], PLANS[1]: [CompileError("refused")], PLANS[2]: [50.0]}))
    assert tuning.best.plan == PLANS[2]
    assert failures(tuning) == {PLANS[0]: WRONG.failure, PLANS[1]: "refused"}


def test_a_plan_that_outgrows_the_device_leaves_the_search_to_the_others():
    tuning = search.tune(ScriptedBench({PLANS[0]: [OutOfMemoryError("out of memory")], PLANS[2]: [50.0]}))
    assert (tuning.best.plan, failures(tuning)) == (PLANS[2], {PLANS[0]: "out of memory"})


def test_a_leader_that_fails_its_second_trial_gives_way():
    tuning = search.tune(ScriptedBench({PLANS[0]: [1.0, WRONG], PLANS[2]: [50.0]}))
    assert tuning.best.plan == PLANS[2]
    assert failures(tuning) == {PLANS[0]: WRONG.failure}


@pytest.mark.parametrize("effort", ["default", "full"])
def test_if_every_plan_fails_there_is_no_winner_to_remember(entries, effort):
    assert search.tune(ScriptedBench(others=WRONG), effort=effort).best is None
    assert not list(entries.iterdir())


def test_compile_says_why_when_no_plan_works(monkeypatch):
    bench = ScriptedBench(others=WRONG)
    monkeypatch.setattr(search, "Bench", lambda *arguments: bench)
    with pytest.raises(gsparse.Error, match="no plan of banded works for this matrix: the result is wrong"):
        search.best_plan(MATRIX, PROBLEM, bench.device, "banded")


def test_no_effort_takes_the_models_pick_and_times_nothing(monkeypatch):
    monkeypatch.setattr(search, "first_passing", lambda plans, *_: next(plans))  # The scripted device runs no kernels.
    monkeypatch.setattr(search, "Bench", lambda *arguments: pytest.fail("it set up a bench"))
    pick = search.best_plan(MATRIX, PROBLEM, ScriptedBench().device, effort="none")
    assert [pick] == search.shortlist(MATRIX, PROBLEM, H100)[:1] == PLANS[:1] == tried(ScriptedBench(), effort="none")


@pytest.mark.parametrize(("matrix", "columns"), [(MATRIX, 128), (to_csr(scattered(9, 9, 0.3), FP32), 1)])
def test_a_full_search_times_a_hundred_plans_with_the_named_ones_and_the_defaults(matrix, columns):
    bench = ScriptedBench(matrix=matrix, problem=Problem(columns))
    plans = tried(bench, effort="full")
    assert 100 <= len(set(plans)) == len(plans) <= 120
    assert set(NAMED) <= {plan.name for plan in plans}
    assert set(search.expected_plans(matrix, bench.problem, H100)) <= set(plans)
    assert all(plan.unsupported(matrix, H100) is None for plan in plans)
    assert {source_of_plan(plan, matrix, bench.problem, H100) for plan in plans} <= bench.built


def test_a_full_search_climbs_from_the_best_plan_whatever_the_model_thinks_of_it():
    planner = Planner(MATRIX, PROBLEM, H100)
    first = planner.first_wave("full")
    start = first[-1]
    second = planner.next_wave("full", first[::-1], first)
    step = second[0]
    summit = planner.next_wave("full", [step, *first[::-1], *second[1:]], first + second)[0]
    assert step in planner.neighbours(start)
    assert summit in planner.neighbours(step)
    tuning = search.tune(ScriptedBench({start: [90.0], step: [80.0], summit: [70.0]}), effort="full")
    assert tuning.best.plan == summit


def test_the_last_wave_of_a_full_search_needs_no_new_kernel():
    planner = Planner(MATRIX, PROBLEM, H100)
    plans = planner.first_wave("full")
    while FULL_PLANS - len(plans) > FULL_CLIMB:
        plans += planner.next_wave("full", plans, plans)[:1]
    last = planner.next_wave("full", plans, plans)
    assert len(last) == FULL_CLIMB
    assert {*map(source_of, last)} <= {*map(source_of, plans)}


def test_a_forced_strategy_is_kept_to_at_every_effort():
    for effort in ("none", "default", "full"):
        assert {plan.name for plan in tried(ScriptedBench(), "warp_total", effort=effort)} == {"warp_total"}


def test_a_deterministic_search_leaves_out_atomics():
    def favouring_atomics(plan):
        return 100.0 if plan.deterministic else 50.0

    assert not search.tune(ScriptedBench(others=favouring_atomics), effort="full").best.plan.deterministic
    plans = tried(ScriptedBench(others=favouring_atomics), effort="full", deterministic=True)
    assert len(plans) >= 100
    assert all(plan.deterministic for plan in plans)


def test_a_sample_is_seeded_and_takes_in_every_family(entries):
    pattern = scattered(512, 512, 0.2)
    first, second = (search.tune(ScriptedBench(matrix=to_csr(pattern, FP16)), effort="sample") for _ in range(2))
    assert first == second
    assert len(first.trials) == SAMPLE_PLANS
    assert {type(each.plan).__name__ for each in first.trials} == {"BoxesPlan", "SplitPlan", "TilesPlan"}
    assert not list(entries.iterdir())


def test_a_watcher_hears_of_each_plan_and_of_the_first_before_it_is_compiled():
    bench, heard = ScriptedBench(), []
    tuning = search.tune(bench, watch=lambda *told: heard.append((*told, bool(bench.built))))
    assert heard[:2] == [(PLANS[0], 0, len(PLANS), False), (PLANS[0], 0, len(PLANS), True)]
    assert {index: plan for plan, index, _, _ in heard} == dict(enumerate(each.plan for each in tuning.trials))
    assert heard[-1][2] == len(tuning.trials)
