# The settings of the `gsparse` command.
defaults:
  - cli_schema
  - command
  - precision: fp32
  - strategy: auto
  - plan: null
  - device: auto
  - _self_

hydra:
  help:
    template: |
      gsparse generates, compiles and tunes a CUDA kernel for one sparse matrix.

        gsparse matrix=FILE columns=8 precision=fp16
        gsparse -m matrix=Group/Name columns=8,32 strategy=auto,warp_total
        gsparse matrix=FILE effort=none explain=true
        gsparse matrix=FILE plan='{thread: nonzeros(8) BITMAP, warp: SEGMENT}'

      matrix          a file, or a SuiteSparse name as Group/Name
      columns         the width of B (default: 8)
      precision       fp16, bf16, fp32 (default) or fp64
      effort          none: the cost model's pick; default: the fastest of its top few; full: a wide search
      deterministic   true keeps to plans that repeat bit for bit
      explain         true prints the matrix's features, the ranked plans and the terms behind each estimate
      strategy        auto (default), a name from gsparse.strategies(), or `named` for auto and the seven fixed ones
      plan            a plan of your own, in place of auto: a YAML file, {KEY: VALUE, ...}, or an example:
                      segments, short_and_long or tensor_cores. plan.KEY=VALUE sets one key
      device          auto (default), cuda, cuda:N or emulator
      layout          how B and C lie in memory: row (default) or column

      A plan gives a block, a warp or a thread its box of nonzeros, and says how their sums meet:

        partitions    rows(r), runs(c), nonzeros(z), balanced(z), merge_path(w)
        reductions    TOTAL, BITMAP, SEGMENT

      -m runs every combination of the comma-separated values and gathers one table.
