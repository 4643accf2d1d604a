"""The workflow and the command on a real Slurm of one node, which scripts/with_slurm.sh starts and stops."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from gsparse.evaluation.provenance import probe
from gsparse.evaluation.store.records import as_json
from gsparse.evaluation.store.results import read_measurements

ROOT = Path(__file__).parents[1]
MATRIX = "%%MatrixMarket matrix coordinate real general\n3 4 2\n1 1 1.5\n2 4 -2\n"
JOBS = "squeue --noheader --states=all --array --Format=State,tres-per-job,tres-per-node,Comment:200 > jobs.txt"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and Slurm's packages"),
    pytest.mark.skipif(not find_spec("submitit"), reason="needs gsparse[slurm]"),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mes données").mkdir()
    for name in ("a.mtx", "b é $(touch ran).mtx"):
        (tmp_path / "mes données" / name).write_text(MATRIX)
    return tmp_path


def on_slurm(folder, *arguments):
    """The result of Python with these arguments, and a line for each job that Slurm then knows."""
    script = f"{shlex.join([sys.executable, *map(str, arguments)])}; status=$?; {JOBS}; exit $status"
    command = [ROOT / "scripts" / "with_slurm.sh", "bash", "-c", script]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert not (folder / "ran").exists()
    return result, (folder / "jobs.txt").read_text().splitlines()


def workflow(folder, overrides, experiment="default"):
    options = ["-s", ROOT / "Snakefile", "--profile", ROOT / "profiles" / "slurm"]
    haste = ["--slurm-init-seconds-before-status-checks=2", "--seconds-between-status-checks=2", "--latency-wait=2"]
    return on_slurm(
        folder, "-m", "snakemake", *options, *haste, "--config", f"experiment={experiment}", f"overrides={overrides}"
    )


def test_the_cluster_listens_on_loopback_alone_and_is_gone_afterwards():
    def daemons():
        return subprocess.run(["pgrep", "-x", "slurmd|slurmctld|munged"], capture_output=True).stdout

    before = daemons()
    listing = subprocess.check_output([ROOT / "scripts" / "with_slurm.sh", "srun", "ss", "-Hltun"], text=True)
    assert {line.split()[4].rpartition(":")[0] for line in listing.splitlines()} == {"127.0.0.1"}
    assert daemons() == before


def test_the_profile_runs_an_experiment(folder):
    overrides = "device=emulator suite.folders=mes données columns=[8] strategy=warp_total results=mes résultats"
    result, jobs = workflow(folder, overrides)
    assert result.returncode == 0, result.stderr
    assert list(read_measurements(folder / "mes résultats")["verified"]) == [True, True]
    assert [job.split()[0] for job in jobs] == ["COMPLETED"] * 3  # one for all kernels, and a run for each matrix


def test_a_timed_job_asks_for_a_gpu_and_refuses_a_node_without_the_model(folder):
    emulator = probe("emulator")
    machine = replace(emulator, device="cuda:0", hardware=replace(emulator.hardware, name="GPU A", emulated=False))
    (folder / "gpu.json").write_text(as_json(machine))
    result, jobs = workflow(folder, "machine=gpu.json gpus=2 suite.shapes=64x64", "sparsities")
    assert result.returncode == 1
    assert [job.split()[:2] for job in jobs] == [["FAILED", "gres:gpu:1"]] * 2
    assert ["planned for GPU A" in log.read_text() for log in folder.glob("build/logs/run/*")] == [True, True]
    assert not (folder / "results" / "local" / "measurements.csv").exists()


def test_the_profile_needs_to_be_told_the_device(folder):
    result, jobs = workflow(folder, "")
    assert (result.returncode, jobs) == (1, [])
    assert "a cluster needs machine=FILE" in result.stderr


def sweep(folder, *settings):
    return on_slurm(folder, "-m", "gsparse", "-m", "hydra/launcher=slurm", "device=emulator", "effort=none", *settings)


def test_a_sweeps_jobs_report_to_one_table(folder):
    settings = ["columns=1,8", "strategy=warp_total", "table=mes données/sweep.csv,sweep.md"]
    result, jobs = sweep(folder, "matrix=mes données/a.mtx,absent.mtx", *settings)
    saved = (folder / "mes données" / "sweep.csv").read_text().splitlines()
    assert [line.split(",")[:2] for line in saved] == [["matrix", "columns"], ["a", "1"], ["a", "8"]]
    assert (folder / "sweep.md").read_text().count("| yes ") == 2
    assert [job.split()[::2] for job in jobs] == [["COMPLETED", "gres:gpu:1"]] * 4
    assert [line.split()[:2] for line in result.stdout.splitlines() if " yes " in line] == [["a", "1"], ["a", "8"]]
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "gsparse: absent.mtx: no such file")
    assert not list(folder.glob("gsparse-sweep-*"))


def test_a_sweep_that_slurm_refuses_ends_in_one_line(folder):
    result, _ = sweep(folder, "matrix=mes données/a.mtx", "hydra.launcher.partition=absent")
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("sbatch: ")]
    assert (result.returncode, "partition" in line) == (1, True)
