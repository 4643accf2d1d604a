"""Refinement works with the real timer. No kernel here loops for ever or writes out of bounds."""

import json

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.core.precision import BF16, FP16, FP64
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.refine.loop import make_task, refine
from gsparse.runtime.devices import open_device
from gsparse.tuning.planner import Options
from tests.matrix_cases import scattered
from tests.planning import bench_for
from tests.refine import weak

pytestmark = pytest.mark.gpu
ROWS = 4000


def test_a_faster_answer_beats_a_weak_incumbent_and_the_library_uses_it(server, settings, tmp_path):
    device, A = open_device("cuda"), weak.matrix(ROWS)
    server.script.append(weak.answer(ROWS))
    result = refine(weak.task(device, A), device, settings(rounds=1, on_host=False))
    print(result.rounds[0].feedback)
    assert result.rounds[0].accepted
    assert "registers" in result.rounds[0].feedback

    gsparse.compile(A, strategy=weak.PLAN, device="cuda").save(tmp_path / "a.safetensors")
    op, x = gsparse.load(tmp_path / "a.safetensors", device="cuda", trust_code=True), np.arange(ROWS)
    assert result.winner.rewrites[0].source in op.source
    assert op @ x == pytest.approx(A @ x, rel=1e-5)
    assert op(x, alpha=2.0) == pytest.approx(2 * A @ x, rel=1e-5)


def test_the_incumbents_own_kernel_is_no_faster(server, settings):
    device = open_device("cuda")
    server.script.append(lambda prompt: f"```cuda\n// The same again.\n{weak.source_in(prompt)}```")
    result = refine(weak.task(device, weak.matrix(ROWS)), device, settings(rounds=1, on_host=False))
    print(result.rounds[0].feedback)
    assert "correct, but not faster by more than the noise" in result.rounds[0].feedback


@pytest.mark.parametrize(
    ("strategy", "precision", "problem"),
    [("tile_bitmap", FP16, Problem(8, "column")), ("split", BF16, Problem(32)), ("warp_segment", FP64, Problem(8))],
)
def test_each_familys_own_kernel_is_found_correct(server, settings, strategy, precision, problem):
    device = open_device("cuda")
    bench = bench_for(to_csr(scattered(500, 2000, 0.4), precision), problem, device)
    server.script.append(lambda prompt: f"```cuda\n// The same again.\n{weak.source_in(prompt)}```")
    result = refine(make_task(bench, Options(strategy, "none")), device, settings(rounds=1, on_host=False))
    print(result.rounds[0].feedback)
    assert "registers" in result.rounds[0].feedback  # only a correct kernel is timed


def test_the_command_reports_its_winner_and_reuses_it_without_the_model(server, command, tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", weak.matrix(ROWS))
    case = f"matrix={tmp_path / 'a.npz'}", "columns=1", f"plan={json.dumps(weak.PLAN)}", "device=cuda"
    server.script.append(weak.answer(ROWS))
    first = command(*case, f"refine.endpoint={server.url}", "refine.model=scripted", "refine.rounds=1")
    again = command(*case)
    print(first[1], again[1])
    assert "1 of 1 rounds won" in first[1]
    for status, out, _ in (first, again):
        assert status == 0
        assert "rewritten by a language model" in out
    assert len(server.requests) == 1
