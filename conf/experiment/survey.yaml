# @package _global_
# Times many plans on many matrices. The cost model learns from all of them, and the full searches are the
# reference for the planner's accuracy and for the ablation. A run that is cut short lacks the last sweeps.
sweeps:
  full:
    suite: collection
    precision: [fp32]
    columns: &widths [1, 8, 32, 128]
    effort: [full]

  collection_fp16: &fp16
    suite: collection
    precision: [fp16]
    columns: *widths
    widths_each: 2
    effort: [sample]

  training_fp16: {<<: *fp16, suite: training}

  training_fp64: &fp64
    suite: training
    precision: [fp64]
    columns: [1]
    effort: [sample]

  training_fp32:
    suite: training
    precision: [fp32]
    columns: *widths
    effort: [sample]

  collection_fp64: {<<: *fp64, suite: collection}
