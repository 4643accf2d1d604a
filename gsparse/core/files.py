"""The disposable cache's folders, and writes that a kill cannot leave half done."""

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

import platformdirs

from gsparse.core.errors import CacheError

_SCRATCH_NAME = re.compile(r"\.gsparse-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.draft")
_OLD_SECONDS = 3600


def cache_root() -> Path:
    given = os.path.expanduser(os.environ.get("GSPARSE_CACHE", ""))  # noqa: PTH111 (pathlib's raises on a strange ~name)
    return Path(given or platformdirs.user_cache_dir("gsparse")).absolute()


def cache_folder(kind: str) -> Path:
    folder = cache_root() / kind
    with using_cache():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def using_cache() -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except OSError as error:
        cause = f"the cache in {cache_root()} cannot be used: {error.strerror or error}"
        raise CacheError(f"{cause}; set GSPARSE_CACHE to another folder") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` in one step if the block succeeds."""
    try:
        # A library may write its own temporary file beside the draft, so the draft gets a whole folder.
        with scratch_folder(path.parent) as scratch:
            yield scratch / "draft"
            (scratch / "draft").replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or _SCRATCH_NAME.search(str(error.filename))):
            raise OSError(error.errno, error.strerror, str(path)) from error  # the draft's name would not help
        raise


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden, private folder that lasts for the block. If a kill leaves it, the next one in `parent` removes it."""
    for _ in abandoned_folders(parent, only_if_certain=True):
        pass
    lock = None
    while lock is None:  # another process may remove the folder before it is locked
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
    """The scratch folders that no process holds. Each is removed once the caller has seen it.

    Some network file systems keep locks within one host, so another host's folder is certain only once it is old.
    """
    names = []
    with suppress(OSError):  # a folder may take writes and yet be unreadable
        names = os.listdir(parent)  # noqa: PTH208 (a path for every name would slow each write in a large folder)
    for match in filter(None, map(_SCRATCH_NAME.fullmatch, names)):
        folder, lock = parent / match[0], None
        with suppress(OSError):  # it may be gone, or another user's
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
    """The descriptor that holds the folder's lock, unless another one does. A kill releases the lock."""
    with suppress(FileNotFoundError, BlockingIOError), ExitStack() as undo:
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        undo.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if not is_own or isinstance(error, BlockingIOError):  # a writer can do without locks
                raise
        if os.path.samestat(os.fstat(descriptor), (folder / "lock").stat()):
            undo.pop_all()
            return descriptor
    return None


def _remove(folder: Path, lock: int) -> None:
    """The lock's file goes last, since a new one would let its creator claim the folder."""
    with suppress(OSError):
        for path in [path for path in folder.iterdir() if path.name != "lock"]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (folder / "lock").unlink()
    os.close(lock)
    with suppress(OSError):
        folder.rmdir()


def _host_tag() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
