"""Gives a prepared product of two sparse matrices its kept winner."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np

from gsparse.core.precision import Precision
from gsparse.matrices.csr import Csr
from gsparse.ops.spgemm.multiplier import Multiplier, kernels_of
from gsparse.ops.spgemm.phases import Analysis
from gsparse.ops.spgemm.plan import SpgemmPlan
from gsparse.refine import kept
from gsparse.refine.plan import ALIGNMENT
from gsparse.refine.rewriting import Candidate, digest_of, rewriting
from gsparse.runtime.arrays import Compressed
from gsparse.runtime.device import Device, Hardware
from gsparse.tuning.planner import EFFORTS


def pattern_of(matrix: Compressed, to_host: Callable[[Any], np.ndarray], precision: Precision) -> Csr:
    offsets, columns = to_host(matrix.offsets).astype(np.int64), to_host(matrix.columns).astype(np.int32)
    rows, cols = map(int, matrix.shape)
    return Csr((rows, cols), offsets, columns, np.ones(len(columns), precision.dtype), precision)


def key_of(a: Csr, b: Csr, hardware: Hardware, effort: str) -> str:
    return _prefix(a.nnz, b.nnz) + digest_of(kept.scope_of(hardware, a, b) + effort)[:32]


def recall(multiplier: Multiplier, a: Compressed, b: Compressed, effort: str) -> Candidate | None:
    """Patterns are copied to the host and hashed only if a winner has operands of their sizes."""
    hardware = multiplier.device.hardware
    if hardware.emulated or effort not in EFFORTS or not kept.has_winner(_prefix(len(a.columns), len(b.columns))):
        return None
    left, right = (pattern_of(each, multiplier.memory.to_host, multiplier.precision) for each in (a, b))
    return kept.newest(
        lambda each: key_of(left, right, hardware, each), effort, partial(msgspec.convert, type=SpgemmPlan)
    )


def on_device(analysis: Analysis, device: Device) -> Analysis:
    """The same analysis, whose launches go through another view of its device."""
    kernels, other = analysis.kernels, copy.copy(analysis)
    other.kernels = kernels_of(device, kernels.plan, kernels.precision, kernels.index)
    return other


def refined(analysis: Analysis, winner: Candidate | None) -> Analysis:
    return cast(Analysis, _RefinedAnalysis(analysis, winner)) if winner and winner.rewrites else analysis


class _RefinedAnalysis:
    """A model's kernels serve only values that are aligned as the judge's were."""

    def __init__(self, own: Analysis, winner: Candidate) -> None:
        self._own, self._refined = own, on_device(own, rewriting(own.kernels.device, winner.rewrites))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def fill_again(self, *arrays: Any) -> Any:
        is_aligned = not any(self._own.memory.address(each) % ALIGNMENT for each in arrays)
        return (self._refined if is_aligned else self._own).fill_again(*arrays)


def _prefix(a_entries: int, b_entries: int) -> str:
    return f"{a_entries}x{b_entries}-"
