"""What the planner proposes, how it explains itself, and the arguments of `compile` that steer it."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.io

import gsparse
from gsparse.core.precision import FP16, FP32, PRECISIONS
from gsparse.core.protocol import Terms
from gsparse.matrices.convert import to_csr
from gsparse.matrices.quantisation import parse_quantisation, quantise
from gsparse.ops.spmm.base import Problem, SpmmFamily
from gsparse.ops.spmm.boxes import launch
from gsparse.ops.spmm.boxes.plan import NAMED, BoxesPlan
from gsparse.ops.spmm.operation import Spmm
from gsparse.ops.spmm.tiles import TILES
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.runtime.devices import open_device
from gsparse.tuning.explain import explain
from gsparse.tuning.model import ALWAYS, Curve, FamilyModel, Model, Row, shipped_model
from gsparse.tuning.planner import Options, Planner, pick_diverse
from tests.matrix_cases import awkward, scattered, with_row_lengths
from tests.planning import planner_for, shortlist
from tests.products import assert_multiplies
from tests.tuning.scripted import H100, MATRIX, PROBLEM, SKEWED

CUSTOM = {"thread": "nonzeros(8) BITMAP", "warp": "SEGMENT"}


def test_the_shortlist_is_in_the_order_of_the_estimates():
    planner = planner_for(MATRIX, PROBLEM, H100)
    assert (np.diff(planner.estimates(planner.shortlist)) >= 0).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_another_model_gives_another_pick(sign):
    model = Model({"boxes": FamilyModel({}, [Curve("log block size", ALWAYS, [5, 10], [0, sign * 50])])})
    sizes = [plan.block_size for plan in shortlist(MATRIX, PROBLEM, H100, model=model)]
    assert sizes == sorted(sizes, reverse=sign < 0)
    assert len(set(sizes)) > 1


def test_neither_a_matrixs_name_nor_its_values_bear_on_the_plan(tmp_path, entries):
    plans = []
    for name, factor in [("cora", 1), ("wave", -7)]:
        scipy.io.mmwrite(tmp_path / f"{name}.mtx", factor * SKEWED)
        plans.append(gsparse.compile(gsparse.read(tmp_path / f"{name}.mtx"), device="emulator").plan)
        next(entries.iterdir()).unlink()
    assert plans[0] == plans[1]


def test_the_model_knows_that_one_thread_should_not_take_a_very_long_row():
    matrix = to_csr(with_row_lengths([50_000, *[3] * 3000], 50_000), FP32)
    planner = planner_for(matrix, Problem(1), H100)
    alone, best = planner.estimates([BoxesPlan("thread_total", (NAMED["thread_total"],), 1, 1), planner.shortlist[0]])
    assert alone > 30 * best


@pytest.mark.parametrize("seed", range(8))
def test_every_plan_of_a_full_search_has_an_estimate_and_the_traits_that_the_model_reads(seed):
    matrix = to_csr(awkward(seed), list(PRECISIONS.values())[seed // 2])
    planner = planner_for(
        matrix, Problem([1, 3, 32, 200][seed % 4], ["row", "column"][seed % 3 == 0]), H100, effort="full"
    )
    plans = planner.first_wave()
    estimates = planner.estimates(plans + planner.next_wave(plans[-1:], plans))
    assert ((estimates > 0.3) & (estimates < 1e5)).all()
    terms, model = (
        planner.terms(next(plan for plan in plans if isinstance(plan, BoxesPlan))),
        shipped_model(Spmm.model_file).families["boxes"],
    )
    assert set(model.scales) == {*terms.overheads, *terms.limits}
    known = {*terms.traits, "log estimate", *(f"share of {name}" for name in model.scales)}
    assert {curve.trait for curve in model.curves} <= known


def test_only_plans_that_fit_the_gpu_are_proposed():
    small = replace(H100, registers=8192, shared_bytes=2048)
    plans = shortlist(MATRIX, Problem(32), small)
    assert len(plans) < len(shortlist(MATRIX, Problem(32), H100))
    for plan in plans:
        assert launch.registers(plan, FP32) * plan.block_size <= small.registers
        assert launch.shared_bytes(plan, FP32) <= small.shared_bytes


def test_a_plan_that_idles_most_multiprocessors_is_unfit_only_on_a_gpu_that_has_many():
    matrix, plan = to_csr(scattered(4, 400_000, 0.8), FP32), BoxesPlan("block_total", (NAMED["block_total"],), 1, 1)
    assert "idle" in planner_for(matrix, Problem(1), H100).terms(plan).unfit
    assert planner_for(matrix, Problem(1), replace(H100, multiprocessors=4)).terms(plan).unfit is None


def test_large_weights_get_the_tiles_own_shortlist_and_no_features():
    matrix, problem = to_csr(scattered(2048, 2048, 0.3), FP16), Problem(8, "column")
    planner = planner_for(matrix, problem, H100)
    assert planner.first_wave() == TILES.shortlist(matrix, problem, H100, "auto")
    assert planner.operation.summary.computed == {}


@pytest.mark.parametrize("quantize", ["", "int8"])
def test_a_later_family_competes_for_large_and_for_quantised_weights(quantize):
    @dataclass(frozen=True)
    class LaterPlan:
        name, deterministic = "later", True

        def unsupported(self, matrix, hardware):
            return None

    later = SpmmFamily(
        "later",
        LaterPlan,
        ("later",),
        shortlist=lambda *_: [LaterPlan()],
        terms=lambda *_: Terms({"launch": 0.1}, {"memory": 0.1}, {}),
        least_bytes=lambda *_: 0,
        holds_quantised=True,
    )

    class Extended(Spmm):
        families = (*Spmm.families, later)

    matrix = to_csr(scattered(2048, 2048, 0.3), FP16)
    matrix = quantise(matrix, parse_quantisation(quantize)) if quantize else matrix
    planner = Planner(Extended(matrix, Problem(8, "column")), H100, Options())
    assert type(planner.shortlist[0]) is LaterPlan
    assert {type(plan) for plan in planner.default_plans} == {LaterPlan, TilesPlan}
    assert set(planner.operation.summary.computed) == {"size"}


def test_a_diverse_pick_prefers_a_different_plan_to_a_twin_of_the_first_but_not_a_hopeless_one():
    rows = [Row("boxes", "", Terms({}, {}, {"sorted": each})) for each in (0, 0, 1, 1)]
    assert pick_diverse(np.array([10, 10.1, 10.3, 90]), rows, 3) == [0, 2, 1]
    rows = [Row(family, "", Terms({}, {}, {})) for family in ("boxes", "boxes", "tiles")]
    assert pick_diverse(np.array([10, 10.1, 11]), rows, 2) == [0, 2]


def test_an_explanation_adds_up():
    text, planner = " ".join(explain(planner_for(MATRIX, PROBLEM, H100)).split()), planner_for(MATRIX, PROBLEM, H100)
    assert f"nnz {MATRIX.nnz}" in text
    assert f"longest {MATRIX.row_lengths.max()}" in text
    assert "132 multiprocessors" in text
    entries = re.findall(r"(\d+)\.(\*?) estimated (\S+) us: (.*?) costs in us: (.*?) factors: (.*?) traits:", text)
    assert {plan for _, star, _, plan, *_ in entries if star} == set(map(str, planner.default_plans))
    for rank, _, estimate, plan, costs, factors in entries:
        assert plan == str(planner.shortlist[int(rank) - 1])
        total = sum(map(float, re.findall(r"\d+\.\d+", costs))) * math.prod(
            map(float, re.findall(r"x(\S+) \(", factors))
        )
        assert total == pytest.approx(float(estimate), rel=0.05)


@pytest.mark.parametrize("pattern", [scattered(0, 0, 1), with_row_lengths([0, 0], 3), scattered(300, 300, 0.3)])
@pytest.mark.parametrize("strategy", ["auto", "tile_bitmap", "split", CUSTOM], ids=str)
def test_any_matrix_and_strategy_can_be_explained(pattern, strategy):
    assert "1.* estimated" in explain(planner_for(to_csr(pattern, FP16), PROBLEM, H100, strategy))


def test_strips_are_explained_in_words():
    text = explain(planner_for(to_csr(np.ones((32, 48)), FP16), PROBLEM, H100, "split"))
    assert "strips of 16 rows: at a threshold of 1, 1536 nonzeros in 6 fragments of 2 strips, the longest of 3" in text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"effort": "most"}, "unknown effort 'most'; choose from none, default, full"),
        ({"effort": "sample"}, "unknown effort"),
        ({"effort": None}, "unknown effort"),
        ({"deterministic": "no"}, "deterministic must be True or False"),
        ({"strategy": ["banded"]}, "a name, a mapping"),
        ({"strategy": "custom"}, "unknown strategy"),
        ({"strategy": CUSTOM | {"block_size": 100}}, "a block has"),
        ({"strategy": CUSTOM | {"atomic": True}, "deterministic": True}, "atomics"),
    ],
)
def test_bad_options_are_refused_with_their_reason(options, reason):
    with pytest.raises(gsparse.Error, match=reason):
        gsparse.compile([[1]], device="emulator", **options)


def test_a_custom_plan_multiplies_and_is_saved_and_loaded(device_name, tmp_path):
    matrix = awkward(0)
    op = gsparse.compile(matrix, columns=4, strategy=CUSTOM, device=device_name)
    op.save(tmp_path / "a.safetensors")
    loaded = gsparse.load(tmp_path / "a.safetensors", device=device_name)
    assert (loaded.plan.name, loaded.plan) == ("custom", op.plan)
    assert_multiplies(loaded, matrix, open_device(device_name), columns=4)
