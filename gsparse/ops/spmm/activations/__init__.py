"""Kernels for dense weights and sparse activations. They read only the columns of A whose rows of B matter."""

from gsparse.ops.spmm.activations.plan import NAME, ActivationsPlan
from gsparse.ops.spmm.activations.space import least_bytes, shortlist, terms
from gsparse.ops.spmm.family import Family

ACTIVATIONS = Family(ActivationsPlan, (NAME,), shortlist, terms, least_bytes=least_bytes, ranks_itself=True)
