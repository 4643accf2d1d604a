"""Runs a study: stores each row as it arrives, and leaves out the rows that need not be measured again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gsparse.core.errors import InputError
from gsparse.evaluation.store.records import write_json
from gsparse.evaluation.store.results import add_study_row, read_study_rows
from gsparse.evaluation.studies.schema import STUDIES, StudyJob

Row = dict[str, Any]
VERIFIED, WRONG, OUT_OF_MEMORY = "verified", "wrong", "out of memory"  # These are values of the column `status`.


@dataclass(frozen=True)
class Run:
    """The circumstances of one run of a study, which its function `measure` receives beside its settings."""

    device: str  # This is "cpu" or "cuda:N".
    results: Path = Path()
    skip_measured: bool = False
    done: Mapping[tuple[str, ...], Row] = field(default_factory=dict)  # These stored rows are not measured again.

    def has(self, *key: object) -> bool:
        """Return whether the row with these cells in the study's key columns is done."""
        return tuple(map(str, key)) in self.done


def run_study(job: StudyJob, journal: Path) -> None:
    """Measure a study's rows, and merge them into its table.

    The `journal` lists the keys of the rows that this job has stored, so that it goes on from there after a kill.
    """
    study = STUDIES[job.name](**job.settings)
    if missing := [package for package in study.packages if not find_spec(package)]:
        raise InputError(f"the study {job.name} needs {missing[0]}: install gsparse[{study.packages[-1]}]")
    stored = read_study_rows(job.output, study.key, job.gpu) if study.key else {}
    written = list(map(tuple, json.loads(journal.read_bytes()))) if journal.exists() else []
    done = {key: row for key, row in stored.items() if _is_final(row) and (job.skip_measured or key in written)}
    provenance = {"gpu": job.gpu} if job.gpu else {}
    if "torch" in study.packages:
        provenance["torch"] = import_module("torch").__version__

    run = Run(job.device, Path(job.results), job.skip_measured, done)
    for row in import_module(f"gsparse.evaluation.studies.{job.name}").measure(study, run):
        key = tuple(str(row[column]) for column in study.key)
        if key not in done:
            print(*(f"{column}={value}" for column, value in row.items()), flush=True)
            add_study_row(job.output, study.key, row | provenance)
            written.append(key)
            write_json(journal, written)


def _is_final(row: Row) -> bool:
    """Return whether a stored row holds a result, as opposed to a failure that is worth another try."""
    return row.get("status", VERIFIED) in (VERIFIED, OUT_OF_MEMORY) and row.get("verified", "True") == "True"
