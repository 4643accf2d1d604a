"""The provenance of a measurement: the device, its driver and compiler, and the commit."""

import os
import subprocess
from dataclasses import dataclass
from functools import cache

from gsparse.core.errors import CompileError
from gsparse.evaluation.store.records import EMULATOR
from gsparse.evaluation.versions import PACKAGE
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import nvcc_version


@dataclass(frozen=True)
class Machine:
    """A device as plain data, so that jobs can plan for a GPU without opening it."""

    device: str  # `open_device` opens it by this name.
    hardware: Hardware
    driver: str
    compiler: str  # This is empty if there is no nvcc.
    bandwidth_tb_s: float | None = None

    @property
    def emulated(self) -> bool:
        return self.device == EMULATOR


def probe(name: str) -> Machine:
    """Open a device and describe it."""
    device = open_device(name)
    try:
        compiler = f"nvcc {nvcc_version()}"
    except CompileError:
        if not device.emulated:
            raise
        compiler = ""
    if device.emulated:
        return Machine(EMULATOR, device.hardware, "", compiler)
    return Machine(f"cuda:{device.index}", device.hardware, f"CUDA {device.driver_version}", compiler)


def wait_for(device: Device) -> None:
    """Wait until the device is idle. This raises an error if a kernel has faulted."""
    if not device.emulated:
        device.xp.cuda.runtime.deviceSynchronize()


@cache
def commit() -> str:
    """Return GSPARSE_COMMIT, or else the checkout's commit, with -dirty if the code differs from it, or else ''."""
    if given := os.environ.get("GSPARSE_COMMIT"):
        return given
    if not (PACKAGE.parent / ".git").exists():  # git would answer for any repository further up.
        return ""
    try:
        head = _run_git("rev-parse", "--short=12", "HEAD")
        changes = _run_git("status", "--porcelain", "--", "gsparse", "conf")
    except (OSError, subprocess.CalledProcessError):
        return ""
    return f"{head}-dirty" if changes else head


def _run_git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True).stdout.strip()
