"""Layers of a trained language model, whose magnitude masks are less even than generated ones."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import scipy.sparse

from gsparse.matrices.pruning import pruning_mask
from gsparse.runtime.devices import open_device
from tests.products import WIDTHS, assert_within_rounding, on_device, untuned

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LAYERS = ["model.layers.0.self_attn.q_proj.weight", "model.layers.16.mlp.down_proj.weight"]


@pytest.fixture(scope="module")
def checkpoint():
    """Find the model's weights. A copy in the data folder serves machines without a network."""
    folder = os.environ.get("GSPARSE_DATA")
    if folder and (copy := Path(folder, "smollm2-360m.safetensors")).exists():
        return copy
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.mark.parametrize(
    "where", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("sparsity", "format"), [(0.5, "tile_bitmap"), (0.9, "tile_delta")])
def test_a_layer_pruned_by_magnitude(checkpoint, where, layer, sparsity, format):
    with safetensors.safe_open(checkpoint, "numpy") as tensors:
        weights = tensors.get_tensor(layer).astype(np.float64)
    matrix = scipy.sparse.csr_array(weights * pruning_mask(weights, "magnitude", sparsity))
    op = untuned(matrix, where, format, "bf16")

    B = np.random.default_rng(0).standard_normal((matrix.shape[1], WIDTHS["bf16"]))
    B = B.astype(ml_dtypes.bfloat16).astype(np.float64)
    result = op @ on_device(open_device(where), B, op.dtype)
    assert_within_rounding(result, matrix @ B, abs(matrix) @ abs(B), np.diff(matrix.indptr)[:, None])
