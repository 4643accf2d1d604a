# The settings of the workflow. gsparse/evaluation/experiments/schema.py describes each key.
defaults:
  - workflow_schema
  - _self_
  - experiment: default
  - suite: null
  - precision: null
  - strategy: null
  - plan: null
  - device: auto

results: results/local
build: build
timeout: 60
skip_measured: false

# In TB/s, measured with a kernel that only reads.
read_bandwidth:
  NVIDIA H100 80GB HBM3: 3.07
