"""Times held-out routing through caches of several sizes, under each policy."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsparse.core.errors import InputError
from gsparse.evaluation.models import timing
from gsparse.evaluation.models.experts.replay import GRANITE, WARM_TOKENS, Replay
from gsparse.evaluation.models.experts.traces import Traces
from gsparse.ops.experts import predictor
from gsparse.ops.experts.directory import Policy
from gsparse.torch import ExpertCache

KEY = ("gpu", "experts", "cache", "policy")
SIZES = (0.375, 0.5, 0.75)  # as shares of the dense experts' bytes
TOKENS = 32  # from the start of each held-out text
FORMS: dict[str, dict[str, Any]] = {
    "dense": {},
    "2:4": {"sparsity": "2:4"},
    "2:4 int4": {"sparsity": "2:4", "quantize": "int4"},
}
USUAL_FORMS = ("dense", "2:4")  # in int4, all experts fit even the smallest cache
TOLERANCE = 0.01


def replayed(traces: Traces, tokens: int) -> np.ndarray:
    """The held-out texts end to end, after tokens that warm the cache: tokens x layers x experts."""
    if not len(traces.held_out) or traces.chosen.shape[1] < max(tokens, WARM_TOKENS):
        raise InputError(f"the traces need three texts or more, of at least {max(tokens, WARM_TOKENS)} tokens")
    return np.concatenate([traces.for_fitting[0, :WARM_TOKENS], *traces.held_out[:, :tokens]])


def policies(traces: Traces, chosen: np.ndarray) -> dict[str, Policy]:
    return {
        "lru": Policy("lru"),
        "predictor": Policy.predicting(predictor.fitted(np.concatenate(list(traces.for_fitting)))),
        "oracle": Policy.knowing(chosen),
        "frequency": Policy.predicting(predictor.unfitted(*chosen.shape[1:])),
        "on_demand": Policy("lru"),  # with room for just one layer's choices, so that nothing is kept
    }


def rows(
    traces: Traces, forms: Sequence[str], tokens: int, place: torch.device, shapes: dict[str, Any] = GRANITE
) -> Iterator[dict[str, Any]]:
    chosen = replayed(traces, tokens)
    replay, contenders = Replay(chosen, shapes, place), policies(traces, chosen)
    reference, timed = replay.reference(), len(chosen) - WARM_TOKENS
    for form in forms:
        cache = ExpertCache(replay.model, 1, **FORMS[form])
        one_layer, first = replay.choices.shape[2] * sum(store.nbytes for store in cache._stores), None
        for size, name in _cases(form):
            cache.resize(size or one_layer)
            cache._policy = contenders[name]
            logits, seconds, (hits, misses, moved) = replay.run()
            first = logits if first is None else first
            error = _error(logits[: len(reference)], reference)
            verified = error < TOLERANCE and torch.equal(logits, first)
            yield {
                "gpu": timing.name_of(place),
                "experts": form,
                "cache": size,
                "policy": name,
                "slots": cache._count,
                "tokens": timed,
                "hit_rate": round(hits / (hits + misses), 4),
                "bytes_per_token": moved // timed,
                "us_per_token": round(1e6 * seconds / timed, 1) if verified else None,
                "error": round(error, 5),
                "verified": verified,
            }
        replay.uncache()


def _cases(form: str) -> list[tuple[float, str]]:
    """The first has the most room, and the others must repeat its logits."""
    if form != "dense":
        return [(size, "predictor") for size in reversed(SIZES)]
    compared = [(size, name) for name in ("lru", "predictor", "oracle", "frequency") for size in SIZES]
    return [(1, "lru"), *compared, (0, "on_demand")]


def _error(logits: Tensor, expected: Tensor) -> float:
    """The worst token's, by length."""
    return float(((logits.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())
