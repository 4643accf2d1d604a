# Use this with `snakemake --profile profiles/slurm`, as docs/evaluation/reproduce.md explains.
# It adds to profiles/default, and needs gsparse[slurm].
executor: slurm
jobs: 32
local-cores: 4
latency-wait: 60
# Unlike sacct, this needs no accounting database.
slurm-status-command: squeue

default-resources:
  runtime: 30
  mem_mb: 4000
set-resources:
  run: {runtime: 120, mem_mb: 64000, cpus_per_gpu: 8}
  study: {runtime: 120, mem_mb: 64000, cpus_per_gpu: 8}

# A batch's kernels take seconds, so those of several batches share a Slurm job.
groups:
  generate: kernels
  compile: kernels
group-components:
  kernels: 16
