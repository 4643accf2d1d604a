# Snakemake reads this by itself. Every write of the workflow is atomic and results merge under their own lock,
# so a run that was killed can simply be started again.
nolock: true
rerun-incomplete: true
# The GPU's job goes on even if one beside it fails. The greedy scheduler is quick, and needs no solver.
keep-going: true
scheduler: greedy
