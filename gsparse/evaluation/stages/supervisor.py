"""Runs tasks in a child process, so that a crash, a hang or a ruined GPU context costs one task and no more."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Generic, Self, TypeVar

from gsparse.core.errors import DeviceError, Error

Task = TypeVar("Task")
Result = TypeVar("Result")

Announce = Callable[[str], None]  # names the step that begins, and restarts the clock


class TaskError(Error):
    """The task raised an exception, or the child died or hung. Names the last step that it announced."""

    def __init__(self, cause: str, step: str) -> None:
        super().__init__(f"{cause} [at: {step}]" if step else cause)


@dataclass(frozen=True)
class Step:
    name: str


@dataclass(frozen=True)
class Raised:
    cause: str
    fatal: bool  # after a fault, a GPU refuses all further work from that process


class Supervisor(Generic[Task, Result]):
    """Starts the child when it is first needed. The child calls `start` once, and what that returns for each task."""

    def __init__(self, start: Callable[[Announce], Callable[[Task], Result]], timeout: float) -> None:
        self._start = start
        self._timeout = timeout
        self._child: tuple[Any, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(self, task: Task) -> Result:
        process, pipe = self._child = self._child or self._fork()
        step = ""
        try:
            pipe.send(task)
            while pipe.poll(self._timeout):
                reply = pipe.recv()
                if isinstance(reply, Raised):
                    if reply.fatal:
                        self.stop()
                    raise TaskError(reply.cause, step)
                if not isinstance(reply, Step):
                    return reply
                step = reply.name
            cause = f"hung: no progress for {self._timeout:g} s"
        except (EOFError, ConnectionError):
            process.join(self._timeout)
            cause = f"crashed: {ending_of(process.exitcode)}"
        self.stop()
        raise TaskError(cause, step)

    def run_alone(self, task: Task) -> Result:
        """As `run`, in a child that does nothing else."""
        self.stop()
        with self:
            return self.run(task)

    def stop(self) -> None:
        """Ends the child, whatever it is doing. The next task gets a new one."""
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join()
            pipe.close()

    def _fork(self) -> tuple[Any, Connection]:
        # Forking saves the child its imports. It is safe because the parent never touches a GPU.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._serve, args=(theirs,))
        process.start()
        theirs.close()
        return process, ours

    def _serve(self, pipe: Connection) -> None:
        threading.Thread(target=die_with_parent, daemon=True).start()
        work = self._start(lambda name: pipe.send(Step(name)))
        while True:
            task = pipe.recv()
            try:
                pipe.send(work(task))
            except Error as error:
                pipe.send(Raised(str(error), fatal=isinstance(error, DeviceError)))
            except Exception as error:
                traceback.print_exc()
                pipe.send(Raised(f"{type(error).__name__}: {error}", fatal=False))


def die_with_parent() -> None:
    """An orphan stuck in a kernel would hold the GPU and its lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def ending_of(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return str(signal.strsignal(-exit_code))
    return f"exit status {exit_code}"
