"""These rules train the cost model on the survey's measurements. They need no GPU."""


rule describe:
    """Computes the features of one matrix for the cost model."""
    input:
        pattern=rules.fetch.output.pattern,
    output:
        summary=f"{BUILD}/features/{{version}}/{{key}}.json",
    log:
        f"{BUILD}/logs/describe/{{version}}/{{key}}.log",
    params:
        name=lambda wildcards: jobs.sources[wildcards.key].name,
    shell:
        "{NICE} {STAGE:q} describe -- {params.name:q} {input.pattern:q} {output.summary:q} > {log:q} 2>&1"


rule features:
    """Merges the features of all matrices into the results folder."""
    input:
        summaries=jobs.features(),
    output:
        features=update(FEATURES),
    shell:
        "{STAGE:q} features {CHANGE_SURVEY} -- {output.features:q} {input.summaries:q}"


rule train:
    """Fits a model to the survey, or to all of it but one group of matrices."""
    output:
        model=f"{BUILD}/models/{{key}}.json",
    log:
        f"{BUILD}/logs/train/{{key}}.log",
    params:
        survey=jobs.training,
        held_out=lambda wildcards: list(jobs.held_out[wildcards.key]),
    priority: URGENT + 2
    shell:
        "{STAGE:q} train -- {params.survey:q} {output.model:q} {params.held_out:q} > {log:q} 2>&1"


rule models:
    """Trains the models that an experiment needs, so that no GPU waits for them later."""
    input:
        jobs.models(*jobs.batches),


rule ship:
    """Replaces the package's own model, which is no declared output: Snakemake would delete it first."""
    input:
        model=lambda wildcards: jobs.model_without(),
    shell:
        "{STAGE:q} ship -- {input.model:q}"
