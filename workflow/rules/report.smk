"""The end of an experiment that includes others. These run each time, since other runs may have added rows."""


use rule aggregate as merge with:
    output:
        temp(touch(MERGED)),


rule report:
    """Writes the paper's tables and figures, and the reports that hold all tables."""
    input:
        rules.merge.output,
        agenda.program_marks().values(),
    output:
        touch(REPORTED),
    params:
        results=agenda.results,
    shell:
        "{STAGE:q} tables -- {params.results:q}"
