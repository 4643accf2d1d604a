"""CUDA-core kernels for any matrix. The nonzeros form one stream, cut into boxes for blocks, warps and threads."""

from gsparse.ops.spmm.base import SpmmFamily, gathering_pays
from gsparse.ops.spmm.boxes.bundles import FEATURES
from gsparse.ops.spmm.boxes.encoding import least_bytes
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.boxes.space import STRATEGIES, around, reference_plans, shortlist
from gsparse.ops.spmm.boxes.terms import terms

BOXES = SpmmFamily(
    "boxes",
    BoxesPlan,
    STRATEGIES,
    shortlist,
    terms,
    least_bytes,
    has_chance=gathering_pays,
    references=reference_plans,
    around=around,
    features=FEATURES,
)
