"""The `gsparse-workflow` command, which runs Snakemake on gsparse's Snakefile, wherever the package is installed."""

import sys

from gsparse.evaluation.exits import console
from gsparse.evaluation.experiments.config import CONF
from gsparse.evaluation.provenance import PIPELINE

SNAKEFILE = PIPELINE / "Snakefile"

HELP = """\
gsparse-workflow takes an experiment from its matrices to its tables. Its arguments are Snakemake's.

  gsparse-workflow -j4 --quiet rules
  gsparse-workflow -j4 --config experiment=weights overrides='columns=[1,8]'
  gsparse-workflow -j4 --config overrides='suite.files=a.mtx,b.mtx strategy=auto'

-j N         the number of jobs at once
-n           lists the jobs and runs none
experiment   {experiments}
overrides    KEY=VALUE ..., such as columns, precision, strategy, effort, device, matrices and results

Without `results=`, the tables land in results/local under the current folder.
The Snakefile is {snakefile}"""


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        experiments = ", ".join(sorted(path.stem for path in CONF.glob("experiment/*.yaml")))
        with console():
            print(HELP.format(experiments=experiments, snakefile=SNAKEFILE))
    else:
        from snakemake.cli import main as snakemake  # Ctrl-C during this slow import is quiet here.

        snakemake([f"--snakefile={SNAKEFILE}", *sys.argv[1:]])
