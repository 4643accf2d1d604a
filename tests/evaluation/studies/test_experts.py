import csv
import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import gsparse
from gsparse.evaluation.experiments.config import load_workflow
from gsparse.evaluation.provenance import PIPELINE
from gsparse.evaluation.studies import experts, routing
from gsparse.evaluation.studies.generation import open_model, open_tokenizer
from gsparse.evaluation.studies.schema import EXPERT_FORMS
from gsparse.ops.experts.directory import Directory, Policy, default_predictor, fit_predictor
from gsparse.torch import ExpertCache
from gsparse.torch.experts.finding import record_routing
from gsparse.torch.experts.layer import CachedExperts
from gsparse.torch.experts.slots import HostSlots
from tests.torch.tiny import assert_near, language_model, word_tokenizer, write_words

STUDY = load_workflow("experts").study
TINY = STUDY.architecture | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 96}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def recorded():
    return routing.read_traces(PIPELINE / "results/cpu/routing.npz")


def simulated(chosen, slots, policy, warm=0):
    """Return the misses and guesses after the warm tokens."""
    directory, served, counts = Directory(*chosen.shape[1:], slots, policy), range(chosen.shape[2]), []
    for token in chosen:
        decisions = [directory.decide(layer, each.nonzero()[0][None], served) for layer, each in enumerate(token)]
        counts.append(np.sum([(len(each.demanded), len(each.guessed)) for each in decisions], axis=0))
    return np.sum(counts[warm:], axis=0)


def random_choices(*shape, k):
    return np.random.default_rng(0).random(shape).argsort(-1) < k


def test_the_traces_hold_eight_choices_for_each_layer_and_no_text_twice(recorded, tmp_path):
    assert recorded.chosen.shape == (27, 128, 24, 32)
    assert (recorded.chosen.sum(-1) == 8).all()
    assert (len(recorded.for_fitting), len(recorded.held_out)) == (18, 9)
    assert len({text.tobytes() for text in (*recorded.for_fitting, *recorded.held_out)}) == 27
    routing.write_traces(part := recorded._replace(chosen=recorded.chosen[:2, :13]), tmp_path / "part.npz")
    assert np.array_equal(routing.read_traces(tmp_path / "part.npz").chosen, part.chosen)
    for path in (tmp_path / "absent.npz", Path(__file__)):
        with pytest.raises(gsparse.Error, match=path.name):
            routing.read_traces(path)


def test_lru_and_the_oracle_are_what_textbooks_say():
    """With one layer there are no guesses, so the oracle must equal the best of all ways to evict."""
    chosen, queue, misses, best = random_choices(60, 1, 6, k=1), [], 0, {frozenset(): 0}
    for expert in chosen.nonzero()[2].tolist():
        misses += expert not in queue
        queue = [*(each for each in queue if each != expert), expert][-3:]
        ways = [
            (frozenset(kept) | {expert}, cost + (expert not in held))
            for held, cost in best.items()
            for kept in itertools.combinations(held - {expert}, min(2, len(held - {expert})))
        ]
        best = dict(sorted(ways, key=lambda way: -way[1]))
    assert simulated(chosen, 3, Policy("lru"))[0] == misses
    assert simulated(chosen, 3, Policy.oracle(chosen))[0] == min(best.values()) < misses


def test_the_predictor_learns_that_one_layer_follows_another():
    first = random_choices(600, 1, 8, k=1)
    chosen = np.concatenate([np.roll(first, 3 * layer, axis=2) for layer in range(5)], axis=1)
    misses, guesses = simulated(chosen[500:], 12, Policy.from_predictor(fit_predictor(chosen[:500])))
    assert misses <= 100  # Nothing foretells the first layer's 100 choices.
    assert guesses <= 400
    assert simulated(chosen[500:], 12, Policy.from_predictor(default_predictor(5, 8)))[0] > 300


def test_on_held_out_routing_the_predictor_closes_half_the_gap_in_misses(recorded):
    chosen = experts.join_held_out(recorded, 4)
    policies = experts.build_policies(recorded, chosen)
    lru, ours, oracle = (simulated(chosen, 384, policies[name], 32)[0] for name in ("lru", "predictor", "oracle"))
    assert oracle < ours < (lru + oracle) / 2


@pytest.fixture(scope="module")
def measured():
    rows = csv.DictReader((PIPELINE / "results/h100/experts.csv").read_text().splitlines())
    return {(float(row["cache"]), row["policy"], row["experts"]): row for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["lru", "predictor", "oracle"])
def test_the_simulator_repeats_the_measured_traffic(recorded, measured, policy):
    chosen, row = experts.join_held_out(recorded, STUDY.tokens), measured[0.5, policy, "dense"]
    misses, guesses = simulated(chosen, 384, experts.build_policies(recorded, chosen)[policy], experts.WARM_TOKENS)
    assert 1 - misses / (288 * 24 * 8) == pytest.approx(float(row["hit_rate"]), abs=1e-3)  # Fits vary a little.
    assert (misses + guesses) * 3 * 2**20 / 288 == pytest.approx(int(row["bytes_per_token"]), rel=5e-3)


@pytest.fixture
def short(monkeypatch, tmp_path):
    monkeypatch.setattr(experts, "WARM_TOKENS", 3)
    monkeypatch.setattr(experts, "SIZES", (0.5,))
    traces = routing.Traces("random", random_choices(3, 8, 2, 4, k=2))
    routing.write_traces(traces, tmp_path / "routing.npz")
    return traces


@pytest.fixture
def run_tiny(run, short, tmp_path):
    return partial(run, "experts", routing=str(tmp_path / "routing.npz"), tokens=4, architecture=TINY)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_replay_verifies_and_counts_each_policy(run_tiny, short, device):
    rows = run_tiny(device=device, forms=list(EXPERT_FORMS))
    assert [(row["verified"], bool(row["us_per_token"])) for row in rows] == [("True", True)] * 8
    chosen = experts.join_held_out(short, 4)
    for row in rows[:6]:
        misses, guesses = simulated(chosen, int(row["slots"]), experts.build_policies(short, chosen)[row["policy"]], 3)
        assert float(row["hit_rate"]) == 1 - misses / 16
        assert int(row["bytes_per_token"]) == (misses + guesses) * 3 * 64 * 64 * 2 // 4
    assert (rows[5]["policy"], float(rows[5]["hit_rate"])) == ("on_demand", 0)


def test_a_missing_row_is_measured_alone_and_as_in_a_whole_run(run_tiny, tmp_path):
    before = run_tiny(forms=["dense"])
    table = tmp_path / "results" / "experts.csv"
    table.write_text("".join(line for line in table.read_text().splitlines(keepends=True) if "oracle" not in line))
    *kept, again = run_tiny(forms=["dense"])
    assert kept == [*before[:3], *before[4:]]
    assert again | {"us_per_token": ""} == before[3] | {"us_per_token": ""}


def test_the_routing_of_a_model_is_recorded_once(run, tmp_path, monkeypatch):
    language_model("granitemoe", num_local_experts=4, num_experts_per_tok=2).save_pretrained(tmp_path / "model")
    tokenizer = word_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = "w3 w4", "w0"
    tokenizer.save_pretrained(tmp_path / "model")
    write_words(tmp_path / "text", 300)
    overrides = f"study.model={tmp_path / 'model'} study.text={tmp_path / 'text'} study.tokens=3"
    chosen = routing.read_traces(run("routing", overrides)).chosen
    assert chosen.shape == (27, 3, 2, 4)
    assert (chosen.sum(-1) == 2).all()
    monkeypatch.setattr(routing, "open_model", lambda *_: pytest.fail("the model was opened"))
    run("routing", overrides, skip_measured=True)


def test_the_replay_gives_no_time_for_one_wrong_expert(run_tiny, monkeypatch):
    fetch, calls = HostSlots._fetch, itertools.count()

    def wrong(self, *arguments):
        slots = fetch(self, *arguments)
        slots[0, 0] = slots[0, int(next(calls) == 4)]
        return slots

    monkeypatch.setattr(HostSlots, "_fetch", wrong)
    row = run_tiny(forms=["dense"])[0]
    assert (row["verified"], row["us_per_token"]) == ("False", "")


@pytest.mark.slow
@torch.no_grad()
def test_the_real_model_keeps_its_logits_and_chooses_as_recorded(recorded):
    model, tokenizer = open_model(recorded.model, torch.float32, torch.device("cpu")), open_tokenizer(recorded.model)
    prompt = routing.PROMPTS.read_text(encoding="utf-8").splitlines()[0]
    chat = [{"role": "system", "content": routing.SYSTEM}, {"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings = {"max_new_tokens": 9, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, runs = model.generate(**inputs, **settings), []
    cache = ExpertCache(model, 0.375)
    cache.fit(model, expected.sequences)
    layers = [module for module in model.modules() if isinstance(module, CachedExperts)]
    chosen = record_routing(layers, 32, 1, lambda: runs.append(model.generate(**inputs, **settings)))
    assert torch.equal(runs[0].sequences, expected.sequences)
    assert_near(torch.cat(runs[0].logits), torch.cat(expected.logits))
    assert (chosen[0, -8:].numpy() == recorded.chosen[0, :8]).mean() > 0.999  # A near tie may fall the other way.
    assert cache.statistics().misses > 768
