# @package _global_
# Sparse matrices as a solver's loop meets them: warm caches, no dependent launch.
# Each is planned by a cost model that was trained without its group.
sweeps:
  collection: &collection
    suite: collection
    held_out: true
    precision: [fp32]
    columns: [1, 8, 32, 128]
    effort: [default, none]
    baselines: {cusparse: null, cusparse_default: null}

  collection_fp64:
    <<: *collection
    precision: [fp64]
    columns: [1]
    effort: [default]

  collection_fp16:
    <<: *collection
    precision: [fp16]
    effort: [default]
