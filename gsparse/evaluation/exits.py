"""Reports a user's mistake as every command does: in one line, with no traceback and a failing exit status."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from gsparse.core.errors import Error
from gsparse.core.interrupts import INTERRUPTED


def complain(message: object) -> None:
    """Print a message to standard error, on one line."""
    print("gsparse:", " ".join(str(message).splitlines()), file=sys.stderr)


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print each warning and each expected error of the block on one line, and exit after an error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(message)
        try:
            yield
        except (Error, OSError) as error:
            complain(error)
            raise SystemExit(1) from None
        except MemoryError as error:
            complain(f"the host is out of memory: {error}".removesuffix(": "))
            raise SystemExit(1) from None
        except KeyboardInterrupt:
            raise SystemExit(INTERRUPTED) from None


@contextmanager
def console() -> Iterator[None]:
    """Wrap a whole command: report errors as `plain_messages` does, and end quietly if standard output is closed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # A file's name need not be valid text.
    with plain_messages():
        try:
            try:
                yield
            finally:
                print(end="", flush=True)
        except BrokenPipeError:  # This is no mistake, but what `| head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
            raise SystemExit(128 + signal.SIGPIPE) from None
