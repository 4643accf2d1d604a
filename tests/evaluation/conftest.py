import csv
import zlib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gsparse.core.protocol import Measurement
from gsparse.evaluation.experiments.jobs import Jobs
from gsparse.evaluation.provenance import probe
from gsparse.evaluation.stages.building import fetch, generate
from gsparse.evaluation.stages.running import run
from gsparse.evaluation.store.records import Outcome, Record
from gsparse.evaluation.store.results import merge
from gsparse.evaluation.tables.experiments import write_tables
from gsparse.tuning.bench import Bench, Trial


@pytest.fixture
def outcome():
    """Make an outcome with an invented time, for tests of what is done with one."""

    def make(matrix="a", contender="gsparse", time_us=1.0, candidates=(), **fields):
        record = Record(experiment="test", matrix=matrix, columns=8, precision="fp32", contender=contender, gpu="GPU A")
        return Outcome(replace(record, **{"time_us": time_us, "verified": True, **fields}), list(candidates))

    return make


@pytest.fixture
def tabulated(tmp_path):
    """Write the tables of some outcomes, and return the rows of each CSV table by its name."""

    def tables(outcomes, experiment="test"):
        merge(tmp_path, outcomes)
        write_tables(tmp_path)
        paths = (tmp_path / "tables" / experiment).glob("*.csv")
        return {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in paths}

    return tables


@pytest.fixture
def jobs_for(tmp_path, monkeypatch):
    """Lists the jobs of an experiment for the emulator, with its folders under tmp_path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gsparse.evaluation.experiments.jobs.probe_in_child", lambda device: probe("emulator"))
    return lambda overrides, experiment="default": Jobs(
        {"experiment": experiment, "overrides": f"device=emulator {overrides}"}
    )


@pytest.fixture
def invented_times(jobs_for, monkeypatch):
    """A pretend GPU that compiles and runs nothing. A plan's time follows from its text, and a library takes 20 us."""
    emulator = probe("emulator")
    machine = replace(emulator, device="cuda:0", hardware=replace(emulator.hardware, name="GPU A", emulated=False))
    device = SimpleNamespace(hardware=machine.hardware, xp=np, emulated=False, active=nullcontext, build=len)
    stored, cubin = SimpleNamespace(name="default", nbytes=1000), SimpleNamespace(registers=32, source_path="")

    def invented(bench, plan, *_):
        return Trial(plan, Measurement(True, 0.1, 2 + zlib.crc32(str(plan).encode()) % 1000 / 100), stored.nbytes)

    monkeypatch.setattr(Bench, "trial", invented)
    monkeypatch.setattr(Bench, "measure", lambda *_: Measurement(True, 0.1, 20.0))
    monkeypatch.setattr("gsparse.ops.spmm.baselines.runners", lambda *_: [stored])
    monkeypatch.setattr("gsparse.evaluation.experiments.jobs.probe_in_child", lambda name: machine)
    monkeypatch.setattr("gsparse.evaluation.stages.measuring.open_device", lambda name: device)
    monkeypatch.setattr("gsparse.evaluation.stages.measuring.release_idle_memory", lambda device: None)
    monkeypatch.setattr("gsparse.evaluation.stages.measuring.compile_cubin", lambda *_: cubin)


@pytest.fixture
def carry_out():
    """Do the jobs in this process, whose children inherit whatever a test has patched."""

    def outcomes_of(jobs, timeout=60, ahead=True):
        batches = list(jobs.batches.values())
        for batch in batches:
            if batch.pattern:
                Path(batch.pattern).parent.mkdir(exist_ok=True)
                fetch(batch.cases[0].matrix, Path(batch.pattern))
            if batch.manifest and ahead:
                generate(batch)
        return run(batches, Path("build/cases"), timeout)

    return outcomes_of
