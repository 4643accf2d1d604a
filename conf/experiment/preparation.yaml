# @package _global_
# The time and memory that gsparse.compile takes, as a matrix grows.
timeout: 180  # a whole measurement is one step
sweeps:
  growth: &growth
    suite: sizes
    precision: [fp32]
    columns: [8]
    dependent_launch: true  # as gsparse.compile has it
    preparation: [cold_compile]

  first_use:
    <<: *growth
    suite: million
    preparation: [first_compile]
