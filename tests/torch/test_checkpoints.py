"""Models as transformers opens them from quantised checkpoints, or spreads them over devices."""

import gc
import weakref

import pytest
import torch

import gsparse
from gsparse.torch import prune, sparsify
from tests.torch.tiny import assert_near, language_model, logits, write_quantised

transformers = pytest.importorskip("transformers")
opened = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_a_quantised_checkpoint_is_refused_with_advice_that_works(scheme, tmp_path):
    write_quantised(tmp_path, scheme)
    model = opened(tmp_path)
    for step in prune, sparsify:
        with pytest.raises(gsparse.Error, match=r"q_proj cannot.* quantised.*dequantize=True"):
            step(model)
    logits(model)  # The first call unpacks the weights.
    with pytest.raises(gsparse.Error, match="dequantize=True"):
        sparsify(model)

    model = opened(tmp_path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    expected = logits(model)
    assert sum(row.converted for row in sparsify(model, force=True)) == 7
    assert_near(logits(model), expected, 10)


def test_with_a_device_map_the_layers_in_memory_are_converted_and_freed(tmp_path):
    pytest.importorskip("accelerate")
    dense = language_model("llama")
    prune(dense)
    dense.save_pretrained(tmp_path)
    places = {"model.layers.1": "disk"}
    places |= dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = opened(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    mlp = model.model.layers[0].mlp
    hook, replaced, forward = mlp.up_proj._hf_hook, weakref.ref(mlp.up_proj), mlp.down_proj.forward
    mlp.down_proj.forward = lambda x: forward(x)
    gc.disable()
    try:
        report = sparsify(model, force=True)
        assert replaced() is None
    finally:
        gc.enable()
    assert [row.converted for row in report] == [True] * 6 + [False] * 9
    assert (report[6].reason, report[7].reason) == (
        "it has hooks, which would be lost",
        f"its weights are {torch.float32} on meta",
    )
    assert mlp.up_proj._hf_hook is hook
    assert_near(logits(model), logits(dense), 10)
