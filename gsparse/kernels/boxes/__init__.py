"""CUDA-core kernels for any matrix. The nonzeros form one stream, cut into boxes for blocks, warps and threads."""

from gsparse.kernels.boxes.encoding import least_bytes
from gsparse.kernels.boxes.features import FEATURES
from gsparse.kernels.boxes.plan import BoxesPlan
from gsparse.kernels.boxes.space import STRATEGIES, around, landmarks, shortlist
from gsparse.kernels.boxes.terms import terms
from gsparse.kernels.family import Family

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
