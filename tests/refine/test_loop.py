"""The whole loop runs against a scripted server."""

import json
import re
from dataclasses import replace

import pytest

from gsparse.core.errors import InputError, PlanError
from gsparse.core.precision import FP32
from gsparse.matrices.convert import to_csr
from gsparse.ops.sddmm.operation import Sddmm
from gsparse.refine import loop
from gsparse.refine.loop import refine
from gsparse.runtime.emulator import Emulator
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import Options
from tests.refine import weak
from tests.refine.server import Response, completion

EMULATOR = Emulator()


def check_rejected(server, settings, runs, script, feedback):
    """Check that the cause reaches the next round's prompt and the transcript, and that the incumbent stays."""
    server.script += script
    task = weak.task(EMULATOR)
    result = refine(task, EMULATOR, settings)
    assert re.search(feedback, result.rounds[0].feedback, re.DOTALL)
    assert f"Round 1: {result.rounds[0].feedback}" in server.prompts[-1]
    assert json.loads(result.transcript.read_text())["rounds"][0]["feedback"] == result.rounds[0].feedback
    assert result.winner == task.incumbent
    assert not list(runs.glob("winners/*/*"))


FAILURES = {
    "prose": (["You could try shared memory."], "no code"),
    "compile error": ([weak.answer(before="sum += missing;")], r"does not compile:\nkernel.cu:\d+:.*missing"),
    "wrong result": ([weak.answer(after="if (row == 7) sum += 1;")], "wrong result.* 1 of 40 .* row 7 .* in place of"),
    "skips": ([weak.answer(before="if (c[row] == c[row]) return;")], "wrong result .* C already filled"),
    "include": ([weak.answer(outside='#include "other.h"\n')], 'include only "device.cuh"'),
    "cut off": ([lambda prompt: completion(weak.answer()(prompt), "length")], "cut off at its limit of 8192"),
    "cut off unannounced": ([lambda prompt: weak.answer()(prompt)[:900]], "cut off inside a code block"),
    "429": ([Response(429, '{"error": "slow down"}')] * 3, "HTTP 429.*slow down"),
    "500": ([Response(500, "on fire")] * 3, "HTTP 500.*on fire"),
    "no completion": ([Response(200, '{"choices": []}')], "no chat completion"),
    "an error with 200": ([Response(200, '{"error": {"message": "no credit"}}')], "with an error.*no credit"),
    "no JSON": ([Response(200, "<html>")], "no chat completion"),
    "no content": ([completion(None)], "no code"),
    "another plan's number": (['```json\n{"plan": 99}\n```'], "from 1 to 1"),
    "the same plan": (['```json\n{"plan": 1}\n```'], "the incumbent itself"),
    "a plan against the user's": (['```json\n{"plan": {"thread": "rows(1)"}}\n```'], "the user chose the strategy"),
    "untimed": ([weak.answer()], "correct, but the emulator times nothing"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_bad_answer_gets_feedback_and_the_incumbent_survives(server, settings, runs, in_process, name):
    check_rejected(server, settings(rounds=2), runs, *FAILURES[name])


def test_a_reply_that_trickles_in_times_out(server, settings, runs, in_process):
    script = [completion("Hello " * 100)._replace(trickles=True)]
    check_rejected(server, settings(rounds=2, reply_seconds=1), runs, script, "timed out after 1 s")


def test_an_endless_loop_ends_its_child_alone(server, settings, runs, monkeypatch):
    monkeypatch.setattr(loop, "CALL_SECONDS", 0.5)
    monkeypatch.setattr(loop, "CALL_FACTOR", 0)
    script = [weak.answer(before="while (p.rows) *static_cast<volatile float*>(c) = 0;")]
    check_rejected(server, settings(rounds=2), runs, script, "did not finish within 0.5 s.*endless loop")


@pytest.mark.parametrize(
    ("write", "feedback"),
    [
        ("c[p.rows + 2] = 1;", "out of bounds, 8 bytes past the end of C"),
        pytest.param("c[1ll << 44] = 1;", r"illegal access .* in kernel.cu", marks=pytest.mark.slow),
    ],
)
def test_a_stray_write_is_found(server, settings, runs, write, feedback):
    check_rejected(server, settings(rounds=2), runs, [weak.answer(after=write)], feedback)


def test_the_emulator_runs_a_models_code_only_if_allowed(server, settings):
    with pytest.raises(InputError, match=r"refine\.on_host=true"):
        refine(weak.task(EMULATOR), EMULATOR, settings(on_host=False))
    assert not server.requests


def test_the_prompt_has_the_facts_and_is_the_same_for_any_values(server, settings, in_process):
    other = weak.matrix()
    other.data = other.data[::-1] * (other.indices % 3)
    for A in (weak.matrix(), other):
        refine(weak.task(EMULATOR, A), EMULATOR, settings(rounds=1))
    first, second = server.requests
    assert first == second
    facts = [
        "160 nonzeros",
        "longest 4",
        "132 multiprocessors",
        "rows(1) TOTAL",
        "Section(",
        "parts[0].columns = A + 128",
        "void walk(",
    ]
    assert [fact for fact in facts if fact not in server.prompts[0]] == []
    assert "DEVICE T shfl_xor(T x, int mask);" in first["messages"][0]["content"]


def test_the_next_round_sees_the_rejected_kernel(server, settings, in_process):
    server.script.append(weak.answer(before="sum += missing;"))
    refine(weak.task(EMULATOR), EMULATOR, settings(rounds=2))
    assert "sum += missing;" in server.prompts[1]


@pytest.mark.parametrize(("counted", "rounds"), [(20_000, 2), (None, 2)])
def test_the_tokens_bound_the_rounds_even_if_the_server_counts_none(server, settings, in_process, counted, rounds):
    server.script += [completion("word " * 5000, tokens=counted)] * 8
    result = refine(weak.task(EMULATOR), EMULATOR, settings(tokens=50_000, reply_tokens=40_000))
    assert (len(server.requests), result.ending[:14]) == (rounds, "too few tokens")
    assert server.requests[1]["max_tokens"] < 50_000 - result.rounds[0].tokens
    assert result.tokens <= 50_000


def test_the_time_bounds_a_request(server, settings, in_process):
    server.script.append(completion("Hello " * 1000)._replace(trickles=True))
    refine(weak.task(EMULATOR), EMULATOR, settings(tokens=1))  # compiles
    result = refine(weak.task(EMULATOR), EMULATOR, settings(seconds=0.5))
    assert (len(result.rounds), result.ending) == (1, "the time is spent")
    assert server.trickled_bytes < len("Hello " * 1000)


def test_a_refusal_that_would_last_ends_the_run(server, settings, in_process):
    server.script.append(Response(404, "no such model"))
    result = refine(weak.task(EMULATOR), EMULATOR, settings())
    assert len(server.requests) == 1
    assert "HTTP 404: 'no such model'" in result.ending


def test_a_spelt_out_plan_can_win_and_an_illegal_one_gets_its_reason(server, settings, fake_timer):
    task = weak.task(EMULATOR, plan="auto")._replace(incumbent=weak.task(EMULATOR).incumbent)
    plans = [{"thread": "nonzeros(8) TOTAL"}, {"thread": "rows(1)"}]
    server.script += [f"```json\n{json.dumps({'plan': plan})}\n```" for plan in plans]
    result = refine(task, EMULATOR, replace(settings(), rounds=3))
    assert "reduces by BITMAP, not by TOTAL" in result.rounds[0].feedback
    assert [each.accepted for each in result.rounds] == [False, True, False]
    assert "thread rows(1)" in str(result.winner)
    assert f"# The incumbent\n{result.winner}" in server.prompts[2]


def test_a_plan_that_drops_activations_is_refused_as_an_answer_and_as_a_start(server, settings, in_process):
    task = weak.task(EMULATOR, plan="auto")._replace(incumbent=weak.task(EMULATOR).incumbent)
    server.script.append('```json\n{"plan": {"activations": {}}}\n```')
    assert "sparse activations" in refine(task, EMULATOR, settings(rounds=1)).rounds[0].feedback
    with pytest.raises(PlanError, match="sparse activations"):
        loop.make_task(Bench(task.planner.operation.workload(EMULATOR)), Options("activations"))


def test_an_operation_without_a_harness_is_refused():
    operation = Sddmm.from_matrix(to_csr(weak.matrix(), FP32), Sddmm.Problem(8))
    with pytest.raises(PlanError, match="sddmm cannot be refined"):
        loop.make_task(Bench(operation.workload(EMULATOR)), Options())
