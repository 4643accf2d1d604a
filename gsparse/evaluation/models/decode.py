"""Decoding with full-size architectures and seeded random weights: dense against converted."""

import time
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gsparse.core.errors import Error
from gsparse.evaluation.models import memory, timing
from gsparse.evaluation.models.generation import dense_projections_merged, generate
from gsparse.evaluation.models.perplexity import level_of, logits_of
from gsparse.torch import prune, sparsify
from gsparse.torch.huggingface import library
from gsparse.torch.pruning import schedule_of

MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "OPT-30B": {
        "model_type": "opt",
        "vocab_size": 50272,
        "hidden_size": 7168,
        "ffn_dim": 28672,
        "num_hidden_layers": 48,
        "num_attention_heads": 56,
    },
}
SPARSITIES, BATCHES, CONTENDERS = ("0.5", "2:4", "70/90"), (1, 8, 32), ("dense", "gsparse")
KEY = ("model", "batch", "sparsity", "contender")
MEASURES = ("tokens_per_s", "ttft_ms", "weight_bytes", "peak_bytes", "status", "error")
SETTLED = ("verified", "out of memory")
NO_ROOM = ("out of memory", "_ALLOC_FAILED")  # the driver, cuBLAS, the compiler and the tuner each have their own error
TOLERANCE = 0.05  # of the logits' length; rounding differs between kernels, and random blocks amplify it


@dataclass(frozen=True)
class Setting:
    place: torch.device
    prompt: int = 64
    output: int = 512
    compiler: Any = "inductor"
    dtype: torch.dtype = torch.float16


def rows(
    models: Sequence[str], sparsities: Sequence[str], batches: Sequence[int], setting: Setting, done: Container = ()
) -> Iterator[dict]:
    """`done` holds the keys, as text and with the GPU's name, of rows to leave out."""
    for sparsity in sparsities:
        schedule_of(level_of(sparsity))
    gpu = timing.name_of(setting.place)
    shared = {"weights": "seeded random", "prompt": setting.prompt, "output": setting.output}
    shared |= {"precision": str(setting.dtype).removeprefix("torch."), "gpu": gpu}
    blank = dict.fromkeys([*MEASURES, "converted_layers", "converted_share", "convert_s"], "")
    for name, sparsity in product(models, sparsities):
        missing = {
            contender: [batch for batch in batches if (name, str(batch), sparsity, contender, gpu) not in done]
            for contender in CONTENDERS
        }
        if any(missing.values()):
            memory.release(setting.place)
            for contender, batch, measured in _sides(name, sparsity, missing, setting):
                yield dict(zip(KEY, (name, batch, sparsity, contender), strict=True)) | blank | measured | shared


def _sides(
    name: str, sparsity: str, missing: dict[str, list[int]], setting: Setting
) -> Iterator[tuple[str, int, dict]]:
    """One masked model is measured dense, then converted in place and measured again."""
    facts = _or_failure(_masked, name, sparsity, setting)
    model, masked_logits = facts.pop("model", None), facts.pop("logits", None)
    for contender, batches in missing.items():
        if batches and contender == "gsparse" and model is not None:
            facts = _or_failure(_convert, model)
        for batch in batches:
            measured = {} if "status" in facts else _or_failure(_measured, model, batch, masked_logits, setting)
            yield contender, batch, facts | measured


def _or_failure(work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """One case that fails must not cost a long run its others."""
    try:
        return work(*arguments)
    except (Error, RuntimeError) as error:
        if any(words in str(error) for words in NO_ROOM):
            return {"status": "out of memory", "error": ""}
        traceback.print_exception(error)
        cause = str(error).strip().partition("\n")[0]
        return {"status": f"failed: {cause}", "error": ""}


def random_model(name: str, setting: Setting) -> nn.Module:
    transformers = library()
    torch.manual_seed(0)
    with setting.place:
        config = transformers.AutoConfig.for_model(**MODELS[name])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setting.dtype).eval().requires_grad_(False)


def _masked(name: str, sparsity: str, setting: Setting) -> dict[str, Any]:
    model = random_model(name, setting)
    prune(model, level_of(sparsity))
    logits = logits_of(model, _prompts(model, 1, setting)[0]).cpu()
    return {"model": model, "logits": logits, "weight_bytes": memory.weight_bytes(model)}


def _convert(model: nn.Module) -> dict[str, Any]:
    began = time.perf_counter()
    report = sparsify(model)
    facts = {"convert_s": f"{time.perf_counter() - began:.1f}", "weight_bytes": memory.weight_bytes(model)}
    converted = [layer for layer in report if layer.converted]
    facts["converted_layers"] = f"{len(converted)} of {len(report)}"
    if converted:
        share = sum(layer.nbytes for layer in converted) / sum(layer.dense_bytes for layer in converted)
        facts["converted_share"] = f"{share:.3f}"
    return facts


def _measured(model: nn.Module, batch: int, masked_logits: Tensor, setting: Setting) -> dict[str, Any]:
    """A prompt's logits must be the masked model's, and the last timed step's those of a plain pass over its tokens."""
    prompts = _prompts(model, batch, setting)
    with dense_projections_merged(model):
        moved = _distance(logits_of(model, _prompts(model, 1, setting)[0]).cpu(), masked_logits)
        run = generate(model, prompts, setting.output, setting.compiler)
        expected = logits_of(model, torch.cat([prompts[-1], run.tokens[-1, :-1]]))[-1]
    error = max(moved, _distance(run.logits[-1], expected.cpu()))
    if error > TOLERANCE:
        return {"status": "wrong", "error": f"{error:.1e}"}
    times = {"tokens_per_s": f"{run.tokens_per_s:.1f}", "ttft_ms": f"{run.ttft_ms:.2f}"}
    return times | {"peak_bytes": run.peak_bytes, "status": "verified", "error": f"{error:.1e}"}


def _prompts(model: nn.Module, batch: int, setting: Setting) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, setting.prompt), generator=torch.Generator().manual_seed(1))


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))
