"""Which wgmma plans are legal, which are proposed, and which plan serves a call."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from gsparse.core.precision import FP16
from gsparse.matrices.pruning import pruned_weights
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.ops.spmm.serving import serving_plan
from gsparse.ops.spmm.tiles.encoding import encode
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.ops.spmm.wgmma.config import partition_work
from gsparse.ops.spmm.wgmma.launch import render_source, unsupported_b
from gsparse.ops.spmm.wgmma.plan import FULL_TILE_BYTES, WgmmaPlan
from gsparse.ops.spmm.wgmma.space import rank_plans
from gsparse.runtime import nvcc
from gsparse.runtime.compiler import build
from gsparse.runtime.device import View
from gsparse.runtime.emulator import LIKE_H100
from tests.ops.spmm.tiles.cases import stored
from tests.planning import shortlist
from tests.products import suited

H100 = replace(LIKE_H100, emulated=False)
SHAPE = (4096, 14336)
KINDS = [
    *(WgmmaPlan(name, undo=4 * (name == "tile_delta")) for name in FULL_TILE_BYTES),
    *(
        WgmmaPlan(name, quantize=kind)
        for name in ("tile_bitmap", "tile_2_4")
        for kind in ("int4", "fp8", "fp8-dynamic")
    ),
]


def serving(plan, columns, hardware=H100, tuned=8, **b_fields):
    b, c = map(Problem(columns, "column").view, SHAPE[::-1])
    return serving_plan(plan, tuned, SHAPE, b._replace(**b_fields), c, hardware)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"name": "tile_block"}, "takes the formats"),
        ({"panel": 96}, "panel is out of range"),
        ({"k_groups": 0}, "k_groups is out of range"),
        ({"consumers": 3, "k_groups": 2}, "must divide"),
        ({"name": "tile_delta", "consumers": 3}, "must divide"),
        ({"quantize": "fp8-dynamic"}, "two tiles along K"),
        ({"quantize": "int8"}, "it is for int8 weights"),
        ({"panel": 256, "consumers": 3}, "registers"),
        ({"panel": 256, "k_groups": 2, "depth": 2}, "shared memory"),
    ],
)
def test_an_illegal_plan_says_why(fields, reason):
    assert reason in replace(WgmmaPlan("tile_bitmap"), **fields).unsupported(stored(np.eye(4)), H100)


@pytest.mark.parametrize("arch", [80, 89, 100])
def test_other_gpus_keep_the_portable_kernels(arch):
    hardware, matrix = replace(H100, arch=arch), pruned_weights(512, 512, "2:4", 0.5, FP16)
    assert WgmmaPlan("tile_2_4").unsupported(matrix, hardware) == "wgmma needs sm_90"
    assert {type(plan) for plan in shortlist(matrix, Problem(128), hardware, "tile_2_4")} == {TilesPlan}
    assert serving(TilesPlan("tile_2_4"), 128, hardware) == TilesPlan("tile_2_4")


@pytest.mark.parametrize("name", FULL_TILE_BYTES)
def test_legality_allows_for_the_largest_tile(name):
    assert (
        encode(stored(suited(scipy.sparse.csr_array(np.ones((64, 64))), name)), name).largest_tile
        == FULL_TILE_BYTES[name]
    )


@pytest.mark.parametrize(
    "b",
    [
        View(2, 64, 64, 1, 64),  # unaligned
        View(0, 60, 64, 1, 60),
        View(0, 64, 64, 1, 0),  # broadcast
        View(0, 64, 64, 1, -64),
        View(0, 64, 64, 2, 128),
        View(0, 64, 60, 60, 1),
        View(0, 0, 64, 64, 1),
        View(0, 8, 64, 2**31, 1),
    ],
    ids=str,
)
def test_tensor_copies_refuse_what_they_cannot_bring(b):
    assert unsupported_b(WgmmaPlan("tile_2_4"), b)
    assert not unsupported_b(WgmmaPlan("tile_2_4"), View(16, 60, 63, 1, 64))


def test_a_search_tries_both_families_where_either_may_win():
    matrix = pruned_weights(512, 512, "random", 0.5, FP16)
    families = [{type(plan) for plan in shortlist(matrix, Problem(n), H100, "tile_bitmap")} for n in (32, 64)]
    assert families == [{TilesPlan}, {TilesPlan, WgmmaPlan}]
    first = shortlist(matrix, Problem(256), H100, "tile_bitmap")[0]
    assert isinstance(first, WgmmaPlan)
    assert Spmm.plan_from_data(Spmm.plan_to_data(first)) == first
    assert "tensor copies" in Spmm(matrix, Problem(255)).unsupported(first, H100)


def test_a_b_that_wgmma_cannot_take_keeps_the_whole_search_of_tile_plans():
    matrix = pruned_weights(512, 512, "random", 0.5, FP16)
    plans = shortlist(matrix, Problem(100), H100, "tile_bitmap")
    assert {type(plan) for plan in plans} == {TilesPlan}
    assert len(plans) >= 13


def test_a_saved_plan_has_only_the_documented_fields():
    table = (Path(__file__).parents[4] / "docs/develop/kernels.md").read_text().partition("fields of `WgmmaPlan`")[2]
    fields = Spmm.plan_to_data(WgmmaPlan("tile_2_4"))["fields"].keys() - {"name", "quantize"}
    assert [name for name in fields if f"`{name}`" not in table.partition("\n#")[0]] == []


@pytest.mark.parametrize("kind", KINDS, ids=lambda plan: f"{plan.name} {plan.quantize}")
def test_every_width_is_served_from_the_tuned_encoding(kind):
    tuned = TilesPlan(kind.name, bulk=True, undo=kind.undo, quantize=kind.quantize)
    assert serving(tuned, 16) is tuned
    for columns in (33, 64, 100, 129, 256, 300, 2048):
        plan = serving(tuned, columns)
        assert (type(plan), plan.format, plan.unsupported_on(H100)) == (WgmmaPlan, tuned.format, None)
        work = partition_work(plan, SHAPE, columns, H100)
        assert work.clusters * plan.cluster * plan.multicast >= 0.6 * H100.multiprocessors


def test_a_wide_plan_hands_over_what_it_cannot_serve():
    wide = WgmmaPlan("tile_bitmap")
    assert serving(wide, 128, tuned=128) is wide
    assert (serving(wide, 1, tuned=128).panel, serving(wide, 1, tuned=1).panel) == (8, 8)
    assert isinstance(serving(wide, 128, tuned=128, pointer=2), TilesPlan)
    b, c = map(Problem(4096, "column").view, SHAPE[::-1])
    assert serving(wide, 4096, tuned=128).serving(SHAPE, b, c, H100).expand
    assert isinstance(serving(WgmmaPlan("tile_2_4"), 16384), WgmmaPlan)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [32, 64, 128, 192, 2048])
@pytest.mark.parametrize("kind", KINDS, ids=lambda plan: f"{plan.name} {plan.quantize}")
def test_ptxas_does_not_serialise_the_products_of_the_first_choice(kind, columns):
    b, c = map(Problem(columns, "column").view, SHAPE[::-1])
    source = render_source(rank_plans(kind, SHAPE, b, H100)[0], FP16, b, c)
    assert "serialized" not in build(source, nvcc.toolchain(90)).log.read_text()


@pytest.mark.parametrize(("version", "family"), [("12.1.105", TilesPlan), ("12.2.140", WgmmaPlan)])
def test_two_four_weights_take_wgmma_only_if_nvcc_has_its_sparse_form(version, family, monkeypatch):
    monkeypatch.setattr("gsparse.runtime.nvcc.nvcc_version", lambda: version)
    hardware = replace(LIKE_H100, name=f"an H100 with nvcc {version}", emulated=False)  # Rankings are cached by it.
    tuned, view = TilesPlan("tile_2_4", bulk=True), Problem(256, "column").view(4096)
    assert type(serving_plan(tuned, 8, (4096, 4096), view, view, hardware)) is family
