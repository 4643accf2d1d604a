"""Which split plans are offered, which are refused, and where they compile."""

import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.core.precision import BF16, FP16, FP32
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.ops.spmm.split.space import around, shortlist
from gsparse.ops.spmm.split.strips import Selection, strip_stats
from gsparse.runtime.emulator import LIKE_H100
from gsparse.runtime.nvcc import compile_cubin, supported_archs
from tests.matrix_cases import scattered, with_dense_tiles
from tests.ops.spmm.split.test_products import DIVIDED, REST
from tests.planning import sources_of_plan
from tests.products import assert_multiplies

SMALL = to_csr(np.eye(2), FP16)
BLOCKS = scipy.sparse.block_diag([np.ones((16, 16))] * 64, format="csr")


def offered(matrix, problem=Problem(32), precision=FP16, hardware=LIKE_H100):  # noqa: B008 (it is frozen)
    return shortlist(to_csr(matrix, precision), problem, hardware, "auto")


def test_the_census_counts_strips_fragments_and_nonzeros():
    dense = np.zeros((40, 100))
    dense[:16, :33] = dense[0, 50:60] = dense[39, 7] = 1
    assert strip_stats(to_csr(dense, FP16), Selection(16, 1, False)) == (2, 4, 3, 16 * 33 + 11)
    assert strip_stats(to_csr(dense, FP16), Selection(16, 2, False)) == (1, 3, 3, 16 * 33)
    assert strip_stats(to_csr(dense, FP16), Selection(64, 1, False)) == (1, 3, 3, 16 * 33 + 11)


def test_nothing_is_offered_where_tensor_cores_cannot_pay():
    assert offered(BLOCKS)
    assert offered(scattered(1000, 4000, 0.002)) == []
    assert offered(scipy.sparse.csr_array((50, 50))) == []
    assert offered(BLOCKS, Problem(1)) == []
    assert offered(BLOCKS, precision=FP32) == []
    assert offered(BLOCKS, hardware=replace(LIKE_H100, arch=75)) == []


def test_cuda_cores_are_offered_the_scattered_nonzeros_only_if_there_are_many():
    assert not any(plan.rest for plan in offered(BLOCKS))
    assert any(plan.rest for plan in offered(BLOCKS + scattered(1024, 1024, 0.004)))


def test_rows_are_sorted_only_if_that_saves_fragments():
    assert not any(plan.similar for plan in offered(BLOCKS))
    assert offered(BLOCKS[np.random.default_rng(0).permutation(1024)])[0].similar


def test_neighbours_differ_and_most_are_legal():
    matrix = to_csr(with_dense_tiles(), FP16)
    for plan in (SplitPlan(), DIVIDED):
        neighbours = {each for each in around(plan, matrix, Problem(64), LIKE_H100) if each != plan}
        assert sum(each.unsupported(matrix, LIKE_H100) is None for each in neighbours) >= 7


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"height": 24}, "16, 32 or 64 rows"),
        ({"threshold": 17, "rest": REST}, "between 1 and"),
        ({"threshold": 2}, "needs a partition"),
        ({"rest": REST}, "leaves them nothing"),
        ({"height": 64, "panel": 128}, "at most 4096"),
        ({"depth": 0}, "fragments"),
        ({"stages": 9}, "stages"),
        ({"warps": 3}, "warps"),
        ({"warps": 16, "height": 64, "panel": 64}, "registers"),
        ({"warps": 16, "stages": 8, "panel": 128}, "shared memory"),
        ({"threshold": 2, "rest": replace(REST, lanes=3)}, "lanes"),
    ],
)
def test_an_illegal_plan_gives_its_reason(change, reason):
    assert reason in SplitPlan(**change).unsupported(SMALL, LIKE_H100)


def test_too_many_zeros_are_refused_before_they_are_stored(monkeypatch):
    monkeypatch.setattr("gsparse.ops.spmm.split.encoding.MAX_VALUES", 1000)
    with pytest.raises(gsparse.Error, match="more than 1,000 values"):
        gsparse.compile(BLOCKS, precision="fp16", strategy="split", device="emulator")


def test_a_divided_plan_survives_a_file(tmp_path, device_name, device):
    assert Spmm.plan_from_data(json.loads(json.dumps(Spmm.plan_to_data(DIVIDED)))) == DIVIDED
    matrix, strategy = with_dense_tiles(), {"tensor_cores": {}, "warp": "rows(1)"}
    op = gsparse.compile(matrix, columns=24, precision="fp16", strategy=strategy, device=device_name)
    op.save(tmp_path / "a.safetensors")
    loaded = gsparse.load(tmp_path / "a.safetensors", device=device_name)
    assert loaded.plan == op.plan
    matrix.data *= -1
    loaded.update_values(matrix.data)
    assert_multiplies(loaded, matrix, device)


@pytest.mark.parametrize(
    ("plan", "precision", "columns", "arch"),
    [(DIVIDED, BF16, 13, 80), (SplitPlan(height=32, panel=64), FP16, 128, 120), (SplitPlan(stages=8), FP16, 8, 89)],
)
def test_nvcc_compiles_it_without_spills(plan, precision, columns, arch):
    if arch not in supported_archs():
        pytest.skip(f"this nvcc does not compile for sm_{arch}")
    first, *others = sources_of_plan(plan, to_csr(np.eye(2), precision), Problem(columns), LIKE_H100)
    assert compile_cubin(first, arch).spill_bytes == 0
    assert len([compile_cubin(source, arch) for source in others]) == bool(plan.rest)
