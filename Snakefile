"""Runs one experiment: snakemake -j4 --config experiment=collection overrides='columns=[8,32]'"""

import os
import shlex
import sys
from pathlib import Path

sys.path.insert(0, workflow.basedir)  # The package need not be installed.

from gsparse.evaluation import provenance
from gsparse.evaluation.exits import complain, plain_messages
from gsparse.evaluation.experiments.jobs import STAGE, Jobs, stage_environment
from gsparse.evaluation.store.records import as_json

with plain_messages():
    jobs = Jobs(config)
    jobs.forget_lost_tables()
os.environ.update(stage_environment())

BUILD = jobs.build
REPORT = f"{jobs.results}/{jobs.experiment}.md"
MERGED = f"{BUILD}/{jobs.experiment}.merged"
REPORTED = f"{BUILD}/{jobs.experiment}.reported"
FEATURES = f"{jobs.results}/features.json"
CHANGE_SURVEY = "--change-survey" if jobs.config.change_survey else ""

# The scheduler announces each of its rounds, even under --quiet.
logger.addFilter(lambda record: not str(record.msg).startswith(("Select jobs to execute", "Execute ")))

# Timed jobs take turns on each GPU, whatever -j and --resources say. A job that must run alone takes all `turns`,
# since a cluster would read a larger `gpu` as a request for several.
workflow.register_resource("gpu", jobs.config.gpus)
workflow.register_resource("turns", jobs.config.gpus)
CLAIM_GPU = shlex.join(jobs.claim_prefix)


# On a cluster these stay where Snakemake runs: they are short, or need the network.
localrules: fetch, aggregate, features, ship, merge, report


rule all:
    input:
        jobs.patterns(),
        jobs.compiled(*jobs.batches),
        jobs.runs(),
        jobs.study_marks() if jobs.config.study else REPORTED if jobs.config.includes else REPORT,
        FEATURES if jobs.features() else [],


include: "workflow/rules/prepare.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/learn.smk"
include: "workflow/rules/report.smk"


onstart:
    if workflow.non_local_exec:
        with plain_messages():
            jobs.check_remote()


onsuccess:
    jobs.forget_failed_fetches()
    Path(REPORTED).unlink(missing_ok=True)


onerror:
    Path(MERGED).unlink(missing_ok=True)
    complain(f"a job failed; its log is in {BUILD}/logs, and the same command goes on from there")
