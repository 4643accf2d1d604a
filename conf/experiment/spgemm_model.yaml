# @package _global_
# Times each kernel of SpGEMM alone, and fits the cost model's weights to this GPU, in spgemm_model.json.
defaults:
  - /study: spgemm_model

study:
  matrices: ???  # Each is a file or a SuiteSparse name.
  ship: false  # With true, the weights also replace those of the package.
