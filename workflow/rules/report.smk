"""These rules end an experiment that includes others. They run each time, since other runs may have added rows."""


use rule aggregate as merge with:
    output:
        temp(touch(MERGED)),


rule report:
    """Writes the paper's tables and figures, and the reports that hold all tables."""
    input:
        rules.merge.output,
        jobs.study_marks(),
    output:
        touch(REPORTED),
    params:
        results=jobs.results,
    shell:
        "{STAGE:q} tables -- {params.results:q}"
