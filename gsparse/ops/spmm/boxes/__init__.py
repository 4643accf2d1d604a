"""CUDA-core kernels for any matrix. The nonzeros form one stream, cut into boxes for blocks, warps and threads."""

from gsparse.ops.spmm.boxes.encoding import least_bytes
from gsparse.ops.spmm.boxes.features import FEATURES
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.boxes.space import STRATEGIES, around, landmarks, shortlist
from gsparse.ops.spmm.boxes.terms import terms
from gsparse.ops.spmm.family import Family

BOXES = Family(
    BoxesPlan,
    STRATEGIES,
    shortlist,
    terms,
    landmarks=landmarks,
    around=around,
    features=FEATURES,
    least_bytes=least_bytes,
)
