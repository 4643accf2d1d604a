"""Requests go only to the named server, and the key goes nowhere else."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from gsparse.cli import tune
from gsparse.core.errors import InputError
from gsparse.refine import judge
from gsparse.refine.chat import KEY_VARIABLE, Chat, NoReply
from tests.refine import weak
from tests.refine.server import Response, ScriptedServer, completion

KEY, MESSAGES = "made-up-swordfish", [{"role": "user", "content": "Hello"}]
MATRIX = Path(__file__).parents[2] / "matrix_example" / "bibd_9_5.mtx"


def keys_for(server, *more):
    case = f"matrix={MATRIX}", "device=emulator", "strategy=thread_total"
    return *case, f"refine.endpoint={server.url}", "refine.model=a/b:c", "refine.on_host=true", *more


def test_the_key_reaches_the_server_and_nothing_else(server, command, runs, in_process, monkeypatch, caplog):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    caplog.set_level(logging.DEBUG)
    server.script += [f"Your key is {KEY}.", Response(401, f"{'x' * 290} {KEY} is wrong")]
    status, out, err = command(*keys_for(server))
    _, config, _ = command(*keys_for(server), "--cfg", "all")
    (transcript,) = runs.glob("*/*/transcript.json")

    assert status == 0
    assert "0 of 2 rounds won" in out
    assert str(transcript) in out
    assert "model: a/b:c" in config
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    assert "Your key is [key]" in transcript.read_text()
    assert KEY[:7] not in "".join([out, err, config, caplog.text, transcript.read_text(), *server.prompts])


@pytest.mark.parametrize(
    "escaped",
    [quote, json.dumps, lambda key: json.dumps(key.replace("/", "\\/")), lambda key: key.replace("=", "\\u003D")],
)
def test_an_escaped_key_is_blanked_too(server, settings, monkeypatch, escaped):
    monkeypatch.setenv(KEY_VARIABLE, key := 'sword/"fish+==')
    server.script.append(Response(401, escaped(key)))
    with pytest.raises(NoReply, match=r"""HTTP 401: '"?\[key\]"?'$"""):
        Chat(settings()).ask(MESSAGES, 10, 30)


def test_a_dummy_key_garbles_no_feedback(server, command, in_process, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "e")
    assert "the reply has no code" in command(*keys_for(server, "refine.rounds=1"))[1]


def test_no_process_of_a_sweep_inherits_the_key_and_each_case_sends_it(server, command, in_process, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    inherited = []

    def noting(function):
        return lambda *arguments: inherited.append(KEY_VARIABLE in os.environ) or function(*arguments)

    monkeypatch.setattr(tune, "probe", noting(tune.probe))  # the first to start any: git, and the compiler
    command("-m", *keys_for(server, "refine.rounds=1,1"))
    assert inherited == [False, False]
    assert [each["authorization"] for each in server.headers] == [f"Bearer {KEY}"] * 2


def test_the_child_inherits_no_secret(monkeypatch):
    for name in (KEY_VARIABLE, "SOME_OTHER_TOKEN"):
        monkeypatch.setenv(name, KEY)
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *words, **options: started.append(options) or start(*words, **options)
    )
    task = weak.task(weak.STAND_IN)
    with pytest.raises(judge.Rejection):
        judge.examine(judge.Job(task.subject, weak.STAND_IN.hardware, None, task.incumbent, None, 1, 0.01))
    assert started[0]["env"]["PATH"] == os.environ["PATH"]
    assert KEY not in str(started[0]["env"])


def test_the_clients_own_variables_a_proxy_and_a_redirect_lead_nowhere(server, settings, monkeypatch):
    with ScriptedServer() as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", KEY)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"x-secret: {KEY}")
        for name in ("OPENAI_BASE_URL", "http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(InputError, match="neither has a default"):
            Chat(settings(endpoint=None))
        server.script.append(Response(307, "", (("location", f"{other.url}/chat/completions"),)))
        with pytest.raises(NoReply, match="HTTP 307"):
            Chat(settings()).ask(MESSAGES, 10, 30)
    assert not other.requests
    assert KEY not in str(server.headers)
    assert os.environ["OPENAI_API_KEY"] == KEY


def test_a_busy_server_is_asked_again_and_a_new_one_gets_the_limits_new_name(server, settings):
    server.script += [Response(429, "busy"), Response(400, "use max_completion_tokens"), "Hello"]
    assert Chat(settings()).ask(MESSAGES, 10, 30) == ("Hello", False, 100)
    assert server.requests[-1] == {"model": "scripted", "messages": MESSAGES, "max_completion_tokens": 10}


def test_a_reply_in_parts_is_joined_without_its_thoughts(server, settings):
    texts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    server.script.append(completion([{"type": "thinking", "thinking": "Hmm"}, *texts]))
    assert Chat(settings()).ask(MESSAGES, 10, 30).text == "Hello"


def test_an_unreachable_server_is_named(settings, monkeypatch):
    monkeypatch.setattr("gsparse.refine.chat.RETRIES", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        with pytest.raises(NoReply, match=f"cannot reach {url}: .*connect") as caught:
            Chat(settings(endpoint=url)).ask(MESSAGES, 10, 30)
    assert caught.value.lasting


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"endpoint": ""}, "neither has a default"),
        ({"model": None}, "neither has a default"),
        ({"endpoint": "localhost:8000"}, "must be a URL"),
        ({"endpoint": "http://localhost:port"}, "must be a URL"),
        ({"endpoint": f"http://me:{KEY}@localhost/v1"}, "no password"),
        ({"endpoint": f"http://localhost/v1?key={KEY}"}, "no query"),
        ({"endpoint": "http://localhost/v1/chat/completions"}, "must end before /chat"),
        ({"rounds": 0}, "refine.rounds must be a positive"),
        ({"seconds": float("nan")}, "refine.seconds must be a positive"),
    ],
)
def test_a_bad_setting_is_named(settings, changes, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Chat(settings(**changes))
    assert KEY not in str(caught.value)


def test_a_malformed_key_and_a_missing_client_are_named(settings, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\nmore")
    with pytest.raises(InputError, match=f"^{KEY_VARIABLE} holds a space, or a character that is not printable ASCII$"):
        Chat(settings())
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(InputError, match=r"gsparse\[refine\]"):
        Chat(settings())


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("refine.on_host=false", "refine.on_host=true"),
        ("deterministic=true", "equal bits"),
        *((f"{sign}refine.key=hunter2", "GSPARSE_API_KEY") for sign in ("", "+", "++")),
    ],
)
def test_the_command_refuses_in_one_line_before_it_sends(server, command, key, cause):
    status, out, err = command(*keys_for(server, key))
    assert (status, out, err.count("\n"), server.requests) == (1, "", 1, [])
    assert cause in err
    assert "hunter2" not in err


def test_the_command_still_gives_its_kernel_if_no_reply_comes(server, command, in_process):
    server.script.append(Response(404, "no such model"))
    status, out, err = command(*keys_for(server))
    assert status == 1
    assert "verified" in out
    assert "the model gave no reply: the server answered HTTP 404" in err


def test_the_command_still_gives_its_kernel_if_the_time_ends_before_the_first_round(server, command):
    status, out, err = command(*keys_for(server, "refine.seconds=0.01"))
    assert (status, server.requests) == (1, [])
    assert "verified" in out
    assert "within the 0.01 s" in err


def test_ctrl_c_keeps_the_reply_that_was_being_judged(server, command, runs, in_process, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gsparse.refine.loop.parse_answer", interrupt)
    server.script.append("Paid for.")
    status, out, _ = command(*keys_for(server))
    (transcript,) = runs.glob("*/*/transcript.json")
    assert (status, len(server.requests)) == (130, 1)
    assert "it was interrupted" in out
    assert str(transcript) in out
    assert json.loads(transcript.read_text())["rounds"][0]["reply"] == "Paid for."
