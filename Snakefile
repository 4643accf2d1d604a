"""Runs one experiment: snakemake -j4 --config experiment=collection overrides='columns=[8,32]'"""

import os
import shlex
import sys
from pathlib import Path

sys.path.insert(0, workflow.basedir)  # the package need not be installed

from gsparse.evaluation import versions
from gsparse.evaluation.experiments.agenda import STAGE, Agenda, stage_environment
from gsparse.evaluation.exits import complain, plain_messages

with plain_messages():
    agenda = Agenda(config)
    agenda.forget_lost_table()
os.environ.update(stage_environment())

BUILD = agenda.build
REPORT = f"{agenda.results}/{agenda.experiment}.md"
MERGED = f"{BUILD}/{agenda.experiment}.merged"
REPORTED = f"{BUILD}/{agenda.experiment}.reported"
FEATURES = f"{agenda.results}/features.json"
CHANGE_SURVEY = "--change-survey" if agenda.config.change_survey else ""

# The scheduler announces each of its rounds, even under --quiet.
logger.addFilter(lambda record: not str(record.msg).startswith(("Select jobs to execute", "Execute ")))

# Timed jobs take turns on each GPU, whatever -j and --resources say. A job that must run alone takes all `turns`,
# since a cluster would read a larger `gpu` as a request for several.
workflow.register_resource("gpu", agenda.config.gpus)
workflow.register_resource("turns", agenda.config.gpus)
ON_A_GPU = shlex.join(agenda.on_a_gpu)


# On a cluster these stay where Snakemake runs: they are short, or need the network.
localrules: fetch, aggregate, features, ship, merge, report


rule all:
    input:
        agenda.patterns(),
        agenda.compiled(*agenda.batches),
        agenda.runs(),
        agenda.program_marks().values() if agenda.config.program else REPORTED if agenda.config.includes else REPORT,
        FEATURES if agenda.features() else [],


include: "workflow/rules/prepare.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/learn.smk"
include: "workflow/rules/report.smk"


onstart:
    if workflow.non_local_exec:
        with plain_messages():
            agenda.check_remote()


onsuccess:
    agenda.forget_failed_fetches()
    Path(REPORTED).unlink(missing_ok=True)


onerror:
    Path(MERGED).unlink(missing_ok=True)
    complain(f"a job failed; its log is in {BUILD}/logs, and the same command goes on from there")
