"""What every command does about its standard output, beyond reporting a mistake in one line."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gsparse.evaluation.exits import plain_messages


@contextmanager
def console() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file's name need not be valid text
    with plain_messages():
        try:
            try:
                yield
            finally:
                print(end="", flush=True)
        except BrokenPipeError:  # as after `| head`, which is no mistake
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
            raise SystemExit(128 + signal.SIGPIPE) from None
