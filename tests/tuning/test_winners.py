"""What is remembered, and whom it serves."""

from dataclasses import replace

import pytest

import gsparse
from gsparse.core.precision import FP64
from gsparse.matrices.convert import to_csr
from gsparse.runtime.devices import open_device
from gsparse.tuning import search, winners
from gsparse.tuning.model import Model
from gsparse.tuning.planner import Planner
from tests.matrix_cases import scattered
from tests.products import assert_multiplies
from tests.tuning.scripted import H100, MATRIX, PROBLEM, SKEWED, WRONG, ScriptedBench

CASE = {"matrix": MATRIX, "problem": PROBLEM, "hardware": H100}
PLANNER = Planner(**CASE)
PLANS = PLANNER.default_plans


def test_the_winner_is_remembered_unless_a_fresh_search_is_asked_for():
    search.tune(ScriptedBench({PLANS[1]: [5.0]}))
    later = ScriptedBench({PLANS[0]: [1.0]})
    assert search.tune(later).best.plan == PLANS[1]
    assert later.measured == [PLANS[1]]
    assert search.tune(later, remembered=False).best.plan == PLANS[0]


def test_a_search_with_another_model_neither_reads_nor_leaves_a_winner():
    winners.remember(PLANNER, "default", PLANS[1])
    assert len(search.tune(ScriptedBench(), model=Model()).trials) > 1
    assert winners.recall(PLANNER, "default") == PLANS[1]


def test_a_higher_efforts_winner_serves_a_lower_one_and_never_the_reverse():
    def recalled():
        return [winners.recall(PLANNER, effort) for effort in ("none", "default", "full")]

    winners.remember(PLANNER, "none", PLANS[0])
    assert recalled() == [PLANS[0], None, None]
    winners.remember(PLANNER, "default", PLANS[1])
    assert recalled() == [PLANS[1], PLANS[1], None]
    winners.remember(PLANNER, "full", PLANS[2])
    assert recalled() == [PLANS[2]] * 3


def test_a_remembered_winner_that_now_fails_is_replaced():
    winners.remember(PLANNER, "full", PLANS[1])
    assert search.tune(ScriptedBench({PLANS[1]: [WRONG], PLANS[2]: [9.0]})).best.plan == PLANS[2]
    assert winners.recall(PLANNER, "default") == PLANS[2]


def test_an_illegal_winner_is_not_recalled():
    winners.remember(PLANNER, "default", replace(PLANS[0], lanes=3))
    assert winners.recall(PLANNER, "default") is None


@pytest.mark.parametrize(
    "damage",
    [lambda text: b"", lambda text: b"\xff\x00", lambda text: text[:-9], lambda text: text.replace(b"2", b"4")],
)
def test_a_corrupt_entry_leads_to_a_new_search(entries, damage):
    search.tune(ScriptedBench({PLANS[1]: [5.0]}))
    (entry,) = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert search.tune(ScriptedBench({PLANS[2]: [5.0]})).best.plan == PLANS[2]
    assert winners.recall(PLANNER, "default") == PLANS[2]


def test_a_winner_serves_other_values_and_nothing_else():
    winner = next(plan for plan in PLANS if plan.deterministic)
    winners.remember(PLANNER, "default", winner)
    assert winners.recall(Planner(**CASE | {"matrix": MATRIX.with_values(-MATRIX.values)}), "default") == winner
    for change in [
        {"matrix": MATRIX.row_range(0, 5)},
        {"matrix": to_csr(SKEWED, FP64)},
        {"problem": replace(PROBLEM, columns=16)},
        {"problem": replace(PROBLEM, cold=True)},
        {"hardware": replace(H100, multiprocessors=114)},
        {"strategy": winner.name},
        {"deterministic": True},
    ]:
        assert winners.recall(Planner(**CASE | change), "default") is None


@pytest.mark.parametrize("changed", ["tuning/model.json", "ops/spmm/boxes/total.cuh"])
def test_a_changed_model_or_kernel_forgets_the_winners(changed, tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "PACKAGE", tmp_path)
    monkeypatch.setattr(winners, "version", winners.version.__wrapped__)
    (tmp_path / changed).parent.mkdir(parents=True)
    (tmp_path / changed).write_text("before")
    winners.remember(PLANNER, "default", PLANS[0])
    assert winners.recall(PLANNER, "default") == PLANS[0]
    (tmp_path / changed).write_text("after")
    assert winners.recall(PLANNER, "default") is None


def test_a_second_compile_neither_ranks_nor_searches(device_name, monkeypatch):
    matrix, options = scattered(40, 40, 0.2), {"columns": 1, "device": device_name}
    first = gsparse.compile(matrix, **options)
    monkeypatch.setattr(Planner, "shortlist", property(lambda self: pytest.fail("it planned again")))
    second = gsparse.compile(2 * matrix, **options)
    assert second.plan == first.plan
    assert_multiplies(second, 2 * matrix, open_device(device_name), columns=1)


def test_a_cache_that_cannot_be_written_loses_no_search(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(winners, "cache_folder", lambda kind: tmp_path / "file")
    assert search.tune(ScriptedBench({PLANS[1]: [5.0]})).best.plan == PLANS[1]
