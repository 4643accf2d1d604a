"""Measurements, and the tables made from them."""


rule run:
    """Verifies and times a shard of matrices."""
    input:
        batches=lambda wildcards: agenda.batch_files(wildcards.shard),
        needs=lambda wildcards: agenda.needs(wildcards.shard),
    output:
        outcomes=f"{BUILD}/runs/{{shard}}.json",
    log:
        f"{BUILD}/logs/run/{{shard}}.log",
    params:
        timeout=agenda.config.timeout,
        store=f"{BUILD}/cases",
    priority: FIRST
    resources:
        gpu=0 if agenda.machine.emulated else 1,
        turns=lambda wildcards: agenda.turns(wildcards.shard),
    shell:
        "{ON_A_GPU} {STAGE:q} run -- {params.timeout} {params.store:q} {output.outcomes:q} {input.batches:q} > {log:q} 2>&1"


rule program:
    """Runs an experiment that measures whole models or solvers, and keeps a table of its own."""
    input:
        agenda.compiled(*agenda.batches),  # it times the host too, so the compilers must be done
    output:
        touch(f"{BUILD}/programs/{{name}}/{{key}}.done"),
    log:
        f"{BUILD}/logs/program/{{name}}-{{key}}.log",
    params:
        command=lambda wildcards: agenda.programs[wildcards.name],
    resources:
        gpu=1,
        turns=agenda.config.gpus,
    shell:
        "{ON_A_GPU} {params.command:q} 2>&1 | tee -- {log:q}"


rule aggregate:
    """Merges the outcomes into measurements.csv, which is no declared output: Snakemake would delete it first."""
    input:
        outcomes=agenda.runs(),
    output:
        REPORT,
    log:
        f"{BUILD}/logs/aggregate/{agenda.experiment}.log",
    params:
        results=agenda.results,
        version=versions.version_of(*versions.TABLES),
    priority: FIRST
    shell:
        "{STAGE:q} aggregate {CHANGE_SURVEY} -- {params.results:q} {input.outcomes:q} 2>&1 | tee -- {log:q}"
