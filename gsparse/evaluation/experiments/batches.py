"""A batch is the work of one sweep on one matrix, in the form in which the Snakefile hands it to its jobs."""

import json
from dataclasses import dataclass
from pathlib import Path

from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.machine import Machine


@dataclass(frozen=True)
class Batch:
    machine: Machine
    cases: list[Case]
    # The outputs of the fetch and generate stages. Weights have neither, and a measure of preparation no manifest.
    pattern: str = ""
    manifest: str = ""

    @classmethod
    def read(cls, path: Path) -> "Batch":
        fields = json.loads(path.read_bytes())
        cases = [Case.from_fields(case) for case in fields["cases"]]
        return cls(Machine.from_fields(fields["machine"]), cases, fields["pattern"], fields["manifest"])
