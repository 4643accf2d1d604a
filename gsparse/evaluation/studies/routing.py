"""Records which experts a model chooses for each token of some texts, on the CPU in float32, and stores the traces."""

import io
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gsparse.core.errors import InputError
from gsparse.core.files import write_atomically
from gsparse.evaluation.studies.generation import open_model, open_tokenizer
from gsparse.evaluation.studies.running import Row, Run
from gsparse.evaluation.studies.schema import RoutingStudy
from gsparse.torch.calibration import read_tokens
from gsparse.torch.experts.finding import check_geometry, find_expert_layers, record_routing

PROMPTS = Path(__file__).with_name("prompts.txt")
SYSTEM = "You are a helpful assistant."  # Some chat templates would otherwise put in today's date.
# The model reads PASSAGES parts of the text, SPACING tokens apart. The first CONTEXT tokens of each are not recorded.
PASSAGES, SPACING, CONTEXT = 6, 16384, 32
HELD_OUT_EVERY = 3


class Traces(NamedTuple):
    """The routing of one model. Every third text is held out, and a predictor is fitted to the others."""

    model: str
    chosen: np.ndarray  # This boolean array has the shape (texts, tokens, layers, experts).

    @property
    def for_fitting(self) -> np.ndarray:
        return np.delete(self.chosen, np.s_[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY], axis=0)

    @property
    def held_out(self) -> np.ndarray:
        return self.chosen[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]


def measure(study: RoutingStudy, run: Run) -> Iterable[Row]:
    """Write the traces into the results folder. This study has no table, and so no rows."""
    path = study.output(run.results)
    if not (run.skip_measured and path.exists() and read_traces(path).model == study.model):
        write_traces(record_traces(study), path)
    print(path)
    return []


def record_traces(study: RoutingStudy) -> Traces:
    """Record the model's greedy answers to the prompts, token by token, and passages of the text, each in one pass."""
    name, text, count = study.model, study.text, study.tokens
    tokenizer = open_tokenizer(name)
    tokens = read_tokens(text, tokenizer, PASSAGES * SPACING)
    if len(tokens) < PASSAGES * (CONTEXT + count):
        raise InputError(f"{text}: it holds fewer than {PASSAGES * (CONTEXT + count)} tokens")
    passages = torch.stack([part[: CONTEXT + count] for part in tokens.tensor_split(PASSAGES)])
    model: Any = open_model(name, torch.float32, torch.device("cpu"))
    if not tokenizer.chat_template:
        raise InputError(f"{name}: it has no chat template, so it cannot answer the prompts")
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
        for prompt in PROMPTS.read_text(encoding="utf-8").splitlines()
    ]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    length = {"min_new_tokens": count + 1, "max_new_tokens": count + 1}  # The last token is never fed back.
    layers = find_expert_layers(model)
    watch = partial(record_routing, layers.values(), check_geometry(layers).experts)
    answers = watch(len(chats), lambda: model.generate(**prompts, **length, do_sample=False))
    read = watch(PASSAGES, lambda: model(passages, logits_to_keep=1))
    return Traces(name, torch.cat([answers[:, -count:], read[:, -count:]]).numpy())


def write_traces(traces: Traces, path: Path) -> None:
    bits = np.packbits(traces.chosen.transpose(2, 3, 0, 1), axis=-1)  # Each expert's bits compress best together.
    file = io.BytesIO()
    np.savez_compressed(file, model=traces.model, tokens=traces.chosen.shape[1], bits=np.ascontiguousarray(bits))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, file.getvalue())


def read_traces(path: Path) -> Traces:
    try:
        with np.load(path) as file:
            chosen = np.unpackbits(file["bits"], axis=-1, count=int(file["tokens"])).view(bool)
            return Traces(str(file["model"]), np.ascontiguousarray(chosen.transpose(2, 3, 0, 1)))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{path}: these are no routing traces") from None
