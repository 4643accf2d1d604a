"""Brings back what a sweep's jobs have found, when a launcher such as submitit runs them in other processes."""

import os
import pickle
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from gsparse.core.errors import Error
from gsparse.core.files import atomic_path, scratch_folder


def this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass(frozen=True)
class Mailbox:
    """A job has its own copy of this, and of the lists to which its task appends."""

    folder: Path
    findings: Sequence[list[Any]]
    owner: tuple[str, int]

    def send(self) -> None:
        if this_process() != self.owner:
            with atomic_path(self.folder / f"{HydraConfig.get().job.num:09}.pickle") as draft:
                draft.write_bytes(pickle.dumps(self.findings))

    def receive(self) -> None:
        for path in sorted(self.folder.glob("*.pickle")):
            for own, sent in zip(self.findings, pickle.loads(path.read_bytes()), strict=True):
                own.extend(sent)


@contextmanager
def mailbox_for(findings: Sequence[list[Any]]) -> Iterator[Mailbox]:
    """Its folder is private, and is Hydra's too."""
    has_launcher = any(argument.startswith("hydra/launcher=") for argument in sys.argv)
    with _launchers_folder() if has_launcher else scratch_folder(Path(tempfile.gettempdir())) as folder:
        mailbox = Mailbox(folder, findings, this_process())
        try:
            yield mailbox
        finally:
            mailbox.receive()


@contextmanager
def _launchers_folder() -> Iterator[Path]:
    """A cluster's nodes share the working folder, but not /tmp. Jobs outlive a killed command, and log here."""
    folder, has_logs = Path(tempfile.mkdtemp(prefix="gsparse-sweep-", dir=Path.cwd())), False
    try:
        yield folder
    except Exception as error:
        if has_logs := type(error).__module__.startswith("submitit."):
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"the launcher reports: {cause} (the jobs' logs are in {folder}/.submitit)") from error
        raise
    finally:
        if not has_logs:
            shutil.rmtree(folder, ignore_errors=True)
