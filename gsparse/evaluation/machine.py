"""What a record says about where it was taken."""

import os
import subprocess
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from gsparse.core.errors import CompileError
from gsparse.evaluation.store.records import EMULATOR
from gsparse.evaluation.versions import PACKAGE
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import nvcc_version

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu


@dataclass(frozen=True)
class Machine:
    """A device as plain data, so that jobs can plan for a GPU without opening it."""

    device: str  # the name that opens it
    hardware: Hardware
    driver: str
    compiler: str  # empty if there is no nvcc
    bandwidth_tb_s: float | None = None

    @property
    def emulated(self) -> bool:
        return self.device == EMULATOR

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Machine":
        return cls(**{**fields, "hardware": Hardware(**fields["hardware"])})


def probe(name: str) -> Machine:
    device = open_device(name)
    try:
        compiler = f"nvcc {nvcc_version()}"
    except CompileError:
        if not device.emulated:
            raise
        compiler = ""
    if device.emulated:
        return Machine(EMULATOR, device.hardware, "", compiler)
    gpu = cast("Gpu", device)
    return Machine(f"cuda:{gpu.index}", gpu.hardware, f"CUDA {gpu.driver_version}", compiler)


def release_idle_memory(device: Device) -> None:
    """CuPy's pool keeps what earlier matrices used, but the driver and the vendor's libraries allocate outside it."""
    if not device.emulated:
        free, total = device.xp.cuda.runtime.memGetInfo()
        if free < total // 2:
            device.xp.get_default_memory_pool().free_all_blocks()


def wait_for(device: Device) -> None:
    """Raises if a kernel has faulted, after which a GPU refuses all further work."""
    if not device.emulated:
        device.xp.cuda.runtime.deviceSynchronize()


@cache
def commit() -> str:
    """GSPARSE_COMMIT, or else the checkout's commit, marked if the code differs from it. Empty if neither is known."""
    if given := os.environ.get("GSPARSE_COMMIT"):
        return given
    if not (PACKAGE.parent / ".git").exists():  # git would answer for any repository further up
        return ""
    try:
        head, changes = git("rev-parse", "--short=12", "HEAD"), git("status", "--porcelain", "--", "gsparse", "conf")
    except (OSError, subprocess.CalledProcessError):
        return ""
    return f"{head}-dirty" if changes else head


def git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True).stdout.strip()
