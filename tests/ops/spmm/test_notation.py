"""The plans that users write. Whatever is accepted here must be accepted by every later release."""

import dataclasses
import random
import re
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from omegaconf import OmegaConf

import gsparse
from gsparse.core.precision import FP16, FP32, FP64
from gsparse.ops.spmm import notation
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes.parts import LEVELS, Cut, Part
from gsparse.ops.spmm.boxes.plan import NAMED, BoxesPlan
from gsparse.ops.spmm.notation import plan_from
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.runtime.devices import open_device
from tests.matrix_cases import with_dense_tiles
from tests.ops.spmm.drawing import boxes_plan
from tests.products import assert_multiplies

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/reference/plans.md").read_text(encoding="utf-8").partition("## Writing a plan")[2]


def read(text, columns=8, precision=FP16):
    return plan_from(OmegaConf.to_container(OmegaConf.create(text)), Problem(columns), precision)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("thread_total", "{sort: length, thread: rows(1) TOTAL}"),
        ("thread_bitmap", "{thread: nonzeros(32) BITMAP}"),
        ("warp_total", "{warp: rows(1) TOTAL}"),
        ("warp_bitmap", "{thread: runs(64) TOTAL, warp: BITMAP}"),
        ("warp_segment", "{thread: nonzeros(32) BITMAP, warp: SEGMENT}"),
        ("block_total", "{block: rows(1) TOTAL}"),
        ("block_bitmap", "{thread: runs(64) TOTAL, block: BITMAP}"),
    ],
)
def test_the_named_strategies_can_be_written(name, text):
    assert read(text) == BoxesPlan("custom", (NAMED[name],), lanes=1, vector=8)


def written(plan):
    """Write a plan in the notation, with every key and every reduction that the plan prints."""

    def words(part):
        cuts, reductions = {cut.level: cut for cut in part.cuts}, part.reductions(plan.geometry)
        levels = {level: f"{cuts.get(level, '')} {reductions.get(level, '')}".strip() or None for level in LEVELS}
        sort = "length" if part.sort else "none"
        return {**levels, "longest": part.longest, "until": part.until, "sort": sort, "load": part.load}

    fields = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan) if field.name != "name"}
    stream = ["A"] * fields.pop("stream_a") + ["C"] * fields.pop("stream_c")
    renamed = {"sort": ["shared columns"] * fields.pop("similar"), "stream": stream, "atomics": fields.pop("atomic")}
    return fields | renamed | {"parts": [words(part) for part in plan.parts]}


def meaning(plan):
    """Normalise the joins, since one that has nothing to do, or that a partition implies, makes no difference."""
    parts = tuple(dataclasses.replace(part, join=part.scheme(plan.geometry).join) for part in plan.parts)
    return dataclasses.replace(plan, parts=parts)


def test_every_legal_plan_can_be_written():
    for seed in range(300):
        plan = boxes_plan(random.Random(seed), FP16)
        assert meaning(plan_from(written(plan), Problem(1), FP16)) == meaning(plan)


def test_a_split_plan_can_be_written():
    text = "rows: 32, threshold: 5, sort: shared columns, panel: 16, depth: 3, warps: 2, stages: 4"
    plan = read(f"{{tensor_cores: {{{text}}}, warp: rows(1)}}")
    assert plan == SplitPlan("custom", 32, 5, True, 16, 3, 2, 4, rest=read("{warp: rows(1)}"))
    assert read("{tensor_cores: {}}", columns=128) == SplitPlan("custom", panel=64)


def test_spelling_is_forgiven():
    expected = BoxesPlan("custom", (Part((Cut("warp", "merge_path", 64),)),), 1, 8, block_size=64, similar=True)
    for partition in ("merge path(64)", "merge_path(64)", " Merge-Path ( 64 ) ", "MERGEPATH(64), bitmap"):
        mapping = {"Warp": partition, "block size": 64, "SORT": "Shared_Columns", "thread": None}
        assert plan_from(mapping, Problem(8), FP16) == expected


def test_the_plans_sort_and_load_serve_parts_without_their_own():
    plan = read("{sort: length, load: 2, parts: [{until: 9, warp: rows(1), sort: none}, {warp: rows(1), load: 8}]}")
    assert [(part.sort, part.load) for part in plan.parts] == [(False, 2), (True, 8)]


@pytest.mark.parametrize(
    ("options", "columns", "precision", "lanes", "vector"),
    [
        ("", 1, FP32, 1, 1),
        ("", 24, FP16, 4, 8),
        ("", 70, FP64, 32, 2),
        ("vector: 2", 32, FP32, 16, 2),
        ("vectors: 2", 32, FP32, 4, 4),
        ("lanes: 2", 32, FP32, 2, 4),
    ],
)
def test_b_is_divided_to_suit_its_width(options, columns, precision, lanes, vector):
    plan = read(f"{{warp: rows(1), {options}}}", columns, precision)
    assert (plan.lanes, plan.vector) == (lanes, vector)


@pytest.mark.parametrize("columns", [8, 256])
def test_a_box_of_several_rows_may_say_bitmap_whatever_the_lanes(columns):
    assert read("{warp: rows(4) BITMAP}", columns) == read("{warp: rows(4)}", columns)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{}", "needs a partition"),
        ("{warp: SEGMENT}", "needs a partition"),
        ("{grid: rows(1)}", "unknown key 'grid'; choose from parts, block"),
        ("{1: rows(1)}", "unknown key 1"),
        ("{warp: rows(1), WARP: rows(2)}", "gives warp twice"),
        ("{warp: 4}", "warp in the plan must be a partition, a reduction or both"),
        ("{warp: rows(1.5)}", "a partition, a reduction or both"),
        ("{warp: rows(1) runs(2)}", "a partition, a reduction or both"),
        ("{warp: rows}", "size in brackets"),
        ("{warp: tiles(4)}", "rows, runs, nonzeros, balanced or merge path, not 'tiles'"),
        ("{warp: rows(1) SUM}", "TOTAL, BITMAP or SEGMENT, not 'sum'"),
        ("{warp: rows(0)}", "at least one"),
        ("{warp: rows(-3)}", "at least one"),
        ("{warp: runs(4000000000)}", r"fewer than 2\^31"),
        ("{thread: nonzeros(8) TOTAL}", "a thread reduces by BITMAP, not by TOTAL"),
        ("{thread: rows(1) BITMAP}", "a thread reduces by TOTAL, not by BITMAP"),
        ("{thread: nonzeros(8) SEGMENT}", "not by SEGMENT"),
        ("{thread: runs(8), warp: SEGMENT}", "a warp reduces by BITMAP, not by SEGMENT"),
        ("{thread: nonzeros(8), block: balanced(99) BITMAP}", "a block reduces by SEGMENT, not by BITMAP"),
        ("{thread: rows(1), warp: BITMAP}", "splits no row"),
        ("{warp: rows(1), lanes: 3}", "lanes"),
        ("{warp: rows(1), lanes: 0}", "lanes"),
        ("{warp: rows(1), vector: 0}", "1, 2, 4 or 8 columns"),
        ("{warp: rows(1), lanes: true}", "lanes in the plan must be a whole number, not True"),
        ("{warp: rows(1), load: 4.0}", "whole number"),
        ("{warp: rows(1), narrow: 1}", "true or false"),
        ("{warp: rows(1), growth: .nan}", "between 1 and 4"),
        ("{warp: rows(1), growth: much}", "a number"),
        ("{warp: rows(1), sort: true}", "length, shared columns, a list of both or none"),
        ("{warp: rows(1), stream: [A, B]}", "A, C"),
        ("{warp: rows(1), longest: 8}", "last part must take all"),
        ("{parts: []}", "a list of 1 to 16"),
        ("{parts: {warp: rows(1)}}", "a list of 1 to 16"),
        ("{parts: [rows(1)]}", "part 1 must be a mapping"),
        ("{parts: [{warp: rows(1)}], thread: rows(1)}", "thread belongs in one of them"),
        ("{parts: [{warp: rows(1)}, {warp: rows(1), lanes: 2}]}", "part 2 has the unknown key 'lanes'"),
        ("{parts: [{warp: rows(1), sort: shared columns}]}", "sort in part 1 must be length or none"),
        ("{parts: [{warp: rows(1)}, {warp: rows(2)}]}", "must rise"),
        ("{tensor_cores: true}", "tensor_cores must be a mapping"),
        ("{tensor_cores: {height: 16}}", "unknown key 'height'"),
        ("{tensor_cores: {threshold: 4}}", "needs a partition for CUDA cores"),
        ("{tensor_cores: {}, sort: shared columns}", "beside tensor_cores, sort is for CUDA cores"),
        ("{tensor_cores: {rows: 8}}", "16, 32 or 64 rows"),
    ],
)
def test_a_mistake_gives_its_reason(text, reason):
    with pytest.raises(gsparse.Error, match=reason):
        read(text)


KEYS = st.sampled_from([*notation._PLAN, *notation._TENSOR_CORES])
LEAVES = st.one_of(
    st.sampled_from(["rows(1)", "nonzeros(8) BITMAP", "SEGMENT", "length", "A", 1, 4, 10**400]),
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=9), st.binary(max_size=2)),
)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_mapping_gives_a_plan_or_one_short_line(mapping):
    try:
        outcome = plan_from({"thread": "nonzeros(8)"} | mapping, Problem(8), FP16).name
    except gsparse.Error as error:
        outcome = str(error)
    assert re.fullmatch(r".{6,400}", outcome)


def test_the_page_lists_just_the_keys_that_exist():
    assert set(re.findall(r"^\| `([a-z_]+)` \|", PAGE, re.MULTILINE)) == (
        {*notation._PLAN, *notation._TENSOR_CORES} - {"parts", "tensor_cores", *LEVELS}
    )


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[:20])
def test_the_pages_examples_multiply(example, device_name, device):
    matrix, strategy = with_dense_tiles(), OmegaConf.create(example)
    op = gsparse.compile(matrix, columns=24, precision="fp16", strategy=strategy, device=device_name)
    assert op.plan.name == "custom"
    assert_multiplies(op, matrix, device)


def test_the_pages_program_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("gsparse.api.compiling.open_device", lambda name: open_device("emulator"))
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert "thread nonzeros(32) BITMAP, then warp SEGMENT" in capsys.readouterr().out
