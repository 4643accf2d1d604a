"""How a search ranks, climbs and re-times."""

import math

import numpy as np
import pytest

import gsparse
from gsparse.core.errors import CompileError, OutOfMemoryError
from gsparse.core.precision import FP16, FP32
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes.plan import NAMED
from gsparse.tuning import search
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import DEFAULT_CLIMB, DEFAULT_PLANS, FULL_CLIMB, FULL_PLANS, SAMPLE_PLANS, Options
from tests.matrix_cases import scattered
from tests.planning import planner_for, shortlist, source_of_plan
from tests.tuning.scripted import H100, MATRIX, PROBLEM, WRONG, Scripted

PLANS = planner_for(MATRIX, PROBLEM, H100).first_wave()


def failures(tuning):
    return {each.plan: each.measurement.failure for each in tuning.trials if not each.measurement.verified}


def source_of(plan):
    return source_of_plan(plan, MATRIX, PROBLEM, H100)


def tried(operation, *arguments, **options):
    return [each.plan for each in operation.tune(*arguments, remembered=False, **options).trials]


def test_the_fastest_plan_wins_and_is_timed_afresh():
    tuning = Scripted({PLANS[1]: [5.0, 7.0]}).tune()
    assert (tuning.best.plan, tuning.best.measurement.time_us) == (PLANS[1], 7.0)
    assert [each.plan for each in tuning.trials[:DEFAULT_PLANS]] == PLANS


def test_the_default_climbs_once_from_its_fastest_plan_without_compiling():
    climbed = tried(Scripted({PLANS[3]: [50.0]}))[DEFAULT_PLANS:]
    assert len(climbed) == DEFAULT_CLIMB
    assert climbed[0] in planner_for(MATRIX, PROBLEM, H100).neighbours(PLANS[3])
    assert {*map(source_of, climbed)} <= {*map(source_of, PLANS)}
    assert Scripted({PLANS[3]: [50.0], climbed[-1]: [45.0]}).tune().best.plan == climbed[-1]


def test_plans_far_behind_may_be_timed_briefly_but_never_the_winner():
    operation = Scripted({PLANS[1]: [5.0], PLANS[2]: [WRONG]})
    operation.tune()
    assert operation.cutoffs == [math.inf, 300, *[15] * (len(operation.cutoffs) - 3), math.inf]


def test_a_failing_plan_is_recorded_and_never_ranked():
    tuning = Scripted({PLANS[0]: [WRONG], PLANS[1]: [CompileError("refused")], PLANS[2]: [50.0]}).tune()
    assert tuning.best.plan == PLANS[2]
    assert failures(tuning) == {PLANS[0]: WRONG, PLANS[1]: "refused"}


def test_a_plan_that_outgrows_the_device_leaves_the_search_to_the_others():
    tuning = Scripted({PLANS[0]: [OutOfMemoryError("out of memory")], PLANS[2]: [50.0]}).tune()
    assert (tuning.best.plan, failures(tuning)) == (PLANS[2], {PLANS[0]: "out of memory"})


def test_a_leader_that_fails_its_second_trial_gives_way():
    tuning = Scripted({PLANS[0]: [1.0, WRONG], PLANS[2]: [50.0]}).tune()
    assert tuning.best.plan == PLANS[2]
    assert failures(tuning) == {PLANS[0]: WRONG}


@pytest.mark.parametrize("effort", ["default", "full"])
def test_if_every_plan_fails_there_is_no_winner_to_remember(entries, effort):
    assert Scripted(others=WRONG).tune(effort=effort).best is None
    assert not list(entries.iterdir())


def test_compile_says_why_when_no_plan_works():
    with pytest.raises(gsparse.Error, match="no plan of banded works for this matrix: the result is wrong"):
        Scripted(others=WRONG).choose("banded")


def test_no_effort_takes_the_models_pick_and_times_nothing(monkeypatch):
    monkeypatch.setattr(search, "Bench", lambda workload: pytest.fail("it set up a bench"))
    pick = Scripted().choose(effort="none").plan
    assert [pick] == shortlist(MATRIX, PROBLEM, H100)[:1] == PLANS[:1] == tried(Scripted(), effort="none")


@pytest.mark.parametrize(("matrix", "columns"), [(MATRIX, 128), (to_csr(scattered(9, 9, 0.3), FP32), 1)])
def test_a_full_search_times_a_hundred_plans_with_the_named_ones_and_the_defaults(matrix, columns):
    operation = Scripted(matrix=matrix, problem=Problem(columns))
    plans = tried(operation, effort="full")
    assert 100 <= len(set(plans)) == len(plans) <= 120
    assert set(NAMED) <= {plan.name for plan in plans}
    assert set(planner_for(matrix, operation.problem, H100).first_wave()) <= set(plans)
    assert all(plan.unsupported(matrix, H100) is None for plan in plans)
    assert {source_of_plan(plan, matrix, operation.problem, H100) for plan in plans} <= operation.built


def test_a_full_search_climbs_from_the_best_plan_whatever_the_model_thinks_of_it():
    planner = planner_for(MATRIX, PROBLEM, H100, effort="full")
    first = planner.first_wave()
    start = first[-1]
    second = planner.next_wave(first[::-1], first)
    step = second[0]
    summit = planner.next_wave([step, *first[::-1], *second[1:]], first + second)[0]
    assert step in planner.neighbours(start)
    assert summit in planner.neighbours(step)
    tuning = Scripted({start: [90.0], step: [80.0], summit: [70.0]}).tune(effort="full")
    assert tuning.best.plan == summit


def test_the_last_wave_of_a_full_search_needs_no_new_kernel():
    planner = planner_for(MATRIX, PROBLEM, H100, effort="full")
    plans = planner.first_wave()
    while FULL_PLANS - len(plans) > FULL_CLIMB:
        plans += planner.next_wave(plans, plans)[:1]
    last = planner.next_wave(plans, plans)
    assert len(last) == FULL_CLIMB
    assert {*map(source_of, last)} <= {*map(source_of, plans)}


def test_a_forced_strategy_is_kept_to_at_every_effort():
    for effort in ("none", "default", "full"):
        assert {plan.name for plan in tried(Scripted(), "warp_total", effort=effort)} == {"warp_total"}


def test_a_deterministic_search_leaves_out_atomics():
    def favouring_atomics(plan):
        return 100.0 if plan.deterministic else 50.0

    assert not Scripted(others=favouring_atomics).tune(effort="full").best.plan.deterministic
    plans = tried(Scripted(others=favouring_atomics), effort="full", deterministic=True)
    assert len(plans) >= 100
    assert all(plan.deterministic for plan in plans)


def test_a_sample_is_seeded_and_takes_in_every_family(entries):
    pattern = scattered(512, 512, 0.2)
    first, second = (Scripted(matrix=to_csr(pattern, FP16)).tune(effort="sample") for _ in range(2))
    assert first == second
    assert len(first.trials) == SAMPLE_PLANS
    assert {type(each.plan).__name__ for each in first.trials} == {"BoxesPlan", "SplitPlan", "TilesPlan"}
    assert not list(entries.iterdir())


def test_a_watcher_hears_of_each_plan_and_of_the_first_before_it_is_compiled():
    operation, heard = Scripted(), []
    tuning = operation.tune(watch=lambda *told: heard.append((*told, bool(operation.built))))
    assert heard[:2] == [(PLANS[0], 0, len(PLANS), False), (PLANS[0], 0, len(PLANS), True)]
    assert {index: plan for plan, index, _, _ in heard} == dict(enumerate(each.plan for each in tuning.trials))
    assert heard[-1][2] == len(tuning.trials)


def test_the_kernels_of_a_first_wave_can_be_compiled_ahead():
    operation = Scripted()
    operation.tune()
    assert set(search.expected_sources(operation, H100, Options())) == operation.built


def test_a_refined_winner_goes_first_and_is_forgotten_once_it_fails():
    class Refined:
        plan = PLANS[4]

        def recall(self, planner):
            return self.plan

        def forget(self, planner):
            self.plan = None

    refined, operation = Refined(), Scripted({PLANS[4]: [WRONG], PLANS[2]: [5.0]})
    assert search.choose(operation, operation.device, Options(), refined).plan == PLANS[4]
    assert search.tune(Bench(operation.workload(operation.device)), Options(), refined=refined).best.plan == PLANS[2]
    assert refined.plan is None


def layer(seed=0, density=0.5, **script):
    mask = np.random.default_rng(seed).random((256, 320)) < density
    return Scripted(matrix=to_csr(mask.astype(np.float32), FP16), problem=Problem(1, "column"), **script)


def is_tiled(plan):
    return plan.name.startswith("tile_")


@pytest.mark.parametrize(
    ("tile_us", "other_share", "dense_us", "takes_tiles"),
    [(4.0, 1.0, 5.0, True), (9.0, 1.0, 2.0, False), (4.0, 0.9, 3.5, False), (6.0, 1.1, 7.0, True)],
)
def test_a_compact_search_weighs_time_against_memory(tile_us, other_share, dense_us, takes_tiles):
    """The other plans take 3 us. Tiles take 56% of the dense weights' bytes."""
    operation = layer(
        others=lambda plan: tile_us if is_tiled(plan) else 3.0,
        nbytes=lambda plan: 2 * 256 * 320 * (0.56 if is_tiled(plan) else other_share),
        dense_us=dense_us,
    )
    plan, *times = operation.choose(deterministic=True, compact=True)
    assert (is_tiled(plan), times) == (takes_tiles, [tile_us if takes_tiles else 3.0, dense_us])


def test_similar_layers_share_one_compact_search():
    first, similar, sparser = layer(0), layer(1), layer(2, density=0.3)
    choices = [each.choose(device=first.device, compact=True) for each in (first, similar, sparser)]
    assert choices[0] == choices[1]
    assert [bool(each.measured) for each in (first, similar, sparser)] == [True, False, True]


def test_without_timing_a_compact_choice_is_a_tile_format():
    assert is_tiled(layer().choose(effort="none", compact=True).plan)


def test_one_search_serves_every_threshold():
    first, second = layer(density=1), layer(density=1)
    first.problem, second.problem = (Problem(1, "column", threshold=each) for each in (0.25, 0.5))
    plans = [each.choose().plan for each in (first, second)]
    assert [(plan.name, plan.threshold) for plan in plans] == [("activations", 0.25), ("activations", 0.5)]
    assert (bool(first.measured), second.measured) == (True, [])


def test_a_written_plan_keeps_its_threshold_when_it_is_recalled():
    first, second = (layer(density=1).tune({"activations": {"threshold": 0.5}}).best.plan for _ in range(2))
    assert first.threshold == second.threshold == 0.5
