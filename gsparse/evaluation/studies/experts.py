"""Times held-out routing through caches of experts of several sizes, under each policy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.core.files import expand_user
from gsparse.evaluation.provenance import PIPELINE
from gsparse.evaluation.studies.generation import CachePositions, static_attention
from gsparse.evaluation.studies.profiling import WARM_UP_STEPS, capture_graph, time_steps
from gsparse.evaluation.studies.routing import Traces, read_traces
from gsparse.evaluation.studies.running import Row, Run
from gsparse.evaluation.studies.schema import EXPERT_FORMS, ExpertsStudy
from gsparse.ops.experts.directory import Policy, default_predictor, fit_predictor
from gsparse.torch import ExpertCache
from gsparse.torch.bridge import parse_place
from gsparse.torch.experts.finding import PROJECTIONS, find_expert_layers
from gsparse.torch.huggingface import import_transformers

SIZES = (0.375, 0.5, 0.75)  # The caches hold these shares of the dense experts' bytes.
CONTEXT = 256  # Attention reads so many tokens, and then a new text begins.
WARM_TOKENS = 32  # So many untimed tokens fill the cache.
REFERENCE_TOKENS = 32
TOLERANCE = 0.01


def measure(study: ExpertsStudy, run: Run) -> Iterator[Row]:
    traces = read_traces(expand_user(study.routing) if study.routing else PIPELINE / "results" / "cpu" / "routing.npz")
    chosen = join_held_out(traces, study.tokens)
    forms = [form for form in study.forms if not all(run.has(form, *case) for case in _list_cases(form))]
    if not forms:
        return
    replay, policies = Replay(chosen, study.architecture, parse_place(run.device)), build_policies(traces, chosen)
    reference, timed = replay.compute_reference(), len(chosen) - WARM_TOKENS
    for form in forms:
        cache = ExpertCache(replay.model, 1, **EXPERT_FORMS[form])
        one_layer, first = replay.choices.shape[2] * sum(store.nbytes for store in cache._stores), None
        largest, *others = _list_cases(form)
        # The largest cache always runs, since the others must repeat its logits.
        for size, policy in [largest, *(case for case in others if not run.has(form, *case))]:
            cache.resize(size or one_layer)
            cache._policy = policies[policy]
            logits, seconds, (hits, misses, moved) = replay.run()
            first = logits if first is None else first
            error = _relative_error(logits[: len(reference)], reference)
            verified = error < TOLERANCE and torch.equal(logits, first)
            yield {
                "experts": form,
                "cache": size,
                "policy": policy,
                "slots": cache._count,
                "tokens": timed,
                "hit_rate": round(hits / (hits + misses), 4),
                "bytes_per_token": moved // timed,
                "us_per_token": round(1e6 * seconds / timed, 1) if verified else None,
                "error": round(error, 5),
                "verified": verified,
            }
        replay.remove_cache()


def join_held_out(traces: Traces, tokens: int) -> np.ndarray:
    """Return the choices to replay: those that warm the cache, and then the start of each held-out text."""
    if not len(traces.held_out) or traces.chosen.shape[1] < max(tokens, WARM_TOKENS):
        raise InputError(f"the traces need three texts or more, of at least {max(tokens, WARM_TOKENS)} tokens")
    return np.concatenate([traces.for_fitting[0, :WARM_TOKENS], *traces.held_out[:, :tokens]])


def build_policies(traces: Traces, chosen: np.ndarray) -> dict[str, Policy]:
    return {
        "lru": Policy("lru"),
        "predictor": Policy.from_predictor(fit_predictor(np.concatenate(list(traces.for_fitting)))),
        "oracle": Policy.oracle(chosen),
        "frequency": Policy.from_predictor(default_predictor(*chosen.shape[1:])),
        "on_demand": Policy("lru"),  # Its cache has room for just one layer's choices, so that nothing is kept.
    }


def _list_cases(form: str) -> list[tuple[float, str]]:
    """Return the cache sizes and policies to measure for one form of the experts, with the largest cache first."""
    if form != "dense":
        return [(size, "predictor") for size in reversed(SIZES)]
    compared = [(size, name) for name in ("lru", "predictor", "oracle", "frequency") for size in SIZES]
    return [(1, "lru"), *compared, (0, "on_demand")]


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any token's logits, in the Euclidean norm."""
    return float(((logits.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())


class Replay:
    """Runs whole decoder steps of a model with seeded weights, whose layers are made to choose the recorded experts.

    `chosen` has the shape (tokens, layers, experts). The routers run, and give their weights to the recorded experts.
    """

    def __init__(self, chosen: np.ndarray, shapes: dict[str, Any], device: torch.device) -> None:
        tokens, layers, experts = chosen.shape
        self.choices = torch.from_numpy(chosen.nonzero()[2].reshape(tokens, layers, -1)).to(device)
        numbers = {
            "num_hidden_layers": layers,
            "num_local_experts": experts,
            "num_experts_per_tok": self.choices.shape[2],
        }
        config = import_transformers().GraniteMoeConfig(**shapes, **numbers, experts_implementation="eager")
        torch.manual_seed(0)
        with device:
            self.model = import_transformers().AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
            self.tokens = torch.randint(config.vocab_size, (tokens, 1))
        self.originals, self.device = find_expert_layers(self.model.requires_grad_(False)), device
        for layer in self.originals.values():
            for key in PROJECTIONS:
                _fill_weights(getattr(layer, key))

    @torch.no_grad()
    def compute_reference(self) -> Tensor:
        """Return the first tokens' logits, from one pass through transformers' own layers."""
        with self._force_routing(self.choices[:REFERENCE_TOKENS].transpose(0, 1)):
            return self.model(self.tokens[:REFERENCE_TOKENS].T, use_cache=False).logits[0]

    @torch.no_grad()
    def run(self) -> tuple[Tensor, float, tuple[int, ...]]:
        """Return all logits, and the seconds and the cache's statistics after the warm-up. A step is one CUDA graph."""
        model, positions, count = self.model, CachePositions(CONTEXT), len(self.tokens)
        with self.device:
            now, window = torch.zeros(1, dtype=torch.int64), torch.arange(CONTEXT)
            logits = torch.full((count, model.config.vocab_size), torch.nan, dtype=model.dtype)
        choices = torch.empty_like(self.choices[:1])

        def step() -> None:
            torch.index_select(self.choices, 0, now, out=choices)
            positions.current = now % CONTEXT
            mask = torch.zeros_like(window, dtype=model.dtype).masked_fill_(window > positions.current, -torch.inf)
            settings = {"attention_mask": mask[None, None, None], "position_ids": positions.current[None]}
            logits.index_copy_(0, now, model(self.tokens.index_select(0, now), **settings, use_cache=False).logits[0])
            now.add_(1)

        with static_attention(model, positions), self._force_routing(choices.transpose(0, 1)):
            replay = capture_graph(step, self.device)
            for _ in range(WARM_TOKENS - WARM_UP_STEPS):
                replay()
            before = model.expert_cache.statistics()
            seconds = time_steps(replay, self.device, count - WARM_TOKENS)
        return logits, seconds, tuple(np.subtract(model.expert_cache.statistics(), before).tolist())

    def remove_cache(self) -> None:
        for name, layer in self.originals.items():
            self.model.set_submodule(name, layer)
        del self.model.expert_cache

    @contextmanager
    def _force_routing(self, choices: Tensor) -> Iterator[None]:
        """Make the layers use these experts, whose indices have the shape (layers, tokens, experts per token)."""

        def force(chosen: Tensor, layer: nn.Module, args: tuple) -> tuple:
            return args[0], chosen, args[2]

        with ExitStack() as undo:
            for name, chosen in zip(self.originals, choices, strict=True):
                undo.enter_context(self.model.get_submodule(name).register_forward_pre_hook(partial(force, chosen)))
            yield


def _fill_weights(weights: Tensor) -> None:
    """Fill in values that 2:4 pruning and int4 leave unchanged, so that one reference serves all forms of the experts.

    They are large enough for the experts to dominate the logits.
    """
    fours = weights.view(-1, 4)
    kept = torch.rand_like(fours, dtype=torch.float32).argsort(1) < 2
    sizes = torch.randint_like(fours, 1, 8)
    sizes.view(-1, 32)[:, :4] = 7  # The largest value of a group sets its scale.
    fours.copy_(kept * sizes * (torch.randint_like(fours, 2) * 2 - 1) / 64)
