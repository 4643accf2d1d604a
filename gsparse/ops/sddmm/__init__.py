"""The product of two dense matrices, sampled at the entries of a sparse pattern."""
