"""Users' paths, atomic writes, and scratch folders that are cleaned up even after their process is killed."""

import fcntl
import os
import re
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SCRATCH_NAME = re.compile(r"\.gsparse-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.draft")
_OLD_SECONDS = 3600


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Return `path` with its ~ expanded, which a shell may not do after `KEY=`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's own raises on an unknown ~name)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` in one step, so that no reader sees a part of `content`."""
    with atomic_path(path) as draft:
        draft.write_bytes(content)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    try:
        # A library may write its own temporary file beside the draft, so the draft gets a whole folder.
        with scratch_folder(path.parent) as scratch:
            yield scratch / "draft"
            (scratch / "draft").replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or _SCRATCH_NAME.search(str(error.filename))):
            raise OSError(error.errno, error.strerror, str(path)) from error  # The user knows `path`, not the draft.
        raise


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden, private folder in `parent`, and remove it afterwards, with any that killed processes left."""
    for _ in abandoned_folders(parent, only_if_certain=True):
        pass
    lock = None
    while lock is None:  # Another process may remove the folder before it is locked.
        folder = parent / f".gsparse-{_host_tag()}-{uuid.uuid4().hex[:16]}.draft"
        folder.mkdir(0o700)
        try:
            lock = _lock(folder, is_own=True)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    try:
        yield folder
    finally:
        _remove(folder, lock)


def abandoned_folders(parent: Path, *, only_if_certain: bool = False) -> Iterator[Path]:
    """Yield each scratch folder in `parent` that no process holds, and remove it once the caller has seen it.

    Some network file systems keep locks within one host, so another host's folder may be in use though it seems
    unlocked. With `only_if_certain`, such a folder is left alone until it is an hour old.
    """
    names = []
    with suppress(OSError):  # A folder may be writable and yet unreadable.
        names = os.listdir(parent)  # noqa: PTH208 (a path for every name would slow each write in a large folder)
    for match in filter(None, map(_SCRATCH_NAME.fullmatch, names)):
        folder, lock = parent / match[0], None
        with suppress(OSError):  # The folder may be gone, or belong to another user.
            status = folder.lstat()
            is_certain = match["host"] == _host_tag() or time.time() - status.st_mtime > _OLD_SECONDS
            if stat.S_ISDIR(status.st_mode) and (is_certain or not only_if_certain):
                lock = _lock(folder, is_own=False)
        if lock is not None:
            try:
                yield folder
            finally:
                _remove(folder, lock)


def _lock(folder: Path, *, is_own: bool) -> int | None:
    """Lock a scratch folder and return the lock's descriptor, or None if it is locked already or gone."""
    with suppress(FileNotFoundError, BlockingIOError), ExitStack() as undo:
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        undo.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if not is_own or isinstance(error, BlockingIOError):  # An owner can write without a lock.
                raise
        if os.path.samestat(os.fstat(descriptor), (folder / "lock").stat()):
            undo.pop_all()
            return descriptor
    return None


def _remove(folder: Path, lock: int) -> None:
    """Remove a locked scratch folder. The lock file goes last, so that no other process claims the folder meanwhile."""
    with suppress(OSError):
        for path in [path for path in folder.iterdir() if path.name != "lock"]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (folder / "lock").unlink()
    os.close(lock)
    with suppress(OSError):
        folder.rmdir()


def _host_tag() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
