"""The judge's child process: audits, verifies and times one candidate. It reads a pickled Job, and prints JSON."""

import dataclasses
import pickle
import signal
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gsparse.core.errors import Error
from gsparse.core.launch import Launch, Step
from gsparse.core.protocol import Call
from gsparse.core.refinement import Candidate, Rejection, Values, apply_rewrites, launch_id
from gsparse.refine.checks import POISON, Checks, GuardedArena
from gsparse.refine.judge import Job, KernelReport, Report, Times
from gsparse.refine.screening import audit
from gsparse.refine.store import encode_json
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import Emulator
from gsparse.runtime.nvcc import compile_cubin
from gsparse.runtime.timing import time_graph_us

SAMPLES = 5


class Examiner:
    """Runs a job's candidate in guarded memory."""

    def __init__(self, job: Job, device: Device) -> None:
        self._job, self._device, self._longest_call = job, device, 0.0
        self._arena = GuardedArena(device)
        self._harness = job.subject.make_harness(self._arena, device)
        self._checks = Checks(self._harness, self._arena, job.subject.precision, self._bind_candidate, self._run)

    def examine(self) -> Report:
        """Return the report on a correct candidate, or raise a Rejection."""
        (plan, rewrites), harness = self._job.candidate, self._harness
        for rewrite in rewrites:
            audit(rewrite.source, self._device, rewrite.parameter_bytes)
        self._checks.verify(harness.confines_nan(plan))

        steps = harness.launches(plan, self._checks.draw_values())
        own = {launch_id(step): step for step in steps if isinstance(step, Launch)}
        if any(rewrite.replaces not in own for rewrite in rewrites):
            raise Rejection("the kernel was not launched, since the launch that it replaces varies with A's values")
        self._run(self._load(apply_rewrites(steps, rewrites)))  # Each kernel is timed on what the others have left.
        kernels = list(map(self._report_on, own, apply_rewrites(own.values(), rewrites)))
        report = Report(harness.describe_layout(plan), harness.least_bytes(plan), self._longest_call, kernels)
        return report if self._device.emulated else self._add_times(report)

    def _add_times(self, report: Report) -> Report:
        """Time the candidate and the incumbent in turns, and check what the timed calls wrote."""
        checks, values, arena = self._checks, self._checks.draw_values(), self._arena
        calls = [self._bind(each, values) for each in (self._job.candidate, self._job.incumbent) if each]
        wiped = [(arena.address(name), len(arena[name])) for name in arena.writable() if len(arena[name])]

        def wipe_and_call(call: Call, stream: int) -> None:
            for address, nbytes in wiped:
                self._device.xp.cuda.runtime.memsetAsync(address, POISON, nbytes, stream)
            call(stream)

        times = [Times([], []) for _ in calls]
        for _ in range(SAMPLES):
            for call, each in zip(calls, times, strict=True):
                each.usual.append(self._time_us(call))
                each.wiped.append(self._time_us(partial(wipe_and_call, call)))
        for call in partial(wipe_and_call, calls[0]), calls[0]:
            self._time_us(call)
            checks.compare("in the timed graph", values)
        # A kernel could count its calls in scratch memory, and stop working after some.
        checks.check("with new values, after the timed graph", checks.draw_values())
        return dataclasses.replace(report, times=times[0], incumbent_times=times[1] if self._job.incumbent else None)

    def _report_on(self, name: str, launch: Launch) -> KernelReport:
        report = KernelReport(name, launch.source, launch.config, self._describe_params(launch), launch.params.size)
        if self._device.emulated:
            return report
        cubin = compile_cubin(launch.source, self._device.hardware.arch)
        alone = self._time_us(self._load([launch]), poison=False)
        return dataclasses.replace(report, registers=cubin.registers, spill_bytes=cubin.spill_bytes, time_us=alone)

    def _describe_params(self, launch: Launch) -> str:
        """Return each parameter that is not zero. A pointer is given as its place in the arena."""
        packed, parts = launch.pack(), []
        for scalar in launch.params.scalars:
            if value := struct.unpack_from(scalar.code, packed, scalar.offset)[0]:
                parts.append(f"{scalar.path} = {self._arena.describe_address(value) if scalar.is_pointer else value}")
        return "; ".join(parts)

    def _bind_candidate(self, values: Values) -> Call:
        return self._bind(self._job.candidate, values)

    def _bind(self, candidate: Candidate, values: Values) -> Call:
        return self._load(apply_rewrites(self._harness.launches(candidate.plan, values), candidate.rewrites))

    def _load(self, steps: list[Step]) -> Call:
        launcher = self._device.launcher
        calls = [
            partial(launcher(step.source, step.config), step.pack()) if isinstance(step, Launch) else step.enqueue
            for step in steps
        ]

        def call(stream: int) -> None:
            for each in calls:
                each(stream)

        return call

    def _time_us(self, call: Call, poison: bool = True) -> float:
        return time_graph_us(self._device, [call], self._checks.poison if poison else lambda: None)

    def _run(self, call: Call) -> None:
        """Make one call and wait for it."""
        started = time.monotonic()
        with _time_limit(self._job.call_seconds):
            call(0)
            if not self._device.emulated:
                self._device.xp.cuda.runtime.deviceSynchronize()
        self._longest_call = max(self._longest_call, time.monotonic() - started)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Let SIGALRM end the process wherever it is. A handler in Python would never get its turn."""
    outer, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    outcome: Report | str
    with _time_limit(job.seconds):  # This ends the process even if its parent is killed.
        try:
            device = Emulator(hardware=job.hardware) if job.gpu is None else open_device(f"cuda:{job.gpu}")
            with device.active():
                outcome = Examiner(job, device).examine()
        except Error as error:
            outcome = str(error).encode(errors="replace").decode()
    sys.stdout.buffer.write(encode_json(outcome) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
