"""Tensor cores for the dense fragments of any 16-bit matrix, and CUDA cores for the rest."""

from gsparse.kernels.family import Family
from gsparse.kernels.split.encoding import least_bytes
from gsparse.kernels.split.features import FEATURES
from gsparse.kernels.split.plan import SplitPlan
from gsparse.kernels.split.space import around, shortlist
from gsparse.kernels.split.terms import terms

SPLIT = Family(SplitPlan, ("split",), shortlist, terms, around=around, features=FEATURES, least_bytes=least_bytes)
