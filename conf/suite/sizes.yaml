# One kind of matrix at 10^6, 10^7 and 10^8 nonzeros.
generators:
  stencil27_34: {generator: stencil27, side: 34}
  stencil27_73: {generator: stencil27, side: 73}
  stencil27_156: {generator: stencil27, side: 156}
