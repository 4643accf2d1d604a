"""The locks exclude each other between threads, processes and Unix users."""

import os
import tempfile
import threading
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from gsparse.core.errors import Error
from gsparse.evaluation.stages.gpus import Card, claim_card
from gsparse.evaluation.store import results
from gsparse.runtime import timing
from gsparse.runtime.timing import LockBusyError, locked, locked_on_host, timing_lock

GPU = SimpleNamespace(uuid="abc")
FIRST, SECOND = 54321, 54322  # These users need no accounts.
FORK = get_context("fork")

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def sticky(tmp_path, monkeypatch):
    """Yield a folder like /tmp. Other users cannot enter `tmp_path`, which is made first so that it lies elsewhere."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setattr(timing, "SHARED_FOLDER", Path(folder))
        yield Path(folder)


def host_lock_path(name):
    return timing.SHARED_FOLDER / f"gsparse-{name}.lock"


@contextmanager
def held_by(user, lock, umask=0o077):
    """Enter `lock()` in a child process of that user, yield "held" or its error, and kill it at the end."""
    ours, theirs = FORK.Pipe()

    def hold():
        os.setgroups([]), os.setgid(user), os.setuid(user), os.umask(umask)
        try:
            with lock():
                theirs.send("held")
                theirs.recv()
        except Exception as error:
            theirs.send(error)

    child = FORK.Process(target=hold)
    child.start()
    try:
        assert ours.poll(60)
        yield ours.recv()
    finally:
        child.kill()
        child.join()


def attempt(user, lock):
    with held_by(user, lock) as result:
        return result


LOCKS = {"abc": lambda: timing_lock(GPU), "abc.job": lambda: claim_card({0: Card("GPU A", "CUDA 13.0", "abc")})}


@as_root
@pytest.mark.parametrize("umask", [0o022, 0o077, 0o777], ids=oct)
@pytest.mark.parametrize("name", LOCKS)
def test_a_second_user_is_excluded_and_then_gets_a_turn(name, umask):
    with held_by(FIRST, LOCKS[name], umask) as first:
        assert first == "held"
        assert isinstance(attempt(SECOND, lambda: locked(host_lock_path(name), wait=False)), LockBusyError)
    assert [attempt(user, LOCKS[name]) for user in (SECOND, FIRST)] == ["held", "held"]


@as_root
@pytest.mark.parametrize("mode", [0o666, 0o644], ids=oct)
def test_another_users_file_from_filelock_serves_and_its_holder_is_respected(mode):
    path = host_lock_path("abc")
    with FileLock(host_lock_path("first")):  # Other users may be unable to import what filelock needs.
        pass
    with held_by(FIRST, lambda: FileLock(path, mode=mode)) as first:
        assert first == "held"
        assert isinstance(attempt(SECOND, lambda: locked(path, wait=False)), LockBusyError)
    assert attempt(SECOND, LOCKS["abc"]) == "held"


@as_root
def test_a_file_that_others_cannot_read_is_named():
    host_lock_path("abc").touch(0o600)
    error = attempt(SECOND, LOCKS["abc"])
    assert isinstance(error, Error)
    assert str(error) == f"cannot lock {host_lock_path('abc')}: Permission denied; ask its owner to delete it"


@as_root
def test_two_users_keep_tables_in_one_folder(sticky, monkeypatch):
    monkeypatch.setattr(results, "commit", lambda: "abc")
    results.add_study_row(sticky / "root.csv", ["side"], {"side": 1})  # Other users may be unable to import modules.
    (sticky / ".lock").unlink()

    @contextmanager
    def recording():
        yield results.add_study_row(sticky / f"{os.getuid()}.csv", ["side"], {"side": 1})

    assert [attempt(user, recording) for user in (FIRST, SECOND)] == ["held", "held"]


def test_an_existing_file_is_opened_as_fs_protected_regular_demands(monkeypatch):
    """The setting fs.protected_regular belongs to the whole host, so a stand-in refuses what the kernel would."""
    real_open = os.open

    def protected_open(path, flags, *mode, **options):
        if flags & os.O_CREAT and not flags & os.O_EXCL:
            raise PermissionError(13, "Permission denied")
        return real_open(path, flags, *mode, **options)

    host_lock_path("abc").touch()
    monkeypatch.setattr(os, "open", protected_open)
    with timing_lock(GPU), pytest.raises(LockBusyError), locked(host_lock_path("abc"), wait=False):
        pass


@pytest.mark.parametrize(
    ("module", "setting"), [(tempfile, "tempdir"), (timing, "SHARED_FOLDER")], ids=["TMPDIR", "tmp"]
)
def test_one_common_folder_is_enough(tmp_path, monkeypatch, module, setting):
    with timing_lock(GPU):
        monkeypatch.setattr(module, setting, type(getattr(module, setting))(tmp_path))
        with pytest.raises(LockBusyError), locked_on_host("abc", wait=False):
            pass
    with locked_on_host("abc", wait=False):
        assert (tmp_path / "gsparse-abc.lock").exists()


def test_a_link_in_the_files_place_is_not_followed(sticky):
    host_lock_path("abc").symlink_to(sticky / "other")
    with pytest.raises(Error, match=r"cannot lock .*gsparse-abc\.lock"), timing_lock(GPU):
        pass
    assert not (sticky / "other").exists()


def test_a_thread_waits_its_turn():
    events = []

    def second():
        with timing_lock(GPU):
            events.append("second")

    thread = threading.Thread(target=second)
    with timing_lock(GPU):
        thread.start()
        thread.join(0.1)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]
