"""A kill leaves nothing behind for good and blocks no rerun, and Ctrl-C prints no traceback."""

import errno
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.numpy

from gsparse.core import files
from gsparse.core.errors import InputError
from gsparse.core.files import atomic_path
from gsparse.export.folder import check_vacant, write_files
from tests.matrix_cases import scattered
from tests.products import untuned

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
ROOT = Path(__file__).parents[1]
PROGRAM = {"matrix.bin": b"values", "include/cuda/device.cuh": b"header", "Makefile": b"rules"}
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def exit_code_of(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join()
    return child.exitcode


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path, content=b"new", meanwhile=lambda: None):
    with atomic_path(path) as draft:
        draft.write_bytes(content)
        meanwhile()


def test_the_next_save_in_a_folder_removes_what_a_killed_one_left(tmp_path):
    def killed_save():
        # safetensors writes to a temporary file of its own, beside the name that it is given.
        safetensors.numpy.save_file = lambda _, draft, __: die(draft.with_name(".tmp123").write_bytes(b"half"))
        op.save(tmp_path / "a.safetensors")

    op, mine = untuned(scattered(4, 4, 0.5), "emulator"), {"a.safetensors": b"old", ".gsparse-my.draft": b"mine"}
    for name, content in mine.items():
        write(tmp_path / name, content)
    assert exit_code_of(killed_save) == -signal.SIGKILL
    assert b"half" in contents_of(tmp_path).values()
    op.save(tmp_path / "b.safetensors")
    (tmp_path / "b.safetensors").unlink()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == mine


def test_writers_in_one_folder_leave_each_other_alone(tmp_path):
    write(tmp_path / "a", b"outer", meanwhile=lambda: exit_code_of(lambda: write(tmp_path / "a", b"inner")))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, [tmp_path / "b"] * 400))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"outer", "b": b"new"}


def test_the_draft_of_another_host_is_kept_until_it_is_old(tmp_path, monkeypatch):
    exit_code_of(lambda: write(tmp_path / "a", meanwhile=die))
    (left,) = tmp_path.iterdir()
    monkeypatch.setattr(files, "_host_tag", lambda: "0" * 8)
    write(tmp_path / "a")
    assert left.exists()
    os.utime(left, (0, 0))
    write(tmp_path / "a")
    assert not left.exists()


def test_a_file_system_without_locks_takes_writes(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    write(tmp_path / "a", meanwhile=lambda: write(tmp_path / "b"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def export_killed_at(step, folder):
    """Whether the export reached that step. A step is the writing or the moving of a file."""

    def export():
        steps = iter(range(step, -1, -1))
        for name in "write_bytes", "write_text", "rename":
            method = getattr(Path, name)
            setattr(Path, name, lambda *arguments, method=method: method(*arguments) if next(steps) else die())
        write_files(folder, PROGRAM)

    return exit_code_of(export) == -signal.SIGKILL


@pytest.mark.parametrize(("exists", "step"), [*((False, n) for n in range(4)), *((True, n) for n in range(7))])
def test_an_export_can_be_run_again_after_a_kill_at_any_step(tmp_path, exists, step):
    folder = tmp_path / "program"
    if exists:
        folder.mkdir()
    assert export_killed_at(step, folder)
    assert folder.exists() == exists
    write_files(check_vacant(str(folder)), PROGRAM)
    assert contents_of(folder) == PROGRAM
    assert len(list(tmp_path.rglob("*"))) == len(PROGRAM) + 3  # its three folders


@pytest.mark.parametrize("name", ["matrix.bin", "include/mine.h"])
def test_a_killed_export_that_the_user_has_touched_is_kept(tmp_path, name):
    assert export_killed_at(6, tmp_path)
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(InputError, match="not an empty folder"):
        check_vacant(str(tmp_path))
    assert contents_of(tmp_path) == {"matrix.bin": b"values", "include/cuda/device.cuh": b"header", name: b"mine"}


def interrupted_at_import(module, folder, *command):
    (folder / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"is_due = lambda event, arguments: event == 'import' and arguments[0] == {module!r}\n"
        "sys.addaudithook(lambda *audited: is_due(*audited) and signal.raise_signal(signal.SIGINT))\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{folder}:{ROOT}"}
    result = subprocess.run([sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True)
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    ("name", "module"), [*((name, "numpy") for name in SCRIPTS), ("gsparse-workflow", "snakemake")]
)
def test_ctrl_c_while_a_command_starts(tmp_path, name, module):
    (script := tmp_path / "bin" / name).parent.mkdir()
    script.write_text("from {0} import {1}\n{1}()\n".format(*SCRIPTS[name].split(":")))
    assert interrupted_at_import(module, tmp_path, script, "--version") == (130, "")


@pytest.mark.parametrize("module", ["gsparse", "gsparse.cli.doctor", "gsparse.evaluation"])
def test_ctrl_c_while_a_module_starts(tmp_path, module):
    assert interrupted_at_import("numpy", tmp_path, "-m", module, "--help") == (130, "")


def test_a_program_that_imports_the_library_keeps_its_keyboard_interrupt(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text("try:\n import gsparse\nexcept KeyboardInterrupt:\n exit(7)\n")
    assert interrupted_at_import("numpy", tmp_path, "-m", "mine", "gsparse") == (7, "")
