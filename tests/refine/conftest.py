import os
import sys
from dataclasses import replace

import pytest

from gsparse import cli
from gsparse.core.cache import cache_folder
from gsparse.refine import judge, store
from gsparse.refine.chat import KEY_VARIABLE, Settings
from gsparse.refine.examiner import Examiner
from gsparse.refine.judge import Times
from gsparse.refine.screening import screen
from gsparse.runtime.emulator import Emulator
from tests.refine.server import ScriptedServer
from tests.tuning.conftest import entries  # noqa: F401


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """Provide an empty folder of transcripts and winners, and no key of the user's."""
    folder = tmp_path / "refined"
    folder.mkdir()
    monkeypatch.setattr(store, "cache_folder", lambda name: cache_folder(str(tmp_path / name)))
    monkeypatch.setattr(store, "WINNERS", str(folder / "winners"))
    monkeypatch.setenv(KEY_VARIABLE, "")
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    return folder


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def settings(server):
    return lambda **changes: Settings(**{"endpoint": server.url, "model": "scripted", "on_host": True} | changes)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
        monkeypatch.setattr(sys, "argv", ["gsparse", *arguments])
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.fixture
def in_process(monkeypatch):
    """Examine without a child process. This suits only kernels that end, and that stay within the guard bands."""

    def examine(job):
        for rewrite in job.candidate.rewrites:
            screen(rewrite.source)
        return Examiner(job._replace(call_seconds=0), Emulator(hardware=job.hardware)).examine()

    monkeypatch.setattr(judge, "examine", examine)


@pytest.fixture
def fake_timer(in_process, monkeypatch):
    """Make every correct answer take half as long as the incumbent."""
    examine, fast, slow = judge.examine, Times([5.0], [6.0]), Times([10.0], [11.0])
    monkeypatch.setattr(judge, "examine", lambda job: replace(examine(job), times=fast, incumbent_times=slow))
