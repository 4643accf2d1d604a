"""Decoding with full-size architectures and seeded random weights: dense against converted."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gsparse.errors import DeviceError
from gsparse.evaluation.models import memory, timing
from gsparse.evaluation.models.generation import generate, merge_dense_projections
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
TOLERANCE = 0.05  # of the logits' length; rounding differs between kernels, and random blocks amplify it


@dataclass(frozen=True)
class Setting:
    place: torch.device
    prompt: int = 64
    output: int = 512
    compiler: Any = "inductor"
    dtype: torch.dtype = torch.float16


def rows(models: Sequence[str], sparsities: Sequence[str], batches: Sequence[int], setting: Setting) -> Iterator[dict]:
    for sparsity in sparsities:
        schedule_of(level_of(sparsity))
    shared = {"weights": "seeded random", "prompt": setting.prompt, "output": setting.output}
    shared |= {"precision": str(setting.dtype).removeprefix("torch."), "gpu": timing.name_of(setting.place)}
    for name, sparsity in product(models, sparsities):
        for contender in CONTENDERS:
            memory.release(setting.place)
            for batch, measured in zip(batches, _side(name, sparsity, contender, batches, setting), strict=True):
                yield dict(zip(KEY, (name, batch, sparsity, contender), strict=True)) | measured | shared


def _side(name: str, sparsity: str, contender: str, batches: Sequence[int], setting: Setting) -> Iterator[dict]:
    blank = dict.fromkeys([*MEASURES, "converted_share", "convert_s"], "")
    model, facts = _unless_out_of_memory(_prepared, name, sparsity, contender, setting) or (None, blank)
    for batch in batches:
        measured = model and _unless_out_of_memory(_measured, model, batch, facts["error"], setting)
        yield blank | facts | (measured or {"status": "out of memory", "error": ""})


def _unless_out_of_memory(work: Any, *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except (torch.OutOfMemoryError, DeviceError) as error:
        if "out of memory" not in str(error):
            raise
    return None


def random_model(name: str, setting: Setting) -> nn.Module:
    transformers = library()
    torch.manual_seed(0)
    with setting.place:
        config = transformers.AutoConfig.for_model(**MODELS[name])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setting.dtype).eval().requires_grad_(False)


def _prepared(name: str, sparsity: str, contender: str, setting: Setting) -> tuple[nn.Module, dict[str, Any]]:
    """Both sides hold the same masked weights. `error` says how far conversion and merging moved the logits."""
    model, facts = random_model(name, setting), dict[str, Any]()
    prune(model, level_of(sparsity))
    prompt = _prompts(model, 1, setting)[0]
    expected = logits_of(model, prompt)
    if contender == "gsparse":
        began = time.perf_counter()
        converted = [layer for layer in sparsify(model) if layer.converted]
        facts["convert_s"] = f"{time.perf_counter() - began:.1f}"
        if converted:
            share = sum(layer.nbytes for layer in converted) / sum(layer.dense_bytes for layer in converted)
            facts["converted_share"] = f"{share:.3f}"
    merge_dense_projections(model)
    error = _distance(logits_of(model, prompt), expected)
    return model, facts | {"weight_bytes": memory.weight_bytes(model), "error": error}


def _measured(model: nn.Module, batch: int, error: float, setting: Setting) -> dict[str, Any]:
    """The last timed step's logits must be those of one plain pass over the same tokens."""
    prompts = _prompts(model, batch, setting)
    run = generate(model, prompts, setting.output, setting.compiler)
    expected = logits_of(model, torch.cat([prompts[-1], run.tokens[-1, :-1]]))[-1]
    error = max(error, _distance(run.logits[-1], expected.cpu()))
    if error > TOLERANCE:
        return {"status": "wrong", "error": f"{error:.1e}"}
    times = {"tokens_per_s": f"{run.tokens_per_s:.1f}", "ttft_ms": f"{run.ttft_ms:.2f}"}
    return times | {"peak_bytes": run.peak_bytes, "status": "verified", "error": f"{error:.1e}"}


def _prompts(model: nn.Module, batch: int, setting: Setting) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, setting.prompt), generator=torch.Generator().manual_seed(1))


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))
