"""What pruning costs a language model, on text that calibration did not use."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.evaluation.models.checkpoints import open_model, open_tokenizer
from gsparse.matrices.quantisation import parse_quantisation
from gsparse.torch import prune, sparsify, text
from gsparse.torch.activations import check_settings
from gsparse.torch.calibration import CALIBRATION_TOKENS
from gsparse.torch.pruning import METHODS

KEY = ("model", "method", "sparsity")
TEST_TOKENS = 8192
SPARSITIES = ("0.3", "0.5", "2:4", "0.7", "70/90", "0.9")


class Corpus(NamedTuple):
    """A file's first tokens, and those that follow them."""

    calibration: Tensor
    test: Tensor


def read_corpus(path: str, tokenizer: Any, calibration_tokens: int, test_tokens: int) -> Corpus:
    tokens = text.tokens_in(path, tokenizer, calibration_tokens + test_tokens)
    if len(tokens) < calibration_tokens + test_tokens:
        raise InputError(
            f"{path}: it holds {len(tokens):,} tokens, but calibration takes {calibration_tokens:,} "
            f"and perplexity {test_tokens:,} more (calibration_tokens and test_tokens)"
        )
    return Corpus(tokens[:calibration_tokens], tokens[calibration_tokens:])


def level_of(sparsity: str) -> float | str:
    """A sparsity as tables and commands spell it, in the form that `prune` takes."""
    try:
        return float(sparsity)
    except ValueError:
        return sparsity


def prune_with(model: nn.Module, sparsity: Any, method: str, corpus: Corpus | None) -> None:
    calibration = text.windows(corpus.calibration, model) if corpus and method == "wanda" else None
    prune(model, sparsity, method=method, calibration=calibration)


@torch.no_grad()
def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens[None].to(model.device), use_cache=False).logits[0].float()


def perplexity(model: nn.Module, tokens: Tensor) -> float:
    """In windows that do not overlap. The first token of each is given, and not predicted."""
    loss, predicted = 0.0, 0
    for window in tokens.split(text.window_of(model)):
        logits = logits_of(model, window)[:-1]
        loss += float(nn.functional.cross_entropy(logits, window[1:].to(logits.device), reduction="sum"))
        predicted += len(logits)
    return math.inf if loss / predicted > 700 else math.exp(loss / predicted)


def rows(
    name: str,
    path: str,
    sparsities: Sequence[str] = SPARSITIES,
    calibration_tokens: int = CALIBRATION_TOKENS,
    test_tokens: int = TEST_TOKENS,
) -> Iterator[dict[str, Any]]:
    """The dense model, then the converted one for each method and sparsity. All run on the CPU, in float32."""
    corpus = read_corpus(path, open_tokenizer(name), calibration_tokens, test_tokens)
    for method, sparsity in [("dense", "0"), *((method, each) for each in sparsities for method in METHODS)]:
        model, difference = open_model(name, torch.float32, torch.device("cpu")), ""
        if method != "dense":
            prune_with(model, level_of(sparsity), method, corpus)
            sample = corpus.test[: text.window_of(model)]
            masked = logits_of(model, sample)
            sparsify(model, force=True)
            difference = f"{float((logits_of(model, sample) - masked).abs().max()):.1e}"
        yield {
            "model": name,
            "method": method,
            "sparsity": sparsity,
            "perplexity": f"{perplexity(model, corpus.test):.2f}",
            "logit_difference": difference,
            "calibration_tokens": calibration_tokens if method == "wanda" else 0,
            "test_tokens": test_tokens,
        }


def quantised_rows(
    name: str, path: str, sparsities: Sequence[str], quantisations: Sequence[str], tokens: int = TEST_TOKENS
) -> Iterator[dict[str, Any]]:
    """The model pruned by Wanda to each sparsity, and then quantised in each way. `tokens` calibrate, as many test."""
    ways = [str(parse_quantisation(each)) for each in quantisations]
    corpus = read_corpus(path, open_tokenizer(name), tokens, tokens)
    for sparsity in sparsities:
        pruned = open_model(name, torch.float32, torch.device("cpu"))
        prune_with(pruned, level_of(sparsity), "wanda", corpus)
        for way in ways:
            report = sparsify(model := copy.deepcopy(pruned), force=True, quantize=way)
            yield {
                "model": name,
                "method": f"wanda+{way}",
                "sparsity": sparsity,
                "perplexity": f"{perplexity(model, corpus.test):.2f}",
                "calibration_tokens": tokens,
                "test_tokens": tokens,
                "weight_error": f"{max(layer.error for layer in report):.4f}",
            }


def activation_rows(name: str, path: str, targets: Sequence[float]) -> Iterator[dict[str, Any]]:
    """The unpruned model, whose blocks' layers drop each of these shares of their inputs. On the CPU, in float32."""
    for target in targets:
        check_settings(target, path)
    corpus = read_corpus(path, open_tokenizer(name), CALIBRATION_TOKENS, TEST_TOKENS)
    for target in targets:
        model = open_model(name, torch.float32, torch.device("cpu"))
        sparsify(model, force=True, activations=target, calibration=text.windows(corpus.calibration, model))
        yield {
            "model": name,
            "method": "activations",
            "sparsity": f"{target:g}",
            "perplexity": f"{perplexity(model, corpus.test):.2f}",
            "calibration_tokens": CALIBRATION_TOKENS,
            "test_tokens": TEST_TOKENS,
        }
