# @package _global_
# Times many plans on many matrices. The cost model learns from all of them, and the full searches are the
# reference for the planner's accuracy and for the ablation.
sweeps:
  full:
    suite: collection
    precision: [fp32]
    columns: &widths [1, 8, 32, 128]
    effort: [full]

  training: &sample
    suite: training
    precision: [fp32]
    columns: *widths
    effort: [sample]

  training_fp16: &fp16
    <<: *sample
    precision: [fp16]
    widths_each: 2

  training_fp64: &fp64
    <<: *sample
    precision: [fp64]
    columns: [1]

  collection_fp16: {<<: *fp16, suite: collection}
  collection_fp64: {<<: *fp64, suite: collection}
