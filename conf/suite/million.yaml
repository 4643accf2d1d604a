# A million nonzeros.
generators:
  stencil27_34: {generator: stencil27, side: 34}
