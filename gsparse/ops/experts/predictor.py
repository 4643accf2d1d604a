"""Two linear models for each layer, which say how likely each of its experts is to be chosen.

Their inputs are, row by row: the latest choices of that layer, those of the layer before, the expert's own running
average, and 1. KEEP is asked when a layer has chosen, and looks a few tokens ahead. GUESS is asked one layer early.
"""

import numpy as np
from scipy.signal import lfilter

KEEP, GUESS = 0, 1
AVERAGED_TOKENS = 16
DISCOUNT = 0.5  # KEEP weights each further token by this factor.
RIDGE = 20.0


def shape_for(layers: int, experts: int) -> tuple[int, int, int, int]:
    """Return the shape of the predictor's weights: layers x models x inputs x experts."""
    return layers, 2, 2 * experts + 2, experts


def unfitted(layers: int, experts: int) -> np.ndarray:
    """Return predictor weights that keep what was chosen most often of late, and never prefetch."""
    weights = np.zeros(shape_for(layers, experts), np.float32)
    weights[:, KEEP, -2] = 1
    return weights


def fitted(chosen: np.ndarray) -> np.ndarray:
    """Fit the predictor's weights to the choices for consecutive tokens: bool, tokens x layers x experts."""
    _, layers, experts = chosen.shape
    weights = np.empty(shape_for(layers, experts), np.float32)
    for layer in range(layers):
        own = chosen[:, layer].astype(np.float64)
        before = chosen[:, layer - 1] if layer else np.roll(chosen[:, -1], 1, axis=0)
        average, ahead = _moving_average(own, 1 / AVERAGED_TOKENS), _moving_average(own[::-1], 1 - DISCOUNT)[::-1]
        weights[layer, KEEP] = _regression(np.hstack([own, before])[:-1], average[:-1], ahead[1:])
        weights[layer, GUESS] = _regression(np.hstack([own[:-1], before[1:]]), average[:-1], own[1:])
    return weights


def _moving_average(series: np.ndarray, rate: float) -> np.ndarray:
    return lfilter([rate], [1, rate - 1], series, axis=0)


def _regression(choices: np.ndarray, average: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Fit a ridge regression in which all experts share the weight of their average."""
    inputs = np.hstack([choices, np.ones((len(choices), 1))])
    gram = inputs.T @ inputs + np.diag([RIDGE] * choices.shape[1] + [0])
    for_average, for_wanted = (np.linalg.solve(gram, inputs.T @ each) for each in (average, wanted))
    # What the choices leave unexplained decides that weight. With little data it stays near 1, as if unfitted.
    residuals = average - inputs @ for_average
    slope = ((residuals * wanted).sum() + 1) / ((residuals * average).sum() + 1)
    rest = for_wanted - slope * for_average
    return np.insert(rest, -1, slope, axis=0)
