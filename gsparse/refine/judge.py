"""Has a candidate examined in a child process, and decides whether it replaces the incumbent."""

import math
import os
import pickle
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import msgspec
import psutil

from gsparse.core.launch import LaunchConfig
from gsparse.core.refinement import Candidate, Rejection, Subject
from gsparse.refine.screening import screen
from gsparse.runtime.device import Hardware

MARGIN = 0.03  # The answer's slowest sample must beat the incumbent's fastest by this share.
LONGEST_FEEDBACK = 2000
# The child inherits only these variables. Any other may be a secret.
_VARIABLES = re.compile(
    r"PATH|HOME|TMPDIR|XDG_CACHE_HOME|GSPARSE_CACHE|LD_LIBRARY_PATH|CONDA_PREFIX|CUPY_CACHE_DIR|OMP_NUM_THREADS"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES|DEVICE_ORDER)|NVCC_(CCBIN|PREPEND_FLAGS|APPEND_FLAGS)"
)


class Job(NamedTuple):
    """What the child process is asked to examine."""

    subject: Subject
    hardware: Hardware
    gpu: int | None  # It is None for the emulator.
    candidate: Candidate
    incumbent: Candidate | None  # It is None if the candidate is the incumbent.
    call_seconds: float  # After so long, one call counts as endless.
    seconds: float


@dataclass(frozen=True)
class KernelReport:
    """One launch of a candidate."""

    name: str  # This is the `launch_id` of the plan's own launch.
    source: str
    config: LaunchConfig
    parameters: str  # This lists each member of Params that is not zero, with its value.
    parameter_bytes: int
    registers: int | None = None
    spill_bytes: int | None = None
    time_us: float | None = None


@dataclass(frozen=True)
class Times:
    """Microseconds for a call, in samples that alternate between the candidate and the incumbent."""

    usual: list[float]
    wiped: list[float]  # C and scratch memory are wiped before each of these calls, which takes time too.


@dataclass(frozen=True)
class Report:
    """What the child process has found out about a candidate that is correct."""

    layout: str
    least_bytes: int
    call_seconds: float  # This is the longest that the host waited for a call.
    launches: list[KernelReport]
    times: Times | None = None  # The emulator gives none.
    incumbent_times: Times | None = None

    @property
    def slowest(self) -> KernelReport:
        """The launch that a model is asked to rewrite. Without times, it is the one with the most threads."""
        return max(self.launches, key=lambda each: each.time_us or math.prod(each.config.grid) * each.config.threads)


def examine(job: Job) -> Report:
    """Return the report on a correct candidate, or raise a Rejection."""
    for rewrite in job.candidate.rewrites:
        screen(rewrite.source)
    status, printed, complaint = _run_child(job)
    if status == -signal.SIGALRM:
        raise Rejection(f"a call did not finish within {job.call_seconds:.3g} s: look for an endless loop or wait")
    if status < 0:
        raise Rejection(f"the kernel crashed its process: {signal.strsignal(-status)}")
    try:
        outcome: Report | str = msgspec.json.decode(printed.splitlines()[-1], type=Report | str)
    except (IndexError, ValueError):
        last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise Rejection(_strip_folders(f"the examination failed: {last_line}")) from None
    if isinstance(outcome, str):
        raise Rejection(_strip_folders(outcome))
    return outcome


def verdict(report: Report, hardware: Hardware) -> str:
    """Return the description of a win, or raise a Rejection."""
    ours, theirs = report.times, report.incumbent_times
    if ours is None or theirs is None:
        raise Rejection("correct, but the emulator times nothing, so it cannot be shown to be faster")
    facts = f"{describe_performance(report, hardware)}; the incumbent took {median(theirs.usual):.2f} us"
    if max(ours.usual) >= (1 - MARGIN) * min(theirs.usual):
        raise Rejection(f"correct, but not faster by more than the noise: {facts}")
    # In the usual graph a call finds what the one before it left, and could live on that.
    if median(theirs.wiped) - median(ours.wiped) < (median(theirs.usual) - median(ours.usual)) / 2:
        raise Rejection(f"correct, but most of its gain is gone once C and scratch memory are wiped first: {facts}")
    return f"correct and faster: {facts}"


def describe_performance(report: Report, hardware: Hardware) -> str:
    if report.times is None:
        return "not timed, since it runs on an emulator"
    time_us = median(report.times.usual)
    bandwidth = report.least_bytes / time_us
    registers = " and ".join(str(each.registers) for each in report.launches)
    return (
        f"{time_us:.2f} us, with {registers} registers and {sum(each.spill_bytes or 0 for each in report.launches)} "
        f"bytes of spills; useful bytes move at {bandwidth / 1e3:.0f} GB/s, "
        f"{bandwidth / hardware.memory_bandwidth:.0%} of the memory's bandwidth"
    )


def _run_child(job: Job) -> tuple[int, bytes, bytes]:
    """Return the exit status, the output and the error output of the examiner."""
    command = [sys.executable, "-P", "-m", "gsparse.refine.examiner"]
    message = pickle.dumps(job._replace(seconds=job.seconds + 10))  # The child's own limit serves if it is orphaned.
    inherited = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    environment, pipe = inherited | {"PYTHONPATH": os.pathsep.join(sys.path)}, subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as child:
        try:
            printed, complaint = child.communicate(message, job.seconds)
        except subprocess.TimeoutExpired:
            raise Rejection(f"its examination did not finish within the {job.seconds:.3g} s that it had") from None
        finally:
            if child.poll() is None:
                _kill_with_its_compilers(child.pid)
    return child.returncode, printed, complaint


def _kill_with_its_compilers(pid: int) -> None:
    child = psutil.Process(pid)
    for process in [child, *child.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _strip_folders(text: str) -> str:
    """Return feedback without the folders in its paths, which would tell the model the user's name."""
    return re.sub(r"(?<![\w.])/(?:[^/\n:,]+/)+", "", text[: 4 * LONGEST_FEEDBACK])[:LONGEST_FEEDBACK]
