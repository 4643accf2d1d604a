"""A run copes with a busy server, an empty account, a refusal and a filtered reply."""

import json
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from gsparse.refine import chat
from gsparse.refine.chat import KEY_VARIABLE, Chat, NoReply, requested_wait
from gsparse.refine.loop import refine
from gsparse.runtime.emulator import Emulator
from tests.refine import weak
from tests.refine.server import Response, completion

MESSAGES = [{"role": "user", "content": "Hello"}]
NO_QUOTA = json.dumps({"error": {"message": "Pay first.", "type": "insufficient_quota", "code": "insufficient_quota"}})


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Record the client's waits, which then take no time."""
    slept = []
    clock = SimpleNamespace(
        time=time.time, monotonic=lambda: sum(slept), sleep=lambda seconds: seconds and slept.append(seconds)
    )
    monkeypatch.setattr(chat, "time", clock)
    return slept


@pytest.fixture
def run(server, settings, in_process):
    def refined(*script, **changes):
        server.script += script
        return refine(weak.task(Emulator()), Emulator(), settings(**changes))

    return refined


def busy(after, status=429):
    return Response(status, "busy", (("retry-after", after),) if after else ())


def answer_with(finish_reason="stop", **message):
    choice = {"finish_reason": finish_reason, "message": message or None}
    return Response(200, json.dumps({"choices": [choice], "usage": {"total_tokens": 77}}))


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "121"}, 121),
        ({"retry-after": "9", "retry-after-ms": "8500"}, 8.5),
        ({"retry-after": "9", "retry-after-ms": "soon"}, 9),
        ({"retry-after": "Sun, 06 Nov 1994 08:54:37 GMT", "date": "Sun, 06 Nov 1994 08:49:37 GMT"}, 300),
        ({"retry-after": "Sunday, 06-Nov-94 08:54:37 GMT", "date": "Sun Nov  6 08:49:37 1994"}, 300),
        *(({"retry-after": text}, 0) for text in ("", "-5", "nan", "soon", "Sun, 06 Nov 1994 08:49:37 GMT")),
        ({"retry-after": f"Sun, 06 Nov {'9' * 30} 08:49:37 GMT"}, 0),
    ],
)
def test_the_wait_is_read_as_seconds_or_as_a_date(headers, seconds):
    assert requested_wait(headers) == seconds


@pytest.mark.parametrize("status", [429, 503])
def test_a_long_wait_within_the_budget_is_kept_and_costs_no_round(run, waits, status):
    result = run(busy("400", status), "An idea.", rounds=1, reply_seconds=300)
    assert (waits, result.rounds[0].reply) == ([400], "An idea.")


@pytest.mark.parametrize("after", ["3600", "1e999", formatdate(2**33, usegmt=True)])
def test_a_wait_beyond_the_budget_ends_the_run_at_once(run, server, waits, after):
    result = run(*[busy(after)] * 30)
    assert (len(server.requests), len(result.rounds), waits) == (1, 1, [])
    assert "HTTP 429" in result.ending
    assert "refine.seconds leaves only" in result.ending


@pytest.mark.parametrize(("after", "expected"), [("130", [130] * 3), (None, [0.5, 1, 2]), ("0", [0.5, 1, 2])])
def test_the_next_round_waits_too(run, waits, after, expected):
    result = run(*[busy(after)] * 3, "An idea.", rounds=2)
    assert (waits, [each.reply for each in result.rounds]) == (expected, [None, "An idea."])


@pytest.mark.parametrize("status", [429, 403, 200])
def test_an_account_without_quota_is_asked_once(run, server, status):
    result = run(*[Response(status, NO_QUOTA)] * 30)
    assert (len(server.requests), result.tokens) == (1, 0)
    assert "no quota left" in result.ending
    assert "Pay first." in result.ending


def test_a_gateways_late_error_counts_as_its_status(run, server, waits):
    result = run(*(Response(200, json.dumps({"error": {"code": code}})) for code in (429, 402)))
    assert (len(server.requests), waits) == (2, [0.5])
    assert "HTTP 402" in result.ending


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (answer_with(content=None, refusal="I will not."), "the model refused: 'I will not.'"),
        (answer_with(content=[{"type": "refusal", "refusal": "I will not."}]), "the model refused: 'I will not.'"),
        (answer_with("refusal", content="I will not."), "the model refused: 'I will not.'"),
        (answer_with("content_filter"), "content filter"),
        (lambda prompt: completion(weak.answer()(prompt), "content_filter", 77), "content filter"),
        (answer_with("error", content="Half of"), "broke off"),
    ],
)
def test_a_refused_or_filtered_reply_is_named_and_counted_but_not_judged(run, response, cause):
    result = run(response, rounds=1)
    assert cause in json.loads(result.transcript.read_text())["rounds"][0]["feedback"]
    assert (result.answered, result.tokens) == (False, 77)
    assert cause in result.ending


def test_a_refusal_does_not_repeat_the_key(server, settings, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "made-up-swordfish")
    server.script.append(answer_with(refusal="Not for made-up-swordfish."))
    with pytest.raises(NoReply, match=r"Not for \[key\]"):
        Chat(settings()).ask(MESSAGES, 10, 30)
