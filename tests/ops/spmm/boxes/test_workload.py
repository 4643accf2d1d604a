"""The workload that is estimated from a histogram is close to what the encoder lays out."""

from dataclasses import replace

import numpy as np
import pytest

from gsparse.core.precision import FP32
from gsparse.matrices.convert import to_csr
from gsparse.matrices.features import length_features
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes.parts import Cut, Part
from gsparse.ops.spmm.boxes.plan import NAMED, BoxesPlan
from gsparse.ops.spmm.boxes.workload import workloads
from tests.matrix_cases import with_row_lengths
from tests.planning import planner_for
from tests.tuning.scripted import H100

MATRIX = to_csr(with_row_lengths(np.random.default_rng(0).lognormal(2.5, 0.9, 6000).astype(int), 2000), FP32)
PARTS = [
    *((part,) for part in NAMED.values()),
    (Part((Cut("thread", "rows", 1),)),),
    (Part((Cut("thread", "rows", 1),), longest=16), Part((Cut("warp", "rows", 2),), sort=True)),
    (Part((Cut("thread", "rows", 1),), until=2000), Part((Cut("warp", "rows", 1),))),
    (Part((Cut("thread", "merge_path", 16),), join="block"),),
    (Part((Cut("block", "balanced", 2048),)),),
    (Part((Cut("warp", "nonzeros", 256),)),),
    (Part((Cut("block", "rows", 64), Cut("thread", "nonzeros", 8))),),
]


@pytest.mark.parametrize("parts", PARTS, ids=range(len(PARTS)))
@pytest.mark.parametrize("lanes", [1, 8])
def test_blocks_and_bytes_are_close_to_the_encodings(parts, lanes):
    plan = BoxesPlan("banded", parts, lanes, 1)
    encoding = plan.encoder(MATRIX)(MATRIX.values)
    blocks = sum(work.blocks for _, work in workloads(plan, length_features(MATRIX.row_lengths)))
    assert blocks == pytest.approx(sum(section.blocks for section in encoding.sections), rel=0.1, abs=1)
    nbytes = MATRIX.nnz * 2 ** planner_for(MATRIX, Problem(lanes), H100).terms(plan).traits["log bytes per nonzero"]
    assert nbytes == pytest.approx(encoding.data.nbytes, rel=0.25)


def test_growth_makes_warps_even_only_within_its_cap():
    lengths, plan = length_features(np.array([4] * 3200 + [8] * 3200)), BoxesPlan("banded", PARTS[0], 1, 1)
    tight, loose = (next(workloads(replace(plan, growth=growth), lengths))[1] for growth in (1.2, 1.5))
    assert (tight.even, tight.steps, loose.even, loose.steps) == (False, 1.5, True, 2)
