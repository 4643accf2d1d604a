# @package _global_
# The full evaluation: the collection with full searches, preparation, and the weights with more shapes, sparsities
# and patterns. The cost models come from the committed survey.
defaults:
  - collection
  - weights
  - preparation
  - _self_

sweeps:
  collection: {effort: [default, none, full]}

  magnitude: &unstructured
    suite: weights_large
    sparsity: [0.5, 0.6, 0.7, 0.8, 0.9]
  random: *unstructured
  random_bf16: *unstructured
  two_of_four: {suite: weights_large}
  two_of_four_bf16: {suite: weights_large}

  blocks:
    <<: *unstructured
    layout: column
    cold: true
    dependent_launch: true
    encode_at: 16
    precision: [fp16]
    patterns: [block_4x4, block_8x8]
    columns: [1, 8, 16, 32, 64]
    baselines: {cublas: null, cusparse_blocked_ell: null}
