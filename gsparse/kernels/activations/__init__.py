"""Kernels for dense weights and sparse activations. They read only the columns of A whose rows of B matter."""

from gsparse.kernels.activations.plan import NAME, ActivationsPlan
from gsparse.kernels.activations.space import least_bytes, shortlist, terms
from gsparse.kernels.family import Family

ACTIVATIONS = Family(ActivationsPlan, (NAME,), shortlist, terms, least_bytes=least_bytes, ranks_itself=True)
