"""The cost model, from the survey's measurements. None of this needs a GPU."""


rule describe:
    """Sums up one matrix's pattern for the cost model."""
    input:
        pattern=rules.fetch.output.pattern,
    output:
        summary=f"{BUILD}/features/{{version}}/{{key}}.json",
    log:
        f"{BUILD}/logs/describe/{{version}}/{{key}}.log",
    params:
        name=lambda wildcards: agenda.sources[wildcards.key].name,
    shell:
        "{ASIDE} {STAGE:q} describe -- {params.name:q} {input.pattern:q} {output.summary:q} > {log:q} 2>&1"


rule features:
    """Merges those summaries into the results folder."""
    input:
        summaries=agenda.features(),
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
        survey=agenda.training,
        held_out=lambda wildcards: list(agenda.held_out[wildcards.key]),
    priority: FIRST + 2
    shell:
        "{STAGE:q} train -- {params.survey:q} {output.model:q} {params.held_out:q} > {log:q} 2>&1"


rule models:
    """Trains the models that an experiment needs, so that no GPU waits for them later."""
    input:
        agenda.models(*agenda.batches),


rule ship:
    """Replaces the package's own model, which is no declared output: Snakemake would delete it first."""
    input:
        model=lambda wildcards: agenda.model_without(),
    shell:
        "{STAGE:q} ship -- {input.model:q}"
