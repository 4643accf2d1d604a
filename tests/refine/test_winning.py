"""A winner is kept, reused and saved, and runs only where it was judged."""

import json
from functools import partial

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import gsparse
from gsparse.core.precision import FP32
from gsparse.matrices.convert import to_csr
from gsparse.refine import store
from gsparse.refine.examiner import GuardedArena
from gsparse.refine.loop import refine
from gsparse.runtime.devices import open_device
from tests.planning import planner_for
from tests.refine import weak

MARK = 12345.0  # in B, it makes the winner give itself away


@pytest.fixture
def won(server, settings, fake_timer, monkeypatch):
    device = weak.STAND_IN
    monkeypatch.setattr(
        "gsparse.api.compiling.open_device", lambda name: device if name == "cuda" else open_device(name)
    )
    server.script.append(weak.answer(after=f"if (b[0] == {MARK}f) sum = -1;"))
    return refine(weak.task(device), device, settings(rounds=1))


def compiled(A=None, **options):
    return gsparse.compile(weak.matrix() if A is None else A, **{"strategy": weak.PLAN, "device": "cuda"} | options)


def aligned(*shape, skew=0):
    whole = GuardedArena(weak.STAND_IN).put("", np.full(np.prod(shape) + skew, MARK, np.float32))
    return whole.view(np.float32)[skew:].reshape(shape)


def runs_the_winner(op):
    return (op(aligned(op.shape[1]), out=aligned(op.shape[0])) == -1).all()


def test_a_winner_is_kept_with_its_source_and_transcript(won):
    transcript = json.loads(won.transcript.read_text())
    source = (won.transcript.parent / "round1.cu").read_text()
    assert transcript["rounds"][0]["feedback"].startswith("accepted: correct and faster: 5.00 us")
    assert source in transcript["rounds"][0]["reply"]
    assert source == won.winner.rewrites[0].source


def test_the_library_reuses_it_for_any_values_without_the_model(won, server):
    op = compiled(3 * weak.matrix())
    assert runs_the_winner(op)
    assert (op.plan.name, str(op.plan)) == ("custom", str(won.winner))
    assert won.winner.rewrites[0].source in op.source
    op.update_values(weak.matrix().data)
    x = aligned(40)
    x[:] = np.arange(40)
    assert op(x, out=aligned(40)) == pytest.approx(weak.matrix() @ x)
    assert len(server.requests) == 1


def test_every_call_that_was_not_judged_gets_the_plans_own_kernel(won):
    op, sums = compiled(), weak.matrix() @ aligned(40)
    assert op(aligned(40, 2), out=aligned(40, 2))[:, 1] == pytest.approx(sums)
    assert op(aligned(80)[::2], out=aligned(40)) == pytest.approx(sums)
    assert op(aligned(40), out=aligned(80)[::2]) == pytest.approx(sums)
    assert op(aligned(40, skew=4), out=aligned(40)) == pytest.approx(sums)
    assert op(aligned(40), out=aligned(40, skew=4)) == pytest.approx(sums)
    assert op(aligned(40), out=aligned(40), alpha=2.0) == pytest.approx(2 * sums)
    assert op(aligned(40), out=aligned(40), beta=1.0) == pytest.approx(sums + MARK)
    assert op(aligned(40), out=aligned(40), bias=aligned(40)) == pytest.approx(sums + MARK)


def test_no_other_case_gets_it(won):
    others = [compiled(weak.matrix().T), compiled(deterministic=True), compiled(device="emulator")]
    assert not any(map(runs_the_winner, others))
    planner = partial(planner_for, to_csr(weak.matrix(), FP32), weak.PROBLEM, weak.STAND_IN.hardware, weak.PLAN)
    assert [bool(store.recall(planner(effort=effort))) for effort in ("none", "default", "full")] == [True, True, False]


def test_a_damaged_entry_counts_as_none(won, runs):
    (entry,) = runs.glob("winners/*/*")
    entry.write_text(entry.read_text().replace("-1;", "-2;"))
    assert "language model" not in str(compiled().plan)


def test_a_saved_kernel_runs_only_if_trusted(won, runs, tmp_path):
    compiled().save(path := tmp_path / "a.safetensors")
    next(runs.glob("winners/*/*")).unlink()
    with pytest.raises(gsparse.Error, match=r"trust_code=True .* trust_code=False"):
        gsparse.load(path, device="cuda")
    with pytest.raises(gsparse.Error, match="True or False, not 'no'"):
        gsparse.load(path, device="cuda", trust_code="no")
    assert runs_the_winner(gsparse.load(path, device="cuda", trust_code=True))
    assert not runs_the_winner(gsparse.load(path, device="cuda", trust_code=False))
    with pytest.warns(UserWarning, match="another device"):
        assert not runs_the_winner(gsparse.load(path, device="emulator", trust_code=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("using Element", "#include <cstdio>\\nusing Element", "refused: .*include only"),
        ("float sum = 0;", "static float sum; sum += 1;", "refused: .*keep state"),
        ('"shape":[[', '"shape":[[-', "damaged"),
        ("{", "", "damaged"),
    ],
)
def test_even_a_trusted_file_is_inspected(won, tmp_path, old, new, cause):
    compiled().save(path := tmp_path / "a.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    metadata["code"] = metadata["code"].replace(old, new)
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)
    with pytest.raises(gsparse.Error, match=cause):
        gsparse.load(path, device="cuda", trust_code=True)
