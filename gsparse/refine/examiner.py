"""The judge's child process: audits, verifies and times one candidate. It reads a pickled Job, and prints JSON."""

import json
import pickle
import signal
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import NamedTuple, cast

from gsparse.core.errors import Error
from gsparse.core.launch import LaunchConfig
from gsparse.core.protocol import Call
from gsparse.refine.arena import POISON
from gsparse.refine.audit import audit
from gsparse.refine.checks import Checks
from gsparse.refine.rejection import Rejection
from gsparse.refine.report import Job, Launch, Report, Times
from gsparse.refine.rewriting import Candidate, RewritingDevice, name_of_launch, rewriting
from gsparse.runtime.device import Device, Launcher
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import Emulator
from gsparse.runtime.nvcc import compile_cubin
from gsparse.runtime.timing import time_graph_us

SAMPLES = 5


class _Seen(NamedTuple):
    source: str
    shape: LaunchConfig
    parameters: bytes
    launch: Launcher


class _Witness(RewritingDevice):
    """Notes the launches of a call."""

    def __init__(self, device: Device, candidate: Candidate) -> None:
        super().__init__(device, candidate.rewrites)
        self.seen: dict[str, _Seen] = {}

    def launcher(self, source: str, shape: LaunchConfig) -> Launcher:
        name, launch = name_of_launch(source, shape), super().launcher(source, shape)

        def noted(parameters: bytes, stream: int) -> None:
            self.seen[name] = _Seen(*self.resolved(source, shape), parameters, launch)
            launch(parameters, stream)

        return noted


class Examiner:
    def __init__(self, job: Job, device: Device) -> None:
        self._job, self._device, self._longest_call = job, device, 0.0
        self._rig = job.subject.rig(device)
        self._checks = Checks(self._rig, job.subject.precision, self._run)

    def examine(self) -> Report:
        candidate, rig, checks = self._job.candidate, self._rig, self._checks
        for rewrite in candidate.rewrites:
            audit(rewrite.source, self._device, rewrite.parameter_bytes)
        checks.verify(candidate.plan, rewriting(self._device, candidate.rewrites))

        witness, values = _Witness(self._device, candidate), checks.values()
        self._run(rig.bind(candidate.plan, values, cast(Device, witness)))
        if any(rewrite.replaces not in witness.seen for rewrite in candidate.rewrites):
            raise Rejection("the kernel was not launched, since the launch that it replaces varies with A's values")
        launches = [self._described(name, seen) for name, seen in witness.seen.items()]
        report = Report(rig.layout(candidate.plan), rig.least_bytes(candidate.plan), self._longest_call, launches)
        return report if self._device.emulated else self._timed(report)

    def _timed(self, report: Report) -> Report:
        checks, values, arena = self._checks, self._checks.values(), self._rig.arena
        rivals = [self._job.candidate, *filter(None, [self._job.incumbent])]
        devices = [rewriting(self._device, each.rewrites) for each in rivals]
        calls = [self._rig.bind(each.plan, values, device) for each, device in zip(rivals, devices, strict=True)]
        wiped = [(arena.address(name), len(arena[name])) for name in arena.written() if len(arena[name])]

        def after_wiping(call: Call) -> Call:
            def both(stream: int) -> None:
                for address, nbytes in wiped:
                    self._device.xp.cuda.runtime.memsetAsync(address, POISON, nbytes, stream)
                call(stream)

            return both

        times = [Times([], []) for _ in rivals]
        for _ in range(SAMPLES):
            for call, each in zip(calls, times, strict=True):
                each.usual.append(self._microseconds(call))
                each.wiped.append(self._microseconds(after_wiping(call)))
        for call in after_wiping(calls[0]), calls[0]:
            self._microseconds(call)
            checks.compare("in the timed graph", values)
        # A kernel could count its calls in scratch memory, and stop working after some.
        checks.check(rivals[0].plan, devices[0], "with new values, after the timed graph", checks.values())
        return replace(report, times=times[0], incumbent_times=times[1] if self._job.incumbent else None)

    def _described(self, name: str, seen: _Seen) -> Launch:
        parameters = seen.parameters + bytes(-len(seen.parameters) % 8)
        words = [
            f"{8 * index}: {self._rig.arena.place_of(word) or (word & 0xFFFF_FFFF, word >> 32)}"
            for index, (word,) in enumerate(struct.iter_unpack("Q", parameters))
            if word
        ]
        launch = Launch(name, seen.source, seen.shape, "; ".join(words), len(seen.parameters))
        if self._device.emulated:
            return launch
        cubin = compile_cubin(seen.source, self._device.hardware.arch)
        alone = self._microseconds(lambda stream: seen.launch(seen.parameters, stream), poison=False)
        return replace(launch, registers=cubin.registers, spill_bytes=cubin.spill_bytes, time_us=alone)

    def _microseconds(self, call: Call, poison: bool = True) -> float:
        return time_graph_us(self._device, [call], self._checks.poison if poison else lambda: None)

    def _run(self, call: Call) -> None:
        started = time.monotonic()
        with _time_limit(self._job.call_seconds):
            call(0)
            if not self._device.emulated:
                self._device.xp.cuda.runtime.deviceSynchronize()
        self._longest_call = max(self._longest_call, time.monotonic() - started)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """SIGALRM ends the process wherever it is. A handler in Python would never get its turn."""
    outer, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with _time_limit(job.seconds):  # so that it ends even if its parent is killed
        try:
            device = Emulator(hardware=job.subject.hardware) if job.gpu is None else open_device(f"cuda:{job.gpu}")
            with device.active():
                found = {"report": asdict(Examiner(job, device).examine())}
        except Error as error:
            found = {"rejection": str(error)}  # type: ignore[dict-item]
    print(json.dumps(found, default=int), flush=True)


if __name__ == "__main__":
    main()
