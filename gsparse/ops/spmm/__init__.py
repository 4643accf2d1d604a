"""The product of a sparse matrix and a dense one. A new family of kernels is a folder and a line in `Spmm.families`."""
