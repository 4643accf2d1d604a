"""Which expert lies in which slot, and who must leave. directory.cu.j2 takes the same decisions on a GPU.

Every policy says when it expects each expert to be chosen again, in calls of a layer; the one that is due last leaves.
All arithmetic is in integers, so that both sides agree.
"""

from typing import Literal, NamedTuple

import numpy as np

from gsparse.ops.experts.predictor import AVERAGED_TOKENS, GUESS, KEEP

MOST_EXPERTS, MOST_IN_ALL = 1024, 2**20  # in a layer, a thread each; and in a model
ONE_BITS = 12
ONE = 2**ONE_BITS  # a certainty, or all of a call's tokens
LEAST_CHANCE, WORTH_GUESSING = ONE // 256, ONE // 4
LARGEST_WEIGHT = 64  # so that a product with a share fits 32 bits
NONE = -1


class Policy(NamedTuple):
    name: Literal["lru", "predictor", "oracle"]
    table: np.ndarray = np.zeros(1, np.int32)

    @classmethod
    def predicting(cls, weights: np.ndarray) -> "Policy":
        return cls("predictor", np.round(weights.clip(-LARGEST_WEIGHT, LARGEST_WEIGHT) * ONE).astype(np.int32))

    @classmethod
    def knowing(cls, chosen: np.ndarray) -> "Policy":
        """The yardstick: it serves exactly these choices, tokens x layers x experts, and knows each next use."""
        tokens, layers, experts = chosen.shape
        calls = np.arange((tokens + 1) * layers, dtype=np.int32).reshape(-1, layers, 1)
        uses = np.where(chosen, calls[:-1], calls[-1])
        later = np.concatenate([uses[1:], np.broadcast_to(calls[-1], (1, layers, experts))])
        return cls("oracle", np.minimum.accumulate(later[::-1])[::-1].reshape(-1, experts).copy())


class Copy(NamedTuple):
    expert: int
    slot: int


class Decision(NamedTuple):
    slots: np.ndarray  # for each choice; NONE for one that this round does not serve
    demanded: list[Copy]
    guessed: list[Copy]  # at most one, of the next layer


def empty_state(layers: int, experts: int) -> np.ndarray:
    """A `struct State`. An expert's number counts through all layers."""
    each = (layers, experts)
    copies = [("count", "i4"), ("items", "i4", (experts, 2))]
    fields = [(name, "i8") for name in ("clock", "hits", "misses", "guesses")] + [("due", "i8", each)]
    fields += [(name, "i4", each) for name in ("slot_of", "expert_in", "latest", "average")]
    state = np.zeros((), [*fields, ("demanded", copies), ("guessed", copies)])
    state["slot_of"] = state["expert_in"] = NONE
    return state


class Directory:
    def __init__(self, layers: int, experts: int, slots: int, policy: Policy) -> None:
        self.layers, self.experts, self.policy = layers, experts, policy
        self.state = state = empty_state(layers, experts)
        self._due, self._slot_of, self._expert_in = state["due"], state["slot_of"], state["expert_in"].ravel()[:slots]
        self._latest, self._average = state["latest"], state["average"]

    def decide(self, layer: int, chosen: np.ndarray, served: range) -> Decision:
        """Finds slots for the choices, tokens x k, that lie in `served`. A call may take several such rounds."""
        is_served = (chosen >= served.start) & (chosen < served.stop)
        if served.start == 0:
            self._observe(layer, chosen)
        needed = np.unique(chosen[is_served])
        missing = needed[self._slot_of[layer, needed] == NONE]
        spared = np.zeros((self.layers, self.experts), bool)
        spared[layer, needed] = True
        demanded, guessed = self._admit(layer, missing, spared), []
        if served.stop == self.experts:
            if self.policy.name != "lru" and layer + 1 < self.layers:
                spared[layer + 1] = True
                guessed = self._admit(layer + 1, self._guess(layer + 1), spared)
            self.state["clock"] += 1
        self.state["hits"] += len(needed) - len(missing)
        self.state["misses"] += len(missing)
        self.state["guesses"] += len(guessed)
        slots = np.where(is_served, self._slot_of[layer].take(chosen, mode="clip"), NONE)
        return Decision(slots, demanded, guessed)

    def _observe(self, layer: int, chosen: np.ndarray) -> None:
        clock, tokens = int(self.state["clock"]), len(chosen)
        counts = np.bincount(chosen[(chosen >= 0) & (chosen < self.experts)], minlength=self.experts)
        if self.policy.name == "lru":
            self._due[layer, counts > 0] = -clock
        elif self.policy.name == "oracle":
            self._due[layer] = self.policy.table[clock % len(self.policy.table)]
        else:
            shares, steps = np.minimum(counts, tokens) * ONE // tokens, min(tokens, AVERAGED_TOKENS)
            self._latest[layer] = shares
            self._average[layer] = (
                self._average[layer] * (AVERAGED_TOKENS - steps) + shares * steps
            ) // AVERAGED_TOKENS
            self._due[layer] = clock + self.layers * ONE // self._chances(layer, KEEP).clip(LEAST_CHANCE, ONE)

    def _chances(self, layer: int, model: int) -> np.ndarray:
        weights, inputs = self.policy.table[layer, model], self._latest[[layer, layer - 1]].ravel()
        rows = np.flatnonzero(inputs)
        of_choices = (weights[rows] * inputs[rows, None] >> ONE_BITS).sum(axis=0)
        return of_choices + (weights[-2] * self._average[layer] >> ONE_BITS) + weights[-1]

    def _guess(self, layer: int) -> np.ndarray:
        is_oracle = self.policy.name == "oracle"
        chances = ONE * (self._due[layer] == self.state["clock"] + 1) if is_oracle else self._chances(layer, GUESS)
        chances[self._slot_of[layer] != NONE] = 0
        likeliest = chances.argmax(0, keepdims=True)
        return likeliest[chances[likeliest] >= WORTH_GUESSING]

    def _admit(self, layer: int, experts: np.ndarray, spared: np.ndarray) -> list[Copy]:
        """As many as there is room for. Empty slots go first, and of equal ones the lowest."""
        if not len(experts):
            return []
        holders, never = self._expert_in, np.iinfo(np.int64)
        due = np.where(holders == NONE, never.max, np.where(spared, never.min, self._due).ravel()[holders])
        copies = []
        for expert in experts.tolist():
            slot = int(due.argmax())
            if due[slot] == never.min:
                break
            if holders[slot] != NONE:
                self._slot_of.flat[holders[slot]] = NONE
            holders[slot], self._slot_of[layer, expert], due[slot] = layer * self.experts + expert, slot, never.min
            copies.append(Copy(expert, slot))
        return copies
