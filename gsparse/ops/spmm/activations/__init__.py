"""Kernels for dense weights and sparse activations. They read only the columns of A whose rows of B matter."""

from gsparse.ops.spmm.activations.plan import NAME, ActivationsPlan, has_threshold, least_bytes, shortlist, terms
from gsparse.ops.spmm.base import SpmmFamily

ACTIVATIONS = SpmmFamily(
    NAME,
    ActivationsPlan,
    (NAME,),
    shortlist,
    terms,
    least_bytes,
    has_chance=has_threshold,
    ranks_itself=True,
    stores_zeros=True,
)
