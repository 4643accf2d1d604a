import dataclasses
import multiprocessing
import os
import select
import shutil
import signal
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

from gsparse.core.errors import CompileError
from gsparse.runtime import compiler
from gsparse.runtime.compiler import Toolchain, build

# This compiler copies its source to its output in two slow halves, and counts its runs.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo "mock {version}" && exit
while [ "$2" != -o ]; do shift; done
echo $$ >> "$0.runs"
source=$(tail -n +2)
echo "$source" | grep mistake > /dev/null && printf 'In entry:\\nkernel.cu:1: error: a mistake\\n1 error\\n' && exit 1
printf 'binary of ' > "$3"
[ -e "$0.slow" ] && sleep "$(cat "$0.slow")"
printf %s "$source" >> "$3"
"""
SPAWN = multiprocessing.get_context("spawn")


def install(folder, version=1, header="// one"):
    (folder / "include").mkdir(parents=True)
    (folder / "include" / "device.cuh").write_text(header)
    (folder / "cc").write_text(COMPILER.format(version=version))
    (folder / "cc").chmod(0o755)
    return Toolchain(str(folder / "cc"), ("-O1",), (folder / "include",), ".bin")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GSPARSE_CACHE", str(tmp_path / "mon cache à moi"))
    return tmp_path / "mon cache à moi"


@pytest.fixture
def toolchain(tmp_path):
    return install(tmp_path)


def runs(folder):
    return [int(pid) for pid in (folder / "cc.runs").read_text().split()] if (folder / "cc.runs").exists() else []


def test_a_hit_starts_no_process(toolchain, monkeypatch):
    entry = build("é", toolchain)
    monkeypatch.delattr(subprocess, "Popen")
    assert build("é", toolchain) == entry
    assert entry.binary.read_text("utf-8") == "binary of é"
    assert entry.source.read_text("utf-8") == "é"


def test_source_flags_headers_and_version_all_count(toolchain, tmp_path):
    entries = [
        build("a", toolchain),
        build("b", toolchain),
        build("a", dataclasses.replace(toolchain, flags=("-O2",))),
        build("a", install(tmp_path / "edited", header="// two")),
        build("a", install(tmp_path / "newer", version=2)),
    ]
    assert len(set(entries)) == len(entries)


def test_a_copied_cache_serves_another_installation(toolchain, cache, tmp_path, monkeypatch):
    build("a", toolchain)
    elsewhere = tmp_path / "elsewhere"
    monkeypatch.setenv("GSPARSE_CACHE", str(shutil.copytree(cache, elsewhere / "cache")))
    assert build("a", install(elsewhere)).binary.is_relative_to(elsewhere)
    assert not runs(elsewhere)


@pytest.mark.parametrize("part", ["source", "binary", "log", "checksum"])
@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"\xff"), os.unlink], ids=["corrupt", "missing"])
def test_a_damaged_entry_is_rebuilt(toolchain, tmp_path, part, damage):
    damage(getattr(build("a", toolchain), part))
    assert build("a", toolchain).binary.read_text() == "binary of a"
    assert len(runs(tmp_path)) == 2


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=SPAWN)])
def test_of_many_at_once_only_one_compiles(toolchain, tmp_path, pool):
    (tmp_path / "cc.slow").write_text("0.7")
    with pool(3) as workers:
        entries = set(workers.map(build, ["a"] * 3, [toolchain] * 3))
    assert [entry.binary.read_text() for entry in entries] == ["binary of a"]
    assert len(runs(tmp_path)) == 1


def test_a_kill_leaves_nothing_that_looks_finished(toolchain, cache, tmp_path):
    (tmp_path / "cc.slow").write_text("3")
    builder = SPAWN.Process(target=build, args=("a", toolchain))
    builder.start()
    while builder.is_alive() and not (runs(tmp_path) and any(cache.rglob("*.draft"))):
        time.sleep(0.01)
    builder.kill()
    builder.join()
    os.killpg(runs(tmp_path)[0], signal.SIGKILL)
    assert not any(cache.rglob("kernel.bin"))

    (tmp_path / "cc.slow").unlink()
    assert build("a", toolchain).binary.read_text() == "binary of a"


def test_a_compiler_that_never_ends_is_an_error_and_leaves_the_entry_free(toolchain, cache, tmp_path, monkeypatch):
    (tmp_path / "cc.slow").write_text("60")
    monkeypatch.setattr(compiler, "TIME_LIMIT_S", 1)
    with pytest.raises(CompileError, match=f"cc did not finish within 1 s in {cache}"):
        build("a", toolchain)

    (tmp_path / "cc.slow").unlink()
    assert build("a", toolchain).binary.read_text() == "binary of a"


def test_a_refusal_is_one_line_that_names_the_kept_source_and_log(toolchain, cache):
    with pytest.raises(CompileError) as caught:
        build("mistake", toolchain)
    (source,), (log,) = cache.rglob("kernel.cu"), cache.rglob("log.txt")
    assert str(caught.value) == f"cc refused {source}: kernel.cu:1: error: a mistake (log: {log})"
    assert log.read_text().startswith("In entry:")


def test_a_missing_compiler_is_named(toolchain, tmp_path):
    with pytest.raises(CompileError, match=r"cannot run .*absent: No such file"):
        build("a", dataclasses.replace(toolchain, compiler=str(tmp_path / "absent")))


def test_the_time_limit_ends_the_compilers_children_too(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "TIME_LIMIT_S", 1)
    os.mkfifo(tmp_path / "held")
    with os.fdopen(os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK), "rb") as held:
        with pytest.raises(CompileError, match="sh did not finish within 1 s"):
            compiler.run_compiler(["sh", "-c", "sleep 60 > held & wait"], tmp_path)
        # A pipe that nobody writes to becomes readable only when its last writer has gone.
        assert select.select([held], [], [], 10)[0]


def test_a_compiler_has_a_limit_that_outlives_its_caller():
    result = compiler.run_compiler(["sh", "-c", "sleep 0.5; ulimit -t"])
    assert int(result.stdout) == 2 * compiler.TIME_LIMIT_S
