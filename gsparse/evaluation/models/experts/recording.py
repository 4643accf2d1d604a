"""Records a model's routing on the CPU, in float32."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from gsparse.core.errors import InputError
from gsparse.evaluation.models.checkpoints import open_model, open_tokenizer
from gsparse.evaluation.models.experts.traces import Traces
from gsparse.torch.experts.finding import expert_layers, geometry_of, routing_of
from gsparse.torch.text import tokens_in

PROMPTS = Path(__file__).with_name("prompts.txt")
SYSTEM = "You are a helpful assistant."  # some templates would otherwise put in today's date
TOKENS = 128  # of each text
PASSAGES, SPACING, CONTEXT = 6, 16384, 32  # from the file: so many, so far apart, each after so many unrecorded tokens


def record(name: str, text: str) -> Traces:
    """The model's greedy answers to the prompts, decoded token by token, and passages of `text`, each in one pass."""
    tokenizer = open_tokenizer(name)
    tokens = tokens_in(text, tokenizer, PASSAGES * SPACING)
    if len(tokens) < PASSAGES * (CONTEXT + TOKENS):
        raise InputError(f"{text}: it holds fewer than {PASSAGES * (CONTEXT + TOKENS)} tokens")
    passages = torch.stack([part[: CONTEXT + TOKENS] for part in tokens.tensor_split(PASSAGES)])
    model: Any = open_model(name, torch.float32, torch.device("cpu"))
    if not tokenizer.chat_template:
        raise InputError(f"{name}: it has no chat template, so it cannot answer the prompts")
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
        for prompt in PROMPTS.read_text(encoding="utf-8").splitlines()
    ]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    length = {"min_new_tokens": TOKENS + 1, "max_new_tokens": TOKENS + 1}  # the last is never fed back
    layers = expert_layers(model)
    watch = partial(routing_of, layers.values(), geometry_of(layers).experts)
    answers = watch(len(chats), lambda: model.generate(**prompts, **length, do_sample=False))
    read = watch(PASSAGES, lambda: model(passages, logits_to_keep=1))
    return Traces(name, torch.cat([answers[:, -TOKENS:], read[:, -TOKENS:]]).numpy())
