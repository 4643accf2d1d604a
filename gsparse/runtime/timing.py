"""The timers that every measurement uses, and the lock that keeps two measurements off one GPU."""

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
from typing import TYPE_CHECKING, cast

from gsparse.core.errors import Error
from gsparse.runtime.device import Device

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu

GRAPH_MICROSECONDS = 1000  # A graph runs this long, to hide the cost of launching it.
SLOW_MICROSECONDS = 2000  # A call this long is timed in a graph of its own.
FEWEST_CALLS, MOST_CALLS = 4, 100
REPLAYS = 5
BRIEF_MICROSECONDS = 200  # A graph runs this long if it only has to confirm that a call is slower than the cutoff.
WALL_MICROSECONDS = 20_000  # The calls that the wall clock times take this long together.
FEWEST_WALL_CALLS, MOST_WALL_CALLS = 5, 50
LONG_MICROSECONDS = 500_000  # A call this long is timed once.

SHARED_FOLDER = Path("/tmp")
_SAFE_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK  # Anyone could have put a link or a pipe in a lock file's place.
_CREATION_SECONDS = 0.2  # Another user gets this long between creating a lock file and opening it to everyone.


def time_graph_us(
    device: Device,
    rotation: Sequence[Callable[[int], None]],
    before_replays: Callable[[], None],
    cutoff: float = math.inf,
) -> float:
    """Return the median microseconds of one call, from CUDA events around the replays of a graph.

    Each call enqueues its work on the stream that it is given. The graph goes through `rotation` a whole number of
    times. A time above `cutoff` may come from a single replay of a shorter graph.
    """
    gpu = cast("Gpu", device)  # The emulator is never timed.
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
        if estimate > cutoff:
            rounds = math.ceil(BRIEF_MICROSECONDS / (estimate * len(rotation)))
            brief = time_per_call(rounds, 1) if rounds > 1 else estimate
            if brief > cutoff:
                return brief
        fewest = 1 if estimate >= SLOW_MICROSECONDS else FEWEST_CALLS
        calls = min(max(GRAPH_MICROSECONDS / estimate, fewest), MOST_CALLS)
        return time_per_call(math.ceil(calls / len(rotation)), REPLAYS)


def time_wall_us(gpu: Device, ready: Callable[[], Callable[[], object]]) -> float:
    """Return the median microseconds from an idle GPU to an idle GPU, for calls that a graph cannot capture.

    `ready` returns each call, and is not timed. The caller has made one such call before, so that the kernels are
    loaded and the memory pool is full.
    """
    synchronize = gpu.xp.cuda.runtime.deviceSynchronize

    def one_call() -> float:
        call = ready()
        synchronize()
        started = time.perf_counter()
        _result = call()  # The result is held so that freeing it is not timed.
        synchronize()
        return (time.perf_counter() - started) * 1e6

    with timing_lock(gpu), gpu.active():
        if (estimate := one_call()) >= LONG_MICROSECONDS:
            return estimate
        calls = min(max(math.ceil(WALL_MICROSECONDS / estimate), FEWEST_WALL_CALLS), MOST_WALL_CALLS)
        return statistics.median(one_call() for _ in range(calls))


def timing_lock(gpu: Device) -> AbstractContextManager[None]:
    """Return the lock that a process holds while it times anything on this GPU."""
    return locked_on_host(gpu.uuid)


class LockBusyError(Error):
    """A lock that someone else holds, for a caller that would not wait."""


@contextmanager
def locked_on_host(name: str, wait: bool = True) -> Iterator[None]:
    """Hold the lock called `name` against all users of this host.

    It is taken in both /tmp and TMPDIR, because users may have a TMPDIR of their own, and containers a /tmp.
    """
    folders = [Path(tempfile.gettempdir())]
    if os.access(SHARED_FOLDER, os.W_OK) and not SHARED_FOLDER.samefile(folders[0]):
        folders.insert(0, SHARED_FOLDER)
    with ExitStack() as held:
        for folder in folders:
            held.enter_context(locked(folder / f"gsparse-{name}.lock", wait))
        yield


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock file against every other thread and process. The system releases it if its holder is killed.

    filelock cannot serve here: it refuses a file that another user owns in a sticky folder such as /tmp.
    """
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
        raise Error(f"cannot lock {path}: {error.strerror}{advice}") from None
    return descriptor


def _open(path: Path) -> int:
    """Open or create a lock file. An existing one is opened without O_CREAT, which fs.protected_regular may forbid."""
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):  # Some file systems have no permissions.
            os.fchmod(descriptor, 0o666)  # The umask may have shut other users out.
        return descriptor
    with suppress(PermissionError):
        return os.open(path, os.O_RDWR | _SAFE_OPEN)  # NFS locks only files that are open for writing.
    if not os.access(path, os.R_OK, effective_ids=True):
        time.sleep(_CREATION_SECONDS)
    return os.open(path, os.O_RDONLY | _SAFE_OPEN)
