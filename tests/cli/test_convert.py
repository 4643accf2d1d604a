import json
import re
import sys

import pytest
import torch

from gsparse.cli.convert import main
from gsparse.evaluation.studies import conversion
from gsparse.evaluation.studies.perplexity import compute_perplexity
from gsparse.evaluation.tables.layers import LayerKind, read_layer_rows
from gsparse.torch import SparseLinear, converting
from tests.torch.conftest import seeded, untimed
from tests.torch.tiny import language_model, tokens, word_tokenizer, write_words

__all__ = ["seeded", "untimed"]

transformers = pytest.importorskip("transformers")

TEXT = ["text=some text.txt", "calibration_tokens=128", "test_tokens=64"]
WORDS = tokens(1, 320)[0]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("é model")
    torch.manual_seed(0)
    language_model("llama", width=64, depth=1).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    write_words(folder / "some text.txt", len(WORDS))
    return folder


@pytest.fixture(scope="module")
def measured():
    return read_layer_rows(conversion.PIPELINE / "results" / "h100")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my model"


@pytest.fixture
def command(source, output, measured, monkeypatch, capsys):
    monkeypatch.setattr(converting, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(conversion, "read_layer_rows", lambda folder: measured)
    monkeypatch.chdir(source)

    def run(*settings):
        given = {"model": source, "output": output, "device": "cpu"} | dict(each.split("=", 1) for each in settings)
        monkeypatch.setattr(sys, "argv", ["gsparse-convert", *(f"{key}={value}" for key, value in given.items())])
        main()
        return capsys.readouterr().out

    return run


def numbers_of(printed, label):
    return list(map(float, re.search(rf"^{label} +([\d. ]+)$", printed, re.MULTILINE)[1].split()))


def open_folder(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def quantisations(model):
    return {layer._held.quantize for layer in model.modules() if isinstance(layer, SparseLinear)}


def test_the_report_describes_the_folder_that_was_written(command, source, output):
    printed = command("sparsity=2:4", "quantize=fp8", *TEXT)
    expected = [compute_perplexity(open_folder(folder), WORDS[128:192]) for folder in (source, output)]
    assert numbers_of(printed, "perplexity") == pytest.approx(expected, abs=0.01)
    assert quantisations(open_folder(output)) == {"fp8"}
    assert json.loads((output / "config.json").read_bytes())["dtype"] == "float16"
    assert transformers.AutoTokenizer.from_pretrained(output)("w5 w6").input_ids == [5, 6]
    ours, dense_fp8 = numbers_of(printed, "gsparse"), numbers_of(printed, "dense FP8")
    assert len(ours) == len(dense_fp8) == len(conversion.BATCHES)
    assert ours[0] > dense_fp8[0] > 1
    assert "expect little or no gain" in " ".join(printed.split())
    assert printed.endswith(f"vllm serve '{output}'\n")
    assert [path.name for path in output.parent.iterdir()] == [output.name]


def test_without_a_text_the_model_writes_one(command, output):
    printed = command("calibration_tokens=128", "test_tokens=64", "precision=bf16")
    before, after = numbers_of(printed, "perplexity")
    assert before < after
    assert "a text that the dense model wrote" in printed
    assert json.loads((output / "config.json").read_bytes())["dtype"] == "bfloat16"


def test_training_never_sees_the_scored_tokens_and_quantising_follows_it(command, output, monkeypatch):
    texts, recover = [], conversion.recover
    monkeypatch.setattr(conversion, "recover", lambda *args, **more: (texts.append(args[2]), recover(*args, **more)))
    command("recover_tokens=512", "quantize=int8", *TEXT)
    assert torch.equal(texts[0].flatten(), torch.cat([WORDS[:128], WORDS[192:]]))
    assert quantisations(open_folder(output)) == {"int8"}


def test_a_killed_run_leaves_no_folder_and_goes_on(command, output, tmp_path, monkeypatch):
    settings = [*TEXT, f"resume={tmp_path / 'blocks'}"]
    with monkeypatch.context() as patch:
        patch.setattr(conversion, "sparsify", lambda model: sys.exit(137))
        with pytest.raises(SystemExit):
            command(*settings)
    assert [path.name for path in tmp_path.iterdir()] == ["blocks"]
    monkeypatch.setattr("gsparse.torch.pruning.model.prune_block", lambda *arguments: pytest.fail("it pruned again"))
    assert "7 of 8 linear layers converted" in command(*settings)


def test_layers_that_stay_dense_are_explained(command, monkeypatch):
    monkeypatch.setattr(converting, "FEWEST_WEIGHTS", 2**16)
    printed = command("method=magnitude", *TEXT)
    assert ("too small" in printed, "speed-up" in printed) == (True, False)


def test_a_large_model_gets_its_own_estimate_and_an_unmeasured_kind_gets_none(monkeypatch, measured):
    monkeypatch.setattr(conversion, "read_layer_rows", lambda folder: measured)
    usual, unmeasured = (conversion.format_speedups([LayerKind(2**26, share)]) for share in (0.5, 0.3))
    assert "times as large" not in " ".join(usual.split())
    assert numbers_of(usual, "gsparse")[-1] < 1 < numbers_of(usual, "gsparse")[0]
    assert re.search(r"^gsparse( +-){9}$", unmeasured, re.MULTILINE)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["output=."], "exists already"),
        (["output=absent/model"], "no folder"),
        (["precision=fp32"], "fp16 or bf16"),
        (["quantize=int3"], "int3"),
        (["sparsity=1.5"], "1.5"),
        (["method=best"], "unknown method"),
        (["recover_tokens=-1"], "recover_tokens"),
        (["recover_tokens=64", "offload=true"], "offload"),
        (["method=magnitude", "resume=blocks"], "magnitude"),
        (["output=new", "resume=new/blocks"], "outside output"),
        (["text=some text.txt"], "it holds 320 tokens"),
        (["model=some text.txt"], "not a checkpoint's folder"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(command, tmp_path, capsys, settings, cause):
    with pytest.raises(SystemExit):
        command(*settings)
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("offload", ["false", "true"])
def test_a_gpu_gives_the_quality_of_the_cpu(command, tmp_path, offload):
    # On a random model, a method that updates the weights turns 16-bit rounding into another mask and perplexity.
    settings = *TEXT, "method=wanda"
    on_cpu = numbers_of(command(*settings), "perplexity")
    printed = command(*settings, "device=cuda", f"offload={offload}", f"output={tmp_path / 'other'}")
    assert numbers_of(printed, "perplexity") == pytest.approx(on_cpu, rel=0.03)
