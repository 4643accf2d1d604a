# @package _global_
# Times conjugate gradients on the 27-point stencil, with CuPy's own matrix and with an operator.
defaults:
  - /study: solver

study:
  sides: [20, 50, 100]  # Each grid is a cube with so many points along a side.
