"""What the Snakefile asks: which jobs an experiment needs, and which files they read and write.

Each file's name holds a digest of all that decides its content. A changed option or source file therefore names new
files, and Snakemake makes just those.
"""

import json
import math
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from gsparse.api.operator import check_emulated_work
from gsparse.core.errors import DeviceError, InputError
from gsparse.evaluation import versions
from gsparse.evaluation.experiments.batches import Batch
from gsparse.evaluation.experiments.cases import Case, Weights
from gsparse.evaluation.experiments.config import load_workflow
from gsparse.evaluation.experiments.programs import commands_of, table_of
from gsparse.evaluation.experiments.sweeps import Cases, cases_of
from gsparse.evaluation.machine import Machine
from gsparse.evaluation.stages.patterns import failure_in
from gsparse.evaluation.store.records import EXPERIMENT_NAME, SPGEMM, SURVEY
from gsparse.evaluation.store.results import survey_digest, verified_strategies
from gsparse.evaluation.store.storage import as_json, digest, write_json
from gsparse.evaluation.store.training_data import refuse_replacing, training_rows
from gsparse.matrices.sources import Source
from gsparse.runtime.nvcc import nvcc_version

STAGE = [sys.executable, "-m", "gsparse.evaluation"]
CLAIM = [sys.executable, "-m", "gsparse.evaluation.stages.gpus"]
BATCHES_PER_GPU_JOB = 250  # a GPU process takes seconds to start
BATCH_CODE = (*versions.MEASURING, *versions.KERNELS, *versions.LIBRARIES, *versions.PRUNING)
REMEDY = "set results= to another folder, or allow it with change_survey=true"

Value = TypeVar("Value")


class _Jobs(dict[str, Value]):
    """A job on a cluster draws up the agenda again, and lacks its own key if anything that decides it has changed."""

    def __missing__(self, key: str) -> Value:
        raise InputError(f"the code, settings or inputs of the job {key} have changed; start the same command again")


class Agenda:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """`given` is what followed `snakemake --config`."""
        if unknown := [key for key in given if key not in ("experiment", "overrides")]:
            raise InputError(f"--config takes experiment and overrides, not {unknown[0]}; try overrides='KEY=VALUE'")
        self.experiment = str(given.get("experiment") or "default")
        if not re.fullmatch(EXPERIMENT_NAME, self.experiment):
            raise InputError(f"an experiment's name is that of a file in conf/experiment, not {self.experiment!r}")
        self.config = load_workflow(self.experiment, as_typed(given.get("overrides") or ""))
        self.build, self.results = plain_folder(self.config.build), plain_folder(self.config.results)
        self.training = plain_folder(self.config.training or str(versions.PIPELINE / "results" / "h100"))
        if not 0 < self.config.timeout <= 10**6:
            raise InputError(f"timeout must be a positive number of seconds, not {self.config.timeout}")
        if self.config.gpus < 1:
            raise InputError(f"gpus must be at least 1, not {self.config.gpus}")
        nvcc_version()  # A missing or old compiler stops the run before its first job.
        machine = read_machine(self.config.machine) if self.config.machine else probe_in_child(self.config.device.name)
        self.on_a_gpu: list[str] = []  # goes before a timed job's command, if the job has to find its GPU
        if (self.config.gpus > 1 or self.config.machine) and not machine.emulated:
            machine = replace(machine, device="cuda:0")
            self.on_a_gpu = [*CLAIM, machine.hardware.name, machine.driver]
        self.machine = replace(machine, bandwidth_tb_s=self.config.read_bandwidth.get(machine.hardware.name))

        self.sources: dict[str, Source] = _Jobs()  # by the key of their pattern
        self.held_out: dict[str, tuple[str, ...]] = _Jobs()  # a model's key: the groups that it is trained without
        self.batches: dict[str, Batch] = _Jobs()
        self.programs = commands_of(self.experiment, self.config, self.machine, self.results)
        for cases in [] if self.config.program else self._wanted_cases():
            self._add_batch(cases)
        self.shards = _Jobs({digest([keys, self.config.timeout]): keys for keys in self._shard_keys()})
        if self.experiment == SURVEY and not self.config.change_survey:
            self._refuse_repeating_the_survey()

    def patterns(self) -> list[str]:
        return [f"{self.build}/patterns/{key}.npz" for key in self.sources]

    def source_json(self, key: str) -> str:
        return as_json(self.sources[key])

    def features(self) -> list[str]:
        """Only the survey's matrices are described, since it alone trains the cost model."""
        version = versions.version_of(*versions.MODEL)
        return [f"{self.build}/features/{version}/{key}.json" for key in self.sources if self.experiment == SURVEY]

    def model_without(self, *groups: str) -> str:
        version = digest([groups, self._survey_digest, versions.version_of(*versions.MODEL)])
        key = f"{label_of('_'.join(groups)) or 'all'}-{version}"
        self.held_out[key] = groups
        return f"{self.build}/models/{key}.json"

    def models(self, *keys: str) -> list[str]:
        """Those that plan these batches."""
        return sorted({case.search.model for key in keys for case in self.batches[key].cases} - {""})

    def compiled(self, *keys: str) -> list[str]:
        """The reports on these batches' kernels. Weights exist only on the device, so the tuner compiles theirs."""
        return [f"{self.build}/compiled/{key}.json" for key in keys if self.batches[key].manifest]

    def urgency(self, key: str) -> int:
        """Kernels are built in the order in which the GPU needs them."""
        return self._urgencies[key]

    def runs(self) -> list[str]:
        return [f"{self.build}/runs/{shard}.json" for shard in self.shards]

    def batch_files(self, shard: str) -> list[str]:
        return [f"{self.build}/batches/{key}.json" for key in self.shards[shard]]

    def needs(self, shard: str) -> list[str]:
        """What a run waits for. A GPU does not wait for its kernels: they are compiled ahead of it while it works.

        A cluster's GPU does, as it is allocated only then. So does a measure of preparation, which needs the cores,
        and a sparse product, whose wall clock would count a busy host.
        """
        keys = self.shards[shard]
        patterns = sorted({self.batches[key].pattern for key in keys} - {""})
        by_wall_clock = any(self.batches[key].cases[0].operator == SPGEMM for key in keys)
        awaited = keys if self.machine.emulated or self.config.machine or by_wall_clock else []
        if all(self.batches[key].cases[0].is_preparation for key in keys):
            awaited = list(self.batches)
        return [*patterns, *self.models(*keys), *self.compiled(*awaited)]

    def turns(self, shard: str) -> int:
        """How many of the `gpus` turns a run takes. One that times the host too takes all, so that it runs alone."""
        if self.machine.emulated:
            return 0
        cases = (self.batches[key].cases[0] for key in self.shards[shard])
        return self.config.gpus if any(case.operator == SPGEMM or case.is_preparation for case in cases) else 1

    def program_marks(self) -> dict[str, str]:
        """The file that says that each program has run. Its table is no output, since it merges into that."""
        return {
            name: f"{self.build}/programs/{name}/{digest([command, self.machine, versions.version_of('**/*')])}.done"
            for name, command in self.programs.items()
        }

    def forget_lost_table(self) -> None:
        """A program runs again if its table is gone."""
        for name, mark in self.program_marks().items():
            if not table_of(name, self.results).exists():
                Path(mark).unlink(missing_ok=True)

    def check_remote(self) -> None:
        """Each job on a cluster draws up this agenda again, and must not find another device on its node."""
        if not self.config.machine and self.config.device.name != "emulator":
            raise InputError("a cluster needs machine=FILE in the overrides (see docs/clusters.md), or device=emulator")
        if sign := re.search(r"""[\s'"`$&|;<>()\\]""", sys.executable):  # Snakemake does not quote it in a job's script
            raise InputError(f"Snakemake cannot start {sys.executable} on a cluster, since its path holds {sign[0]!r}")

    def forget_failed_fetches(self) -> None:
        """A download may work the next time."""
        for path in map(Path, self.patterns()):
            if path.exists() and failure_in(path):
                path.unlink()

    @cached_property
    def _urgencies(self) -> dict[str, int]:
        return {key: len(self.batches) - place for place, key in enumerate(self.batches)}

    @cached_property
    def _survey_digest(self) -> str:
        return survey_digest(Path(self.training))

    def _wanted_cases(self) -> list[Cases]:
        lists = cases_of(self.experiment, self.config, not self.machine.emulated, self.model_without)
        if self.machine.emulated and self.config.device.name == "auto":
            for case in (case for cases in lists for case in cases):
                if isinstance(weights := case.matrix, Weights):
                    check_emulated_work(weights.rows * weights.cols, weights.rows, case.problem.columns)
        measured = verified_strategies(Path(self.results))  # in any case: a damaged file should stop us now
        if self.config.skip_measured:
            lists = [list(unmeasured(cases, measured, self.machine)) for cases in lists]
        if self.experiment != SURVEY and not self.config.change_survey:
            lists = self._without_training_rows(lists)
        return [cases for cases in lists if cases]

    def _without_training_rows(self, lists: list[Cases]) -> list[Cases]:
        """An experiment that includes the survey uses the rows that train a cost model as they are stored."""
        ids = {case.record(self.machine).id for cases in lists for case in cases if case.experiment == SURVEY}
        if not ids or self.machine.emulated:
            return lists
        stored = set(training_rows(Path(self.results))["id"])
        if ids - stored and Path(self.results).resolve() == Path(self.training).resolve():
            cause = f"this would add {len(ids - stored)} rows to those in {self.results} that train the cost model"
            raise InputError(f"{cause}; {REMEDY}")
        if count := len(ids & stored):
            message = (
                f"{count} rows of the survey in {self.results} train the cost model, so they are not measured again"
            )
            warnings.warn(message, stacklevel=1)
        return [[case for case in cases if case.record(self.machine).id not in stored] for cases in lists]

    def _refuse_repeating_the_survey(self) -> None:
        """Merging would refuse the new rows too, but only after the GPU's time is spent."""
        pending = [
            keys for path, keys in zip(self.runs(), self.shards.values(), strict=True) if not Path(path).exists()
        ]
        ids = (case.record(self.machine).id for keys in pending for key in keys for case in self.batches[key].cases)
        refuse_replacing(Path(self.results), ids, f"keep them with skip_measured=true, {REMEDY}")

    def _add_batch(self, cases: Cases) -> None:
        matrix, batch = cases[0].matrix, Batch(self.machine, cases)
        label = label_of(matrix.name)
        if isinstance(matrix, Source):
            pattern_key = f"{label}-{digest([matrix, stamp_of(matrix), versions.version_of(*versions.READING)])}"
            self.sources[pattern_key] = matrix
            batch = replace(batch, pattern=f"{self.build}/patterns/{pattern_key}.npz")
        key = f"{label}-{digest([batch, versions.version_of(*BATCH_CODE)])}"
        if batch.pattern and not cases[0].is_preparation:
            batch = replace(batch, manifest=f"{self.build}/kernels/{key}.json")
        self.batches[key] = batch
        path = Path(self.build, "batches", f"{key}.json")
        if not path.exists():
            write_json(path, batch)

    def _shard_keys(self) -> list[list[str]]:
        """The batches of each run job. On the emulator the jobs run side by side, so each takes one."""
        shards = []
        for _, own in groupby(self.batches, lambda key: self.batches[key].cases[0].experiment):
            keys = list(own)
            size = 1 if self.machine.emulated else min(math.ceil(len(keys) / self.config.gpus), BATCHES_PER_GPU_JOB)
            shards += [keys[start : start + size] for start in range(0, len(keys), size)]
        return shards


def as_typed(overrides: object) -> str:
    """Snakemake takes a value with one colon in it for YAML."""
    if isinstance(overrides, Mapping):
        return " ".join(f"{before}: {after}" for before, after in overrides.items())
    return str(overrides)


def label_of(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:40]


def plain_folder(text: str) -> str:
    if not text or re.search(r"[{}]", text):
        raise InputError(f"{text!r} cannot be a folder of the workflow: Snakemake needs a name without braces")
    folder = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on a strange ~name)
    if files := [path for path in (folder, *folder.parents) if path.is_file()]:
        raise InputError(f"{text!r} cannot be a folder of the workflow: {files[0]} is a file")
    return str(folder)


def stage_environment() -> dict[str, str]:
    """Lets a job import this very package, even from a checkout that is not installed."""
    folders = [str(versions.PACKAGE.parent), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def probe_in_child(device: str) -> Machine:
    """Snakemake itself must not hold a context on the GPU that its jobs time."""
    environment = os.environ | stage_environment()
    probed = subprocess.run([*STAGE, "probe", device], capture_output=True, text=True, env=environment)
    if probed.returncode:
        raise DeviceError(probed.stderr.strip().rpartition("\n")[2].removeprefix("gsparse: "))
    sys.stderr.write(probed.stderr)
    return Machine.from_fields(json.loads(probed.stdout))


def read_machine(path: str) -> Machine:
    try:
        return Machine.from_fields(json.loads(Path(path).expanduser().read_bytes()))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"machine={path} is not what `python -m gsparse.evaluation probe cuda` prints: {error}"
        ) from error


def unmeasured(cases: Cases, measured: Mapping[str, str], machine: Machine) -> Iterator[Case]:
    """The cases without a verified row. Those whose leader has one keep its strategy."""
    for case in cases:
        if case.record(machine).id not in measured:
            strategy = case.leader and measured.get(case.leader.record(machine).id)
            yield case.following(strategy) if strategy else case


def stamp_of(source: Source) -> tuple[int, int] | None:
    if source.kind != "file":
        return None
    status = Path(source.location).stat()
    return status.st_size, status.st_mtime_ns
