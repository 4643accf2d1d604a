"""Faults of the machine end in a right result or a one-line error, and nothing is lost.

Beside these: a killed compiler and corrupt entries are in runtime/test_compiler.py and tuning/test_winners.py,
downloads in matrices/test_suitesparse.py, and damaged files in test_saving.py and test_fuzzing.py.
"""

import errno
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gsparse
from gsparse.cli import doctor
from gsparse.core.cache import cache_root
from gsparse.evaluation.store.records import Outcome, Record
from gsparse.evaluation.store.results import merge, read_measurements
from gsparse.runtime import nvcc
from gsparse.runtime.emulator import LIKE_H100, Emulator
from tests.matrix_cases import integers, scattered
from tests.products import untuned

ROOT = Path(__file__).parents[1]
MATRIX = scattered(20, 30, 0.3)
B = integers((30, 24))


def assert_is_right(op):
    assert np.array_equal(op @ B, MATRIX @ B)


def refusal_of(action):
    with pytest.raises(gsparse.Error) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def diagnosis(monkeypatch, capsys):
    """The exit status of gsparse-doctor on a machine without a GPU, and its lines."""
    monkeypatch.setattr(sys, "argv", ["gsparse-doctor"])
    monkeypatch.setattr(doctor, "probe_gpus", lambda: (0, "no NVIDIA driver is installed"))
    status = 0
    try:
        doctor.main()
    except SystemExit as stop:
        status = stop.code
    return status, dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


@pytest.fixture
def new_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GSPARSE_CACHE", str(tmp_path / "mon cache à moi"))
    return cache_root()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_cache_that_takes_no_writes_serves_what_it_has_and_names_itself(code, monkeypatch):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    assert_is_right(untuned(MATRIX, "emulator"))
    with monkeypatch.context() as patch:  # permissions would not stop root
        for write in ("write_bytes", "unlink") if code == errno.EROFS else ("write_bytes",):
            patch.setattr(Path, write, refuse)
        assert_is_right(untuned(MATRIX, "emulator"))
        message = refusal_of(lambda: Emulator().build(f"{doctor.EMPTY_KERNEL}// {os.urandom(8).hex()}"))
    assert message.startswith(f"the cache in {cache_root()} cannot be used: {os.strerror(code)}; set GSPARSE_CACHE")


def test_a_cache_that_cannot_be_made_is_named(new_cache, monkeypatch, capsys):
    new_cache.write_text("mine")
    assert f"the cache in {new_cache} cannot be used" in refusal_of(lambda: untuned(MATRIX, "emulator") @ B)
    status, lines = diagnosis(monkeypatch, capsys)
    assert (status, lines["cache"].split()[0], new_cache.read_text()) == (1, "MISSING", "mine")


@pytest.mark.slow
def test_a_disk_that_fills_under_the_compiler_spoils_no_entry(new_cache):
    command = [sys.executable, "-m", "gsparse", "matrix=matrix_example/bibd_9_5.mtx", "device=emulator"]
    cramped = subprocess.run(["prlimit", "--fsize=16000", *command], cwd=ROOT, capture_output=True, text=True)
    assert (cramped.returncode, len(cramped.stderr.splitlines())) == (1, 1)
    assert "verified" in subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.mark.slow
def test_two_processes_tune_at_once(new_cache, device_name):
    settings = "matrix=matrix_example/bibd_9_5.mtx", "strategy=warp_total", f"device={device_name}"
    pair = [
        subprocess.Popen([sys.executable, "-m", "gsparse", *settings], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert ["verified" in process.communicate()[0] for process in pair] == [True, True]
    assert not any(new_cache.rglob("*.draft"))
    assert len(list(new_cache.glob("winners/*"))) == (device_name != "emulator")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("files_written", [0, 1])
def test_a_kill_in_the_middle_of_writing_results_keeps_the_old_rows(tmp_path, files_written):
    def add(matrix):
        record = Record(experiment="x", matrix=matrix, columns=1, precision="fp32", contender="gsparse", gpu="A")
        merge(tmp_path, [Outcome(record)])

    def doomed():
        write, left = Path.write_bytes, iter(range(files_written, -1, -1))

        def write_half_and_die(path, content):
            if next(left):
                return write(path, content)
            write(path, content[: len(content) // 2])
            return os.kill(os.getpid(), signal.SIGKILL)

        Path.write_bytes = write_half_and_die
        add("lost")

    add("old")
    writer = multiprocessing.get_context("fork").Process(target=doomed)
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    add("new")
    assert list(read_measurements(tmp_path)["matrix"]) == ["new", "old"]


def test_without_nvcc_the_emulator_works_and_the_doctor_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(nvcc, "find_nvcc", nvcc.find_nvcc.__wrapped__)
    monkeypatch.setattr(nvcc, "find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert_is_right(untuned(MATRIX, "emulator"))
    status, lines = diagnosis(monkeypatch, capsys)
    assert status == 0
    assert lines["nvcc"].startswith("MISSING  nvcc was not found: run `pip install 'gsparse[nvcc]'`")
    assert [lines[name].split()[0] for name in ("cache", "emulator", "GPU")] == ["found", "found", "MISSING"]
    assert str(cache_root()) in lines["cache"]


@pytest.mark.gpu
def test_the_doctor_finds_the_gpu():
    printed = subprocess.check_output([sys.executable, "-m", "gsparse.cli.doctor"], cwd=ROOT, text=True)
    found = {line.split()[0] for line in printed.splitlines() if line.split()[1] == "found"}
    assert found >= {"driver", "cuda:0", "nvcc", "cuSPARSE", "cuBLAS"}


def test_a_gpu_too_old_for_a_plan_refuses_it_and_loads_its_file_with_another(tmp_path, monkeypatch):
    untuned(MATRIX, "emulator", "tile_bitmap").save(tmp_path / "é a.safetensors")
    turing = Emulator(hardware=replace(LIKE_H100, arch=75, shared_bytes=65536))
    monkeypatch.setattr("gsparse.api.compiling.open_device", lambda name: turing)
    for strategy in "tile_bitmap", "split", "activations":
        assert "sm_80" in refusal_of(lambda strategy=strategy: untuned(MATRIX, "emulator", strategy))
    assert_is_right(gsparse.load(tmp_path / "é a.safetensors"))


def test_when_the_emulators_memory_runs_out_an_operator_keeps_its_values(monkeypatch):
    op = untuned(MATRIX, "emulator")
    with monkeypatch.context() as patch:
        patch.setattr(type(op._product.plan), "encoder", lambda *_: np.empty(2**60, np.uint8))
        for action in lambda: op.T, lambda: op.update_values(2 * MATRIX.data), lambda: untuned(MATRIX, "emulator"):
            assert "out of memory" in refusal_of(action)
    assert_is_right(op)


@pytest.mark.gpu
@pytest.mark.parametrize("action", ["compile", "load", "spgemm", "call", "transpose", "update", "save"])
def test_whenever_device_memory_runs_out_nothing_is_lost(tmp_path, action):
    import cupy

    op, path = untuned(MATRIX, "cuda"), tmp_path / "a.safetensors"
    op.save(path)
    attempt = {
        "compile": lambda: assert_is_right(untuned(MATRIX, "cuda")),
        "load": lambda: assert_is_right(gsparse.load(path, device="cuda")),
        "spgemm": lambda: gsparse.spgemm(MATRIX, MATRIX.T, device="cuda"),
        "call": lambda: assert_is_right(op),
        "transpose": lambda: op.T,
        "update": lambda: op.update_values(MATRIX.data),
        "save": lambda: op.save(path),
    }[action]

    def allocate(granted, size):
        if next(granted, None) is None:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        return cupy.get_default_memory_pool().malloc(size)

    refusals = []
    for allocations in (*range(20), *range(20, 2000, 23), 10**9):
        try:
            with cupy.cuda.using_allocator(partial(allocate, iter(range(allocations)))):
                attempt()
            break
        except gsparse.Error as error:
            refusals.append(str(error))
        assert_is_right(op)
    assert 0 < len(refusals) < 100
    assert [text for text in refusals if not re.fullmatch(".*(memory|more than is free).*", text)] == []
    assert_is_right(gsparse.load(path, device="cuda"))
