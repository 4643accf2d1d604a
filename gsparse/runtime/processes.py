"""Runs a compiler under a time limit, since nvcc can spin for ever."""

import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gsparse.core.errors import CompileError

TIME_LIMIT_S = 120


def run_compiler(
    command: Sequence[str], folder: Path | None = None, source: str = "", **variables: str
) -> subprocess.CompletedProcess[str]:
    """Its exit status and all that it printed. `source` is its standard input; `variables` join its environment."""
    with _start(command, folder, variables) as compiler:
        try:
            # Ends a spinning compiler even if this process is killed first. Its stages inherit the limit.
            with suppress(OSError):
                resource.prlimit(compiler.pid, resource.RLIMIT_CPU, (2 * TIME_LIMIT_S, 2 * TIME_LIMIT_S))
            printed, _ = compiler.communicate(source, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            place = f" in {folder}" if folder else ""
            raise CompileError(f"{Path(command[0]).name} did not finish within {TIME_LIMIT_S} s{place}") from None
        finally:
            if compiler.returncode is None:
                os.killpg(compiler.pid, signal.SIGKILL)  # the group, because the work is done in its children
    return subprocess.CompletedProcess(command, compiler.returncode, printed)


def _start(command: Sequence[str], folder: Path | None, variables: dict[str, str]) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables | {"LC_ALL": "C"},  # the output is parsed, and the version is part of a key
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}; is it installed and on PATH?") from None
