# @package _global_
# Times the host's share of a call, the encoding of weights and the reading of a file. The calls on tensors need gsparse[torch].
defaults:
  - /study: overhead

study:
  repeats: 51  # The time of a call is the median of so many samples.
  entries: 5000000  # The Matrix Market file has so many.
