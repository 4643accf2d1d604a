"""Tensor cores for the dense fragments of any 16-bit matrix, and CUDA cores for the rest."""

from gsparse.ops.spmm.base import SpmmFamily, gathering_pays
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.ops.spmm.split.space import around, least_bytes, shortlist, terms
from gsparse.ops.spmm.split.strips import FEATURES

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
