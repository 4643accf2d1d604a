"""Times decoding with full-size architectures and seeded random weights, both dense and converted."""

import time
import traceback
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gsparse.core.errors import Error
from gsparse.core.precision import precision_named
from gsparse.evaluation.studies.generation import compute_logits, dense_projections_merged, generate
from gsparse.evaluation.studies.perplexity import parse_sparsity
from gsparse.evaluation.studies.profiling import release_memory, weight_bytes
from gsparse.evaluation.studies.running import OUT_OF_MEMORY, VERIFIED, WRONG, Row, Run
from gsparse.evaluation.studies.schema import DecodeStudy
from gsparse.torch import bridge, prune, sparsify
from gsparse.torch.huggingface import import_transformers
from gsparse.torch.pruning import parse_schedule

CONTENDERS = ("dense", "gsparse")
_MEASURES = ("tokens_per_s", "ttft_ms", "weight_bytes", "peak_bytes", "status", "error")
_CONVERSION = ("converted_layers", "converted_share", "convert_s")
# The driver, cuBLAS, the compiler and the tuner each raise their own error for a lack of memory.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "_ALLOC_FAILED")
# This is relative to the norm of the logits. Rounding differs between kernels, and random blocks amplify it.
_TOLERANCE = 0.05


def measure(study: DecodeStudy, run: Run) -> Iterator[Row]:
    for sparsity in study.sparsities:
        parse_schedule(parse_sparsity(sparsity))
    device, precision = bridge.parse_place(run.device), str(_dtype(study)).removeprefix("torch.")
    settings = {"weights": "seeded random", "prompt": study.prompt, "output": study.tokens, "precision": precision}
    for name, sparsity in product(study.models, study.sparsities):
        missing = {
            contender: [batch for batch in study.batches if not run.has(name, batch, sparsity, contender)]
            for contender in CONTENDERS
        }
        if any(missing.values()):
            release_memory(device)
            for contender, batch, measured in _measure_model(study, name, sparsity, missing, device):
                key = {"model": name, "batch": batch, "sparsity": sparsity, "contender": contender}
                yield key | dict.fromkeys(_MEASURES + _CONVERSION) | measured | settings


def build_model(study: DecodeStudy, name: str, device: torch.device) -> nn.Module:
    """Return one of the study's architectures, with seeded random weights."""
    transformers = import_transformers()
    torch.manual_seed(0)
    with device:
        config = transformers.AutoConfig.for_model(**study.architectures[name])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=_dtype(study)).eval().requires_grad_(False)


def _measure_model(
    study: DecodeStudy, name: str, sparsity: str, missing: dict[str, list[int]], device: torch.device
) -> Iterator[tuple[str, int, Row]]:
    """Measure one pruned model as it is, then convert it in place and measure it again."""
    facts = _catch_failure(_build_pruned, study, name, sparsity, device)
    model, masked_logits = facts.pop("model", None), facts.pop("logits", None)
    for contender, batches in missing.items():
        if batches and contender == "gsparse" and model is not None:
            facts = _catch_failure(_convert, model)
        for batch in batches:
            measured = {} if "status" in facts else _catch_failure(_time_batch, study, model, batch, masked_logits)
            yield contender, batch, facts | measured


def _catch_failure(work: Callable[..., Row], *arguments: Any) -> Row:
    """Return the cells that `work` returns, or else the status of its failure, so that a long run goes on."""
    try:
        return work(*arguments)
    except (Error, RuntimeError) as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY_MESSAGES):
            return {"status": OUT_OF_MEMORY}
        traceback.print_exception(error)
        cause = str(error).strip().partition("\n")[0]
        return {"status": f"failed: {cause}"}


def _build_pruned(study: DecodeStudy, name: str, sparsity: str, device: torch.device) -> dict[str, Any]:
    model = build_model(study, name, device)
    prune(model, parse_sparsity(sparsity))
    logits = compute_logits(model, _draw_prompts(study, model, 1)[0]).cpu()
    return {"model": model, "logits": logits, "weight_bytes": weight_bytes(model)}


def _convert(model: nn.Module) -> Row:
    began = time.perf_counter()
    report = sparsify(model)
    facts = {"convert_s": f"{time.perf_counter() - began:.1f}", "weight_bytes": weight_bytes(model)}
    converted = [layer for layer in report if layer.converted]
    facts["converted_layers"] = f"{len(converted)} of {len(report)}"
    if converted:
        share = sum(layer.nbytes for layer in converted) / sum(layer.dense_bytes for layer in converted)
        facts["converted_share"] = f"{share:.3f}"
    return facts


def _time_batch(study: DecodeStudy, model: nn.Module, batch: int, masked_logits: Tensor) -> Row:
    """Time decoding at one batch size, and verify it.

    A prompt's logits must be the masked dense model's, and the last timed step's those of a plain pass over its tokens.
    """
    prompts = _draw_prompts(study, model, batch)
    with dense_projections_merged(model):
        prompt_error = _relative_error(compute_logits(model, _draw_prompts(study, model, 1)[0]).cpu(), masked_logits)
        generated = generate(model, prompts, study.tokens, "inductor" if study.compile else None)
        expected = compute_logits(model, torch.cat([prompts[-1], generated.tokens[-1, :-1]]))[-1]
    error = max(prompt_error, _relative_error(generated.logits[-1], expected.cpu()))
    if error > _TOLERANCE:
        return {"status": WRONG, "error": f"{error:.1e}"}
    times = {"tokens_per_s": f"{generated.tokens_per_s:.1f}", "ttft_ms": f"{generated.ttft_ms:.2f}"}
    return times | {"peak_bytes": generated.peak_bytes, "status": VERIFIED, "error": f"{error:.1e}"}


def _dtype(study: DecodeStudy) -> torch.dtype:
    return bridge.DTYPES[precision_named(study.dtype)]


def _draw_prompts(study: DecodeStudy, model: nn.Module, batch: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, study.prompt), generator=torch.Generator().manual_seed(1))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))
