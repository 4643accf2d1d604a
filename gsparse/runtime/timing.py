"""The timers for every contender: CUDA events round a replayed graph, or the wall clock for calls that wait."""

import errno
import fcntl
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from gsparse.core.errors import Error
from gsparse.runtime.device import Call

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu

GRAPH_MICROSECONDS = 1000  # long enough to hide the start of the graph itself
SLOW_MICROSECONDS = 2000  # a call this long needs no others beside it
FEWEST_CALLS, MOST_CALLS = 4, 100
REPLAYS = 5
BRIEF_MICROSECONDS = 200  # a graph that only has to show how far behind a contender is
WALL_MICROSECONDS = 20_000  # that the calls under the wall clock take together
FEWEST_WALL_CALLS, MOST_WALL_CALLS = 5, 50
LONG_MICROSECONDS = 500_000  # a call this long is timed once


def time_graph_us(
    gpu: "Gpu", rotation: Sequence[Call], before_replays: Callable[[], None], hopeless: float = math.inf
) -> float:
    """The median time of one call, in a graph that goes through `rotation` a whole number of times.

    A time above `hopeless` may come from a single replay of a shorter graph.
    """
    cuda, stream = gpu.xp.cuda, gpu.timing_stream

    def time_per_call(rounds: int, replays: int) -> float:
        stream.begin_capture()
        try:
            _scratch = gpu.private_capture(stream.ptr)  # The graph's memory goes back when this function returns.
            for call in list(rotation) * rounds:
                call(stream.ptr)
        finally:
            graph = stream.end_capture()
        with stream:
            before_replays()
        # An untimed replay comes first: it warms the caches, and keeps the GPU busy while the host runs ahead.
        ends = [cuda.Event() for _ in range(replays + 1)]
        for end in ends:
            graph.launch(stream)
            end.record(stream)
        stream.synchronize()
        milliseconds = statistics.median(cuda.get_elapsed_time(*pair) for pair in pairwise(ends))
        return milliseconds * 1e3 / (rounds * len(rotation))

    with timing_lock(gpu), gpu.active():
        cuda.runtime.deviceSynchronize()
        for call in rotation:
            call(stream.ptr)
        estimate = time_per_call(1, 1)
        if estimate > hopeless:
            rounds = math.ceil(BRIEF_MICROSECONDS / (estimate * len(rotation)))
            brief = time_per_call(rounds, 1) if rounds > 1 else estimate
            if brief > hopeless:
                return brief
        fewest = 1 if estimate >= SLOW_MICROSECONDS else FEWEST_CALLS
        calls = min(max(GRAPH_MICROSECONDS / estimate, fewest), MOST_CALLS)
        return time_per_call(math.ceil(calls / len(rotation)), REPLAYS)


def time_wall_us(gpu: "Gpu", ready: Callable[[], Callable[[], object]]) -> float:
    """The median time from an idle GPU to an idle GPU, of the calls that `ready` returns. It is not timed itself.

    The caller has made one such call before, so that kernels are loaded and the memory pool is full.
    """
    synchronize = gpu.xp.cuda.runtime.deviceSynchronize

    def one_call() -> float:
        call = ready()
        synchronize()
        started = time.perf_counter()
        _result = call()  # held, so that releasing it is not timed
        synchronize()
        return (time.perf_counter() - started) * 1e6

    with timing_lock(gpu), gpu.active():
        if (estimate := one_call()) >= LONG_MICROSECONDS:
            return estimate
        calls = min(max(math.ceil(WALL_MICROSECONDS / estimate), FEWEST_WALL_CALLS), MOST_WALL_CALLS)
        return statistics.median(one_call() for _ in range(calls))


def timing_lock(gpu: "Gpu") -> AbstractContextManager[None]:
    """The lock that a process holds while it times anything on this GPU."""
    return locked_on_host(str(gpu.uuid))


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
