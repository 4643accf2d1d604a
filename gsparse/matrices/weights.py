"""Seeded stand-ins for the weights of a language model, for benchmarks."""

from types import ModuleType

import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.xp import Array
from gsparse.matrices.bounds import SEEDS, Between
from gsparse.matrices.csr import Csr
from gsparse.matrices.limits import MAX_DECLARED_SIDE, check_size
from gsparse.matrices.pruning import mask_of, sparsity_of

_SIDES = Between(0, MAX_DECLARED_SIDE)
_TYPICAL_MAGNITUDE = 0.02
_HEAD_ROWS = 64


def pruned_weights(
    rows: int, cols: int, pattern: str, sparsity: float, precision: Precision, seed: int = 0, xp: ModuleType = np
) -> Csr:
    """Weights made and pruned in the library `xp`. NumPy and CuPy draw different numbers from one seed."""
    rows, cols, seed = _SIDES.checked("rows", rows), _SIDES.checked("cols", cols), SEEDS.checked("seed", seed)
    check_size((rows, cols), round(rows * cols * (1 - sparsity_of(pattern, sparsity))))
    weights = dense_weights(rows, cols, seed, xp)
    return Csr.from_dense(precision.pack(weights), mask_of(weights, pattern, sparsity, seed), precision)


def dense_weights(rows: int, cols: int, seed: int = 0, xp: ModuleType = np) -> Array:
    """Normal float32 weights, with scales that differ by attention head, by row and by column.

    The scales' logarithms are bounded and lean towards a few faint rows, as those of trained layers do. Pruned to
    50% by magnitude, rows are then from about 5 to 75% full, and 64 x 64 tiles from about 30 to 62%.
    """
    random = np.random.default_rng([seed, 1])  # a stream apart from the one that a random mask draws from `seed`
    heads = 0.9 * (random.beta(4, 2, -(-rows // _HEAD_ROWS)) - 2 / 3)
    row_scales = np.exp(heads.repeat(_HEAD_ROWS)[:rows] + 1.6 * (random.beta(6, 2.5, rows) - 0.7))
    col_scales = np.exp(1.0 * (random.beta(4, 4, cols) - 0.5))
    weights = xp.random.default_rng(int(random.integers(2**63))).standard_normal((rows, cols), dtype=np.float32)
    weights *= xp.asarray(_TYPICAL_MAGNITUDE * row_scales[:, None], np.float32)
    weights *= xp.asarray(col_scales, np.float32)
    return weights
