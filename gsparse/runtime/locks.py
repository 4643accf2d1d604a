"""Lock files that hold between Unix users.

filelock cannot serve here: it refuses a file that another user owns in a sticky folder such as /tmp.
"""

import errno
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gsparse.core.errors import Error

SHARED_FOLDER = Path("/tmp")
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # Anyone could have put a link or a pipe in the file's place.
_CREATION_SECONDS = 0.2  # Another user gets this long between creating the file and opening it to everyone.


class LockError(Error):
    """A lock file that cannot be opened or locked."""


class LockBusyError(LockError):
    """A lock that someone else holds, for a caller that would not wait."""


@contextmanager
def locked_on_host(name: str, wait: bool = True) -> Iterator[None]:
    """Users with a TMPDIR of their own meet in /tmp, and containers with a /tmp of their own can meet in TMPDIR."""
    folders = [Path(tempfile.gettempdir())]
    if os.access(SHARED_FOLDER, os.W_OK) and not SHARED_FOLDER.samefile(folders[0]):
        folders.insert(0, SHARED_FOLDER)
    with ExitStack() as held:
        for folder in folders:
            held.enter_context(locked(folder / f"gsparse-{name}.lock", wait))
        yield


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Excludes every other thread and process. The system releases the lock if its holder is killed."""
    descriptor = _acquire(path, wait)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a forked child has the descriptor too.
        os.close(descriptor)


def _acquire(path: Path, wait: bool) -> int:
    try:
        descriptor = _open(path)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            os.close(descriptor)
            raise
    except BlockingIOError:
        raise LockBusyError(f"another process holds {path}") from None
    except OSError as error:
        is_in_the_way = error.errno in (errno.EACCES, errno.ELOOP, errno.EISDIR) and os.path.lexists(path)
        advice = "; ask its owner to delete it" if is_in_the_way else ""
        raise LockError(f"cannot lock {path}: {error.strerror}{advice}") from None
    return descriptor


def _open(path: Path) -> int:
    """An existing file is opened without O_CREAT, which fs.protected_regular forbids for another user's file."""
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):  # Some file systems have no permissions.
            os.fchmod(descriptor, 0o666)  # The umask may have shut other users out.
        return descriptor
    with suppress(PermissionError):
        return os.open(path, os.O_RDWR | _SAFELY)  # NFS locks only files that are open for writing.
    if not os.access(path, os.R_OK, effective_ids=True):
        time.sleep(_CREATION_SECONDS)
    return os.open(path, os.O_RDONLY | _SAFELY)
