"""Says what a measurement depends on: the device, its driver and compiler, the commit and the source files."""

import hashlib
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gsparse.core.errors import CompileError
from gsparse.evaluation.store.records import EMULATOR
from gsparse.runtime.device import Hardware
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import nvcc_version

PACKAGE = Path(__file__).absolute().parents[1]
# The Snakefile lies here. In a wheel this is a folder of its own, because Snakemake puts it on the module path.
PIPELINE = PACKAGE / "pipeline" if (PACKAGE / "pipeline").is_dir() else PACKAGE.parent

# Each kind of result depends on these files of the package, so that an edit reruns only what it affects.
READING = ("matrices/**/*", "evaluation/stages/building.py")
PRUNING = ("matrices/pruning.py", "matrices/quantisation.py")
RECORDING = ("evaluation/stages/measuring.py", "evaluation/store/records.py")
MEASURING = ("api/*", "core/*", "runtime/**/*", "tuning/**/*", *RECORDING)
CHECKING = ("ops/*/operation.py", "ops/*/workload.py", "ops/*/verification.py")
LIBRARIES = ("ops/*/baselines*", "ops/*/baselines/*", *CHECKING)
KERNELS = ("ops/**/*",)
MODEL = ("matrices/**/*.py", "ops/**/*.py", "tuning/**/*.py", "evaluation/stages/learning.py")
TABLES = ("evaluation/tables/*", "evaluation/store/results.py")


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


@cache
def version_of(*globs: str) -> str:
    """Return a hash of the package's files that match these patterns."""
    digest = hashlib.sha256()
    for path in sorted({path for glob in globs for path in PACKAGE.glob(glob)}):
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith("."):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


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
