"""Picks a few plans of which one is likely the best, though their estimates err.

Like plans err alike, so the lowest estimates alone would stake everything on one idea.
"""

from collections.abc import Sequence

import numpy as np

WORLDS = 512
FAMILY_ERROR, TRAIT_ERROR, OWN_ERROR = 0.25, 0.12, 0.04  # standard deviations of the logarithm of an estimate


def hedged(estimates: np.ndarray, traits: Sequence[dict[str, float]], families: Sequence[str], count: int) -> list[int]:
    """The lowest estimate, and then each time the plan that most lowers the best time, over many imagined errors."""
    generator = np.random.default_rng(0)
    logs = np.log(estimates)[:, None] + OWN_ERROR * generator.standard_normal((len(estimates), WORLDS))
    for family in dict.fromkeys(families):
        own = [index for index, each in enumerate(families) if each == family]
        table = np.array([list(traits[index].values()) for index in own])
        varied = table[:, np.ptp(table, axis=0) > 0]
        scores = np.tanh((varied - varied.mean(axis=0)) / varied.std(axis=0)) / np.sqrt(max(varied.shape[1], 1))
        logs[own] += TRAIT_ERROR * scores @ generator.standard_normal((varied.shape[1], WORLDS))
        logs[own] += FAMILY_ERROR * generator.standard_normal(WORLDS)

    by_estimate = np.argsort(estimates, kind="stable")
    logs, chosen = logs[by_estimate], [0]
    while len(chosen) < min(count, len(estimates)):
        best_with = np.minimum(logs, logs[chosen].min(axis=0)).mean(axis=1)
        best_with[chosen] = np.inf
        chosen.append(int(best_with.argmin()))
    return by_estimate[chosen].tolist()
