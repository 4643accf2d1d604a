"""Tensor cores for the dense fragments of any 16-bit matrix, and CUDA cores for the rest."""

from gsparse.ops.spmm.family import Family
from gsparse.ops.spmm.split.encoding import least_bytes
from gsparse.ops.spmm.split.features import FEATURES
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.ops.spmm.split.space import around, shortlist
from gsparse.ops.spmm.split.terms import terms

SPLIT = Family(SplitPlan, ("split",), shortlist, terms, around=around, features=FEATURES, least_bytes=least_bytes)
