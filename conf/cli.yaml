# The settings of the `gsparse` command.
defaults:
  - cli_schema
  - command
  - precision: null
  - strategy: auto
  - plan: null
  - device: auto
  - _self_

hydra:
  help:
    template: |
      gsparse generates, compiles and tunes a CUDA kernel for one sparse matrix.

        gsparse matrix=FILE columns=8 precision=fp16
        gsparse -m matrix=Group/Name columns=8,32 strategy=auto,warp_total table=sweep.csv
        gsparse matrix=FILE operator=spgemm
        gsparse matrix=FILE effort=none explain=true
        gsparse matrix=FILE plan='{thread: nonzeros(8) BITMAP, warp: SEGMENT}'

      matrix          a file, or a SuiteSparse name as Group/Name
      operator        spmm (default): A times a dense B; spmv: times a vector; spgemm: A A, or A A^T if A is not square;
                      sddmm: L R^T at the entries of A; or an operation that another package registers
      columns         the width of B in spmm, or of L and R in sddmm (default: 8)
      precision       fp16, bf16, fp32, fp64, complex64 or complex128 (default: fp32, and fp16 with quantize)
      quantize        int8 or int4 rounds A to integers with group scales; int4-g32 sets the group's size;
                      fp8 rounds A to e4m3 with a scale for each row, and fp8-dynamic rounds B too
      effort          none: the cost model's pick; default: the fastest of its top few; full: a wide search
      deterministic   true keeps to plans that repeat bit for bit
      explain         true prints the matrix's features, the ranked plans and the terms behind each estimate
      strategy        auto (default), a name from gsparse.strategies(), or `named` for auto and the seven fixed ones
      plan            a plan of your own, in place of auto: a YAML file, {KEY: VALUE, ...}, or an example:
                      segments, short_and_long or tensor_cores. plan.KEY=VALUE sets one key
      device          auto (default), cuda, cuda:N or emulator
      layout          how B and C lie in memory: row (default) or column
      refine.endpoint the URL of an OpenAI-compatible server, whose refine.model then tries to beat the tuned kernel.
                      Its budget: refine.rounds, refine.tokens, refine.seconds. A key comes from GSPARSE_API_KEY
      export          a new folder, for a program that builds with nvcc alone and runs the kernel without Python
      table           files to save the table of results in, such as sweep.csv,sweep.md,sweep.tex

      A plan gives a block, a warp or a thread its box of nonzeros, and says how their sums meet:

        partitions    rows(r), runs(c), nonzeros(z), balanced(z), merge_path(w)
        reductions    TOTAL, BITMAP, SEGMENT

      -m runs every combination of the comma-separated values and gathers one table.

      gsparse-doctor reports what this machine has and lacks. gsparse-workflow, gsparse-prune and gsparse-generate
      each have a --help of their own.
