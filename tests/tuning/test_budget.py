"""How a search keeps to its memory."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gsparse.core.errors import OutOfMemoryError
from gsparse.core.precision import FP16, FP32
from gsparse.matrices.convert import to_csr
from gsparse.matrices.workspace import HOST_WORKSPACE
from gsparse.ops.spmm import budget
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes.bundles import bundle_stats
from gsparse.ops.spmm.budget import SpmmBudget, sample_of
from gsparse.ops.spmm.operation import Spmm
from gsparse.tuning import search
from gsparse.tuning.planner import Options
from tests.matrix_cases import scattered
from tests.planning import planner_for, shortlist
from tests.tuning.scripted import H100, MATRIX, PROBLEM, Scripted

BAND = scipy.sparse.diags_array([1.0] * 5, offsets=[-90, -1, 0, 1, 90], shape=(40_000, 40_000), format="csr")
NO_ROOM = OutOfMemoryError("out of memory")


def budget_for(monkeypatch, columns, available=math.inf, bounded=10**6):
    monkeypatch.setattr(budget, "available_bytes", lambda device: available)
    monkeypatch.setattr(budget, "SMALLEST_BOUNDED", bounded)
    planner = planner_for(to_csr(BAND, FP32), Problem(columns), H100)
    return SpmmBudget.of(planner.operation, None, planner.shortlist, planner.default_plans)


def test_a_small_operator_is_tuned_without_restraint(monkeypatch):
    found = budget_for(monkeypatch, 256, bounded=10**8)
    assert (found.nbytes, found.lean, found.shares[0], found.scarce) == (math.inf, False, 1, False)


def test_only_a_b_and_c_that_outgrow_the_budget_need_a_sample(monkeypatch):
    narrow, wide = budget_for(monkeypatch, 1), budget_for(monkeypatch, 256)
    assert narrow.shares[0] == 1
    assert wide.shares[0] * 2 * 40_000 * 256 * 4 < wide.nbytes < 8 * 6 * BAND.nnz
    assert not wide.scarce
    assert budget_for(monkeypatch, 1, available=4 * 6 * BAND.nnz).scarce


@pytest.mark.parametrize("share", [0.05, 0.3, 0.9])
@pytest.mark.parametrize("A", [BAND, scipy.sparse.random_array((30_000, 20_001), density=5e-4, rng=0)], ids=range(2))
def test_a_sample_keeps_the_lengths_of_rows_and_widens_none(A, share):
    matrix = to_csr(A, FP32)
    sample = sample_of(matrix, share)
    assert sample.shape == pytest.approx([share * side for side in matrix.shape], rel=0.35)
    assert sample.row_lengths.mean() == pytest.approx(matrix.row_lengths.mean(), rel=0.05)
    assert bundle_stats(sample, 1, False).widest_span <= bundle_stats(matrix, 1, False).widest_span
    sample.to_scipy().check_format(full_check=True)
    assert sample.to_scipy().has_canonical_format


@pytest.mark.parametrize("strategy", ["banded", "bundled", "split", "tile_bitmap", "tile_2_4", "activations"])
def test_the_least_bytes_of_a_plan_are_close_to_its_encoding(strategy):
    matrix = to_csr(scattered(256, 512, 0.9).toarray() * (np.arange(512) % 4 < 2), FP16)
    plan = shortlist(matrix, Problem(8), H100, strategy)[0]
    nbytes = plan.encoder(matrix)(matrix.values).data.nbytes
    assert 0.6 * nbytes < Spmm.family_of(plan).least_bytes(plan, matrix) <= nbytes


def winner_with(monkeypatch, scripts, available=math.inf):
    """Return what a search picks if each try follows the next of these scripts, and the rows that each was given."""
    rows, remaining = [], iter(scripts)

    def scripted_workload(operation, device, lean):
        rows.append(operation.matrix.shape[0])
        return next(remaining).workload(device)

    monkeypatch.setattr(budget, "SpmmWorkload", scripted_workload)
    monkeypatch.setattr(budget, "available_bytes", lambda device: available)
    monkeypatch.setattr(search, "memory_limit", lambda *_: nullcontext())
    monkeypatch.setattr(search, "leaving_no_arrays", lambda _: nullcontext())
    monkeypatch.setattr(Spmm, "check_kernels", lambda *_: None)
    operation = Spmm(replace(MATRIX, assigned_workspace=HOST_WORKSPACE), PROBLEM)
    return search.choose(operation, Scripted().device, Options()).plan, rows


@pytest.fixture
def plans():
    return planner_for(MATRIX, PROBLEM, H100).default_plans


def test_a_search_whose_first_plan_does_not_fit_starts_over_on_a_sample(plans, monkeypatch):
    winner, rows = winner_with(monkeypatch, [Scripted({plans[0]: [NO_ROOM]}), Scripted({plans[2]: [1.0]})])
    assert winner == plans[2]
    assert rows[1] < rows[0] == MATRIX.shape[0]


def test_without_memory_for_any_search_the_models_pick_serves(plans, monkeypatch):
    assert winner_with(monkeypatch, [Scripted(others=NO_ROOM)] * 3)[0] == plans[0]


def test_a_search_in_scarce_memory_is_repeated_when_there_is_more(plans, monkeypatch):
    assert winner_with(monkeypatch, [Scripted({plans[1]: [1.0]})], available=10**6)[0] == plans[1]
    assert winner_with(monkeypatch, [Scripted({plans[2]: [1.0]})])[0] == plans[2]
    assert winner_with(monkeypatch, [])[0] == plans[2]
