"""What a CUDA graph needs beyond its launches: memory that lives as long as it does, and instances that take turns."""

import ctypes
import gc
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cuda import bindings
from cuda.bindings import driver

from gsparse.runtime.driver import checked, relaxed_capture

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu

_SEMAPHORE_BYTES = 64  # No sem_t is larger.
_EDGE_DATA = () if bindings.__version__.startswith("12.") else (None,)  # CUDA 13 added this argument.

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p

_captures: weakref.WeakValueDictionary[int, "Capture"] = weakref.WeakValueDictionary()
_held_by_graphs: dict["Capture", ctypes.c_void_p] = {}  # The driver posts each semaphore once its graph is gone.


class Capture:
    """One stream capture. It lives, with all that it keeps, until its graph and all its instances are destroyed."""

    def __init__(self, gpu: "Gpu", takes_turns: bool) -> None:
        self.kept: set[object] = set()
        self.scratch: dict[Hashable, Any] = {}  # This is the current slot of each scratch pool on each stream.
        self._gpu, self._takes_turns = gpu, takes_turns
        self._turns: dict[int, Turn] = {}

    @contextmanager
    def turn(self, stream: int) -> Iterator[None]:
        """What is captured on `stream` within this never runs in two instances of the graph at once."""
        if not self._takes_turns:
            yield
            return
        with self._gpu.active():
            turn = self._turns.get(stream) or self._turns.setdefault(stream, Turn(self._gpu, stream))
            yield
            turn.extend(stream)


class Turn:
    """Instances of a graph share its scratch memory, so each waits for an event that the one before it records.

        wait -- call -- other work -- call -- other work
                                        `-- record

    Nothing reports the end of a capture, so the record follows the latest call, and each new call moves it on.
    Whatever else waits for and records the same `event` takes turns with the graph too. A turn ends by writing zero
    to the 32-bit word at `lock`, if one is given.
    """

    def __init__(self, gpu: "Gpu", stream: int, event: int = 0, lock: int = 0) -> None:
        self._graph = _graph_and_last_nodes(stream)[0]
        self._last_nodes: list[driver.CUgraphNode] = []
        if not event:
            self._own_event = gpu.xp.cuda.Event(disable_timing=True)
            event = self._own_event.ptr
        ending = [_zeroing_node(self._graph, lock)] if lock else []
        refused, record = driver.cuGraphAddEventRecordNode(self._graph, ending or None, len(ending), event)
        if not refused:  # The body of a conditional node takes no events, and its graph has one instance at most.
            ending.append(record)
            checked(driver.cuStreamWaitEvent(stream, event, driver.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL))
        self._end = ending[0] if ending else None

    def extend(self, stream: int) -> None:
        if self._end is None:
            return
        earlier, self._last_nodes = self._last_nodes, _graph_and_last_nodes(stream)[1]
        for edit, nodes in (
            (driver.cuGraphRemoveDependencies, earlier),
            (driver.cuGraphAddDependencies, self._last_nodes),
        ):
            if nodes:
                checked(edit(self._graph, nodes, [self._end] * len(nodes), *_EDGE_DATA, len(nodes)))


def _zeroing_node(graph: driver.CUgraph, word: int) -> driver.CUgraphNode:
    memset = driver.CUDA_MEMSET_NODE_PARAMS()
    memset.dst, memset.value, memset.elementSize, memset.width, memset.height = word, 0, 4, 1, 1
    return checked(driver.cuGraphAddMemsetNode(graph, None, 0, memset, checked(driver.cuCtxGetCurrent())))


def capture_on(gpu: "Gpu", stream: int) -> Capture | None:
    """Returns the capture that `stream` is recording, if any."""
    number = gpu.capture_id(stream)
    if number is None:
        return None
    if (capture := _captures.get(number)) is None:
        release_destroyed()
        capture = _captures[number] = Capture(gpu, takes_turns=True)
        with gpu.active():
            _hold_until_destroyed(capture, _graph_and_last_nodes(stream)[0])
    return capture


def private_capture(gpu: "Gpu", stream: int) -> Capture:
    """Claims the capture that `stream` has just begun. The caller makes one instance, and holds the result as long."""
    number = gpu.capture_id(stream)
    assert number is not None
    capture = _captures[number] = Capture(gpu, takes_turns=False)
    return capture


def release_destroyed() -> None:
    """Lets go of all that destroyed graphs were keeping."""
    for capture, semaphore in list(_held_by_graphs.items()):
        if _libc.sem_trywait(semaphore) == 0:
            del _held_by_graphs[capture]
            with relaxed_capture():  # Freeing pinned memory, for one, would spoil a capture in progress.
                capture.kept.clear()


def _hold_until_destroyed(capture: Capture, graph: driver.CUgraph) -> None:
    """Gives the graph a CUDA user object, which its clones and instances inherit.

    The object's destructor is `sem_post`. A Python function would need the interpreter's lock on a thread of the
    driver, even while the interpreter shuts down.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    weakref.finalize(capture, _libc.free, semaphore).atexit = False
    _held_by_graphs[capture] = semaphore
    destructor = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    user_object = checked(driver.cuUserObjectCreate(semaphore.value, destructor, 1, no_sync))
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    checked(driver.cuGraphRetainUserObject(graph, user_object, 1, move))


def _graph_and_last_nodes(stream: int) -> tuple[driver.CUgraph, list[driver.CUgraphNode]]:
    info = driver.cuStreamGetCaptureInfo(stream)
    checked(info)
    # The driver's list is valid only until the next call on the stream, so the handles are copied.
    return info[3], [driver.CUgraphNode(int(node)) for node in info[4]]


def _after_full_collection(phase: str, info: dict[str, int]) -> None:
    """People call `gc.collect()` to get memory back, and so does CuPy before it reports that none is left."""
    if phase == "stop" and info["generation"] == 2:
        release_destroyed()


gc.callbacks.append(_after_full_collection)
