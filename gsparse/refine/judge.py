"""Has a candidate examined in a child process, and decides whether it replaces the incumbent."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from contextlib import suppress
from statistics import median

import psutil

from gsparse.refine.rejection import Rejection
from gsparse.refine.report import Job, Report
from gsparse.refine.screening import screen
from gsparse.runtime.device import Hardware

MARGIN = 0.03  # by which the answer's slowest sample must beat the incumbent's fastest
LONGEST_FEEDBACK = 2000
# All that the child inherits. Any other variable may be a secret.
_VARIABLES = re.compile(
    r"PATH|HOME|TMPDIR|XDG_CACHE_HOME|GSPARSE_CACHE|LD_LIBRARY_PATH|CONDA_PREFIX|CUPY_CACHE_DIR|OMP_NUM_THREADS"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES|DEVICE_ORDER)|NVCC_(CCBIN|PREPEND_FLAGS|APPEND_FLAGS)"
)


def examine(job: Job) -> Report:
    """Raises a Rejection unless the candidate is correct."""
    for rewrite in job.candidate.rewrites:
        screen(rewrite.source)
    status, printed, complaint = _run_child(job)
    if status == -signal.SIGALRM:
        raise Rejection(f"a call did not finish within {job.call_seconds:.3g} s: look for an endless loop or wait")
    if status < 0:
        raise Rejection(f"the kernel crashed its process: {signal.strsignal(-status)}")
    try:
        found = json.loads(printed.splitlines()[-1])
    except (IndexError, ValueError):
        last_words = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise Rejection(_without_folders(f"the examination failed: {last_words}")) from None
    if "rejection" in found:
        raise Rejection(_without_folders(found["rejection"]))
    return Report.from_data(found["report"])


def verdict(report: Report, hardware: Hardware) -> str:
    """Describes a win, and raises a Rejection for all else."""
    ours, theirs = report.times, report.incumbent_times
    if ours is None or theirs is None:
        raise Rejection("correct, but the emulator times nothing, so it cannot be shown to be faster")
    facts = f"{performance_of(report, hardware)}; the incumbent took {median(theirs.usual):.2f} us"
    if max(ours.usual) >= (1 - MARGIN) * min(theirs.usual):
        raise Rejection(f"correct, but not faster by more than the noise: {facts}")
    # In the usual graph a call finds what the one before it left, and could live on that.
    if median(theirs.wiped) - median(ours.wiped) < (median(theirs.usual) - median(ours.usual)) / 2:
        raise Rejection(f"correct, but most of its gain is gone once C and scratch memory are wiped first: {facts}")
    return f"correct and faster: {facts}"


def performance_of(report: Report, hardware: Hardware) -> str:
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


def child_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    return inherited | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _run_child(job: Job) -> tuple[int, bytes, bytes]:
    command = [sys.executable, "-P", "-m", "gsparse.refine.examiner"]
    message = pickle.dumps(job._replace(seconds=job.seconds + 10))  # the child's own limit is for an orphan
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=child_environment()) as child:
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


def _without_folders(text: str) -> str:
    """A path would tell the model the user's name."""
    return re.sub(r"(?<![\w.])/(?:[^/\n:,]+/)+", "", text[: 4 * LONGEST_FEEDBACK])[:LONGEST_FEEDBACK]
