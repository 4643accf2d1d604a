import csv
from dataclasses import asdict

import pytest

from gsparse.evaluation.experiments.config import load_workflow
from gsparse.evaluation.studies.running import run_study
from gsparse.evaluation.studies.schema import StudyJob
from tests.torch.conftest import seeded, untimed

__all__ = ["seeded", "untimed"]


@pytest.fixture
def run(tmp_path):
    """Run a study's job in this process, and return its table. Runs with one `journal` are attempts at one job."""

    def run(name, overrides="", device="cpu", skip_measured=False, journal="journal", **settings):
        settings = asdict(load_workflow(name, overrides).study) | settings
        job = StudyJob(name, settings, device, device, str(tmp_path / "results"), skip_measured)
        run_study(job, tmp_path / journal)
        return list(csv.DictReader(job.output.read_text().splitlines())) if job.output.suffix == ".csv" else job.output

    return run
