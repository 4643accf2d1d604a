"""Tensor cores for the dense fragments of any 16-bit matrix, and CUDA cores for the rest."""

from gsparse.ops.spmm.family import SpmmFamily, gathering_pays
from gsparse.ops.spmm.split.encoding import least_bytes
from gsparse.ops.spmm.split.features import FEATURES
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.ops.spmm.split.space import around, shortlist
from gsparse.ops.spmm.split.terms import terms

SPLIT = SpmmFamily(
    "split",
    SplitPlan,
    ("split",),
    shortlist,
    terms,
    least_bytes,
    has_chance=gathering_pays,
    around=around,
    features=FEATURES,
)
