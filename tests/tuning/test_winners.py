"""What is remembered, and whom it serves."""

import json
from dataclasses import replace

import pytest

import gsparse
from gsparse.core.precision import FP16, FP64
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.operation import Spmm
from gsparse.runtime.devices import open_device
from gsparse.tuning import winners
from gsparse.tuning.model import Model
from gsparse.tuning.planner import Planner
from tests.matrix_cases import scattered
from tests.planning import planner_for
from tests.products import assert_multiplies
from tests.tuning.scripted import H100, MATRIX, PROBLEM, SKEWED, WRONG, Scripted

CASE = {"matrix": MATRIX, "problem": PROBLEM, "hardware": H100}
PLANNER = planner_for(**CASE)
PLANS = PLANNER.default_plans


def test_the_winner_is_remembered_unless_a_fresh_search_is_asked_for():
    Scripted({PLANS[1]: [5.0]}).tune()
    later = Scripted({PLANS[0]: [1.0]})
    assert later.tune().best.plan == PLANS[1]
    assert later.measured == [PLANS[1]]
    assert later.tune(remembered=False).best.plan == PLANS[0]


def test_a_search_with_another_model_neither_reads_nor_leaves_a_winner():
    winners.remember(PLANNER, "default", PLANS[1])
    assert len(Scripted().tune(model=Model()).trials) > 1
    assert winners.recall(PLANNER) == PLANS[1]


def test_a_higher_efforts_winner_serves_a_lower_one_and_never_the_reverse():
    def recalled():
        return [winners.recall(planner_for(**CASE, effort=effort)) for effort in ("none", "default", "full")]

    winners.remember(PLANNER, "none", PLANS[0])
    assert recalled() == [PLANS[0], None, None]
    winners.remember(PLANNER, "default", PLANS[1])
    assert recalled() == [PLANS[1], PLANS[1], None]
    winners.remember(PLANNER, "full", PLANS[2])
    assert recalled() == [PLANS[2]] * 3


def test_a_remembered_winner_that_now_fails_is_replaced():
    winners.remember(PLANNER, "full", PLANS[1])
    assert Scripted({PLANS[1]: [WRONG], PLANS[2]: [9.0]}).tune().best.plan == PLANS[2]
    assert winners.recall(PLANNER) == PLANS[2]


def test_an_illegal_winner_is_not_recalled():
    winners.remember(PLANNER, "default", replace(PLANS[0], lanes=3))
    assert winners.recall(PLANNER) is None


@pytest.mark.parametrize(
    "damage",
    [lambda text: b"", lambda text: b"\xff\x00", lambda text: text[:-9], lambda text: text.replace(b"2", b"4")],
)
def test_a_corrupt_entry_leads_to_a_new_search(entries, damage):
    Scripted({PLANS[1]: [5.0]}).tune()
    (entry,) = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert Scripted({PLANS[2]: [5.0]}).tune().best.plan == PLANS[2]
    assert winners.recall(PLANNER) == PLANS[2]


def test_a_winner_serves_other_values_and_nothing_else():
    winner = next(plan for plan in PLANS if plan.deterministic)
    winners.remember(PLANNER, "default", winner)
    assert winners.recall(planner_for(**CASE | {"matrix": MATRIX.with_values(-MATRIX.values)})) == winner
    for change in [
        {"matrix": MATRIX.row_range(0, 5)},
        {"matrix": to_csr(SKEWED, FP64)},
        {"problem": replace(PROBLEM, columns=16)},
        {"problem": replace(PROBLEM, cold=True)},
        {"hardware": replace(H100, multiprocessors=114)},
        {"strategy": winner.name},
        {"deterministic": True},
    ]:
        assert winners.recall(planner_for(**CASE | change)) is None


@pytest.mark.parametrize(
    ("changed", "forgets"),
    [
        ("ops/spmm/model.json", True),
        ("ops/spmm/boxes/walk.cuh", True),
        ("tuning/planner.py", True),
        ("ops/spgemm/hash.cuh", False),
    ],
)
def test_only_a_change_to_an_operations_own_source_forgets_its_winners(changed, forgets, tmp_path, monkeypatch):
    for folder in ("ops/spmm/boxes", "ops/spgemm", "matrices", "runtime/include", "tuning"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr("gsparse.ops.__file__", str(tmp_path / "ops" / "__init__.py"))
    monkeypatch.setattr(winners, "PACKAGE", tmp_path)
    monkeypatch.setattr(winners, "version", winners.version.__wrapped__)
    monkeypatch.setattr(winners, "source_digest", winners.source_digest.__wrapped__)
    (tmp_path / changed).write_text("before")
    winners.remember(PLANNER, "default", PLANS[0])
    assert winners.recall(PLANNER) == PLANS[0]
    (tmp_path / changed).write_text("after")
    assert winners.recall(PLANNER) == (None if forgets else PLANS[0])


def test_a_second_compile_neither_ranks_nor_searches(device_name, monkeypatch):
    matrix, options = scattered(40, 40, 0.2), {"columns": 1, "device": device_name}
    first = gsparse.compile(matrix, **options)
    monkeypatch.setattr(Planner, "shortlist", property(lambda self: pytest.fail("it planned again")))
    second = gsparse.compile(2 * matrix, **options)
    assert second.plan == first.plan
    assert_multiplies(second, 2 * matrix, open_device(device_name), columns=1)


def test_a_cache_that_cannot_be_written_loses_no_search(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(winners.WINNERS, "name", tmp_path / "file")
    assert Scripted({PLANS[1]: [5.0]}).tune().best.plan == PLANS[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data | {"family": "later"},
        lambda data: data | {"fields": data["fields"] | {"lanes": "8"}},
        lambda data: data | {"fields": data["fields"] | {"name": "later"}},
        lambda data: data | {"fields": data["fields"] | {"later": True}},
        lambda data: data | {"fields": data["fields"] | {"parts": [data["fields"]["parts"][0] | {"later": 1}]}},
        lambda data: [data],
    ],
)
def test_a_saved_plan_that_is_damaged_or_from_another_release_is_none(damage):
    data = json.loads(json.dumps(Spmm.plan_to_data(PLANS[0])))
    assert Spmm.plan_from_data(data) == PLANS[0]
    assert Spmm.plan_from_data(damage(data)) is None


def test_every_plan_of_a_full_search_survives_json():
    for plan in planner_for(to_csr(scattered(512, 512, 0.2), FP16), PROBLEM, H100, effort="full").first_wave():
        assert Spmm.plan_from_data(json.loads(json.dumps(Spmm.plan_to_data(plan)))) == plan
