"""Greedy decoding against the clock, in the same way for dense and converted models."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.evaluation.models import attention, memory, timing
from gsparse.torch.dense import stacks_in
from gsparse.torch.merging import install, safe_groups_in, stacked

CACHE_GRAIN = 64  # attention kernels would pad a mask of any other length at each call


class Generation(NamedTuple):
    tokens: Tensor  # batch x new tokens
    logits: Tensor  # from which the last were chosen
    ttft_ms: float
    tokens_per_s: float  # of the steps after the first token, in all sequences together
    peak_bytes: int | None


@contextmanager
def dense_projections_merged(model: nn.Module) -> Iterator[None]:
    """Gives dense layers the advantage that `sparsify` gives sparse ones. Each member keeps a view of its weights."""
    with ExitStack() as undo:
        for group in list(safe_groups_in(model)):
            members = [model.get_submodule(name) for name in group.members]
            weight, bias = stacked(members)
            shares = weight.split([len(member.weight) for member in members])
            for name, member, share in zip(group.members, members, shares, strict=True):
                member.weight.data = share
                undo.callback(model.set_submodule, name, member)
            layer = nn.Linear(*weight.shape[::-1], device="meta")
            layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), bias
            for hook in install(model, group, layer):
                undo.enter_context(hook)
            parent, _, name = group.name.rpartition(".")
            undo.callback(delattr, model.get_submodule(parent), name)
        yield


def check_length(model: nn.Module, prompt: int, count: int) -> None:
    longest = getattr(model.config, "max_position_embeddings", None)
    if longest and prompt + count > longest:
        raise InputError(f"the prompt's {prompt} tokens and {count} more are past the model's limit of {longest}")


@torch.no_grad()
def generate(model: nn.Module, prompts: Tensor, count: int, compiler: Any = None) -> Generation:
    """Adds `count` tokens, at least two, to each prompt. `compiler` is a backend of torch.compile, for the blocks."""
    check_length(model, prompts.shape[1], count)
    place = model.device
    memory.release(place)
    decoder = _StaticDecoder if attention.serves(model) else _Decoder
    with (run := decoder(model, prompts.to(place), count)).ready(compiler) as step:
        first = timing.seconds(run.start, place)
        rest = timing.seconds(step, place, count - 1)
    rate = len(prompts) * (count - 1) / rest
    return Generation(run.tokens.cpu(), run.logits.float().cpu(), 1e3 * first, rate, memory.peak_bytes(place))


class _Decoder:
    """Serves any causal model, with eager calls and the model's own cache."""

    def __init__(self, model: nn.Module, prompts: Tensor, count: int) -> None:
        self.model, self.prompts = model, prompts
        self.tokens, self.latest = prompts.new_zeros((len(prompts), count)), prompts.new_zeros((len(prompts), 1))
        self.made = prompts.new_zeros(1)  # the number of new tokens so far
        self.logits: Any = None
        self._cache: Any = None

    @contextmanager
    def ready(self, compiler: Any) -> Iterator[Callable[[], object]]:
        self.start()
        self.step()
        yield self.step

    def start(self) -> None:
        self._cache = None
        self.made.zero_()
        self._choose(self._forward(self.prompts))

    def step(self) -> None:
        self._choose(self._forward(self.latest))

    def _forward(self, tokens: Tensor) -> Tensor:
        output = self.model(tokens, past_key_values=self._cache, use_cache=True)
        self._cache = getattr(output, "past_key_values", None)
        if self._cache is None:
            raise InputError(f"a {type(self.model).__name__} keeps no cache of keys and values, which decoding needs")
        return output.logits

    def _choose(self, logits: Tensor) -> None:
        if self.logits is None:
            self.logits = torch.empty_like(logits[:, -1])
        self.logits.copy_(logits[:, -1])
        self.latest.copy_(self.logits.argmax(1, keepdim=True))
        self.tokens.index_copy_(1, self.made, self.latest)
        self.made += 1


class _StaticDecoder(_Decoder):
    """Every step has the same shapes and addresses, so on a GPU it is one CUDA graph. The prompt runs eagerly."""

    @contextmanager
    def ready(self, compiler: Any) -> Iterator[Callable[[], object]]:
        length = -(-(self.prompts.shape[1] + self.tokens.shape[1]) // CACHE_GRAIN) * CACHE_GRAIN
        self._cursor, self._slots = attention.Cursor(length), torch.arange(length, device=self.prompts.device)
        with attention.static_attention(self.model, self._cursor):
            self.start()
            with _compiled_blocks(self.model, compiler):
                yield timing.replayable(self.step, self.prompts.device, rewind=lambda: self.made.fill_(1))

    def start(self) -> None:
        self._cursor.positions = self._slots[: self.prompts.shape[1]]
        with torch.compiler.set_stance("force_eager"):
            super().start()

    def step(self) -> None:
        self._cursor.positions = self.made + (self.prompts.shape[1] - 1)
        super().step()

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = self._cursor.positions
        unseen = (self._slots > positions[:, None])[None, None]
        mask = torch.zeros_like(unseen, dtype=self.model.dtype).masked_fill_(unseen, -torch.inf)
        settings = {"attention_mask": mask, "position_ids": positions[None], "use_cache": False, "logits_to_keep": 1}
        return self.model(tokens, **settings).logits


@contextmanager
def _compiled_blocks(model: nn.Module, compiler: Any) -> Iterator[None]:
    blocks = [block for stack in stacks_in(model) for block in stack] if compiler else []
    if blocks:
        torch.compiler.reset()  # other models' graphs would count against the limit on recompiling
    for block in blocks:
        block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False, backend=compiler)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
