"""Sparse and quantised weights in safetensors files read as the numbers that they stand for, or are refused."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from gsparse.core.errors import InputError
from gsparse.matrices.formats import compressed_tensors
from gsparse.matrices.reading import read

OLD_FORMATS = Path(__file__).parent / "checkpoints"
FP8 = ml_dtypes.float8_e4m3fn
CODES = np.array([[1, 0, -3, 4], [0, 6, 0, -8]], np.int8)
SCALES = np.array([[0.5], [0.25]], np.float32)
WORDS = np.ones((2, 4), np.int32)
BITMASK = {
    "compressed": CODES[CODES != 0].astype(np.float16),
    "bitmask": np.packbits(CODES != 0, axis=1, bitorder="little"),
    "shape": np.array(CODES.shape),
    "row_offsets": np.array([0, 3]),
}
PACKED = {
    "weight_packed": np.array([[0xF9898989], [0x98989898]], np.uint32).view(np.int32),
    "weight_shape": np.array([2, 8]),
    "weight_scale": SCALES,
}


@pytest.fixture
def saved(tmp_path):
    def save(parts, config=None, layer="proj.", name="model.safetensors"):
        save_file({layer + part: np.array(array, order="C") for part, array in parts.items()}, tmp_path / name)
        if config:
            (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return tmp_path / name

    return save


def config_of(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def assert_reads_as(expected, path, tensor=None):
    A = read(path, tensor=tensor)
    np.testing.assert_array_equal(A.toarray(), expected)
    assert A.nnz == np.count_nonzero(expected)


def test_what_old_versions_of_compressed_tensors_wrote():
    with np.load(OLD_FORMATS / "expected.npz") as expected:
        assert len(expected) == 9
        for layer, weight in expected.items():
            assert_reads_as(weight, OLD_FORMATS / "stored.safetensors", f"{layer}.weight")


@pytest.mark.parametrize(
    ("form", "scale_shape", "settings"),
    [
        *(
            ("pack-quantized", (40, 3), {"num_bits": bits, "group_size": 32, "symmetric": symmetric})
            for bits in (2, 3, 4, 5, 8)
            for symmetric in (True, False)
        ),
        ("pack-quantized", (40, 1), {"num_bits": 4, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", (1,), {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
        ("int-quantized", (40, 1), {"strategy": "channel"}),
        ("int-quantized", (40, 6), {"group_size": 16, "symmetric": False}),
        ("float-quantized", (1,), {"type": "float", "strategy": "tensor"}),
        ("float-quantized", (3, 2), {"type": "float", "strategy": "block", "block_structure": [16, 64]}),
    ],
)
def test_what_compressed_tensors_writes(tmp_path, monkeypatch, form, scale_shape, settings):
    library, torch = pytest.importorskip("compressed_tensors.quantization"), pytest.importorskip("torch")
    from compressed_tensors.compressors import BaseCompressor
    from safetensors.torch import save_file

    monkeypatch.setattr(compressed_tensors, "_SLAB_ELEMENTS", 1000)
    torch.manual_seed(0)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=library.QuantizationArgs(**settings))
    state = {"weight": torch.randn(40, 96), "weight_scale": (torch.rand(scale_shape) + 1) / 2**scheme.weights.num_bits}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-2, 2, scale_shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored, path = compressor.compress(state, scheme), tmp_path / "model.safetensors"
    save_file({f"proj.{part}": tensor.contiguous() for part, tensor in stored.items()}, path)
    expected = compressor.decompress(stored, scheme)["weight"].numpy()
    if "block_structure" not in settings:
        assert_reads_as(expected, path)
    config = config_of(**scheme.weights.model_dump(mode="json"))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    assert_reads_as(expected, path)


@pytest.mark.parametrize("dtype", [FP8, ml_dtypes.float8_e5m2, np.int8])
def test_eight_bits_with_and_without_a_scale(saved, dtype):
    assert_reads_as(CODES, saved({"weight": CODES.astype(dtype)}))
    others = {"bias": np.ones(2), "input_scale": np.ones(1), "input_zero_point": np.ones(1, np.int8)}
    for scales in SCALES, SCALES.astype(ml_dtypes.bfloat16), SCALES.ravel():
        assert_reads_as(CODES * SCALES, saved({"weight": CODES.astype(dtype), "weight_scale": scales} | others))
    assert_reads_as(CODES * 2, saved({"w": CODES.astype(dtype), "w_scale": np.float32(2)}, layer=""))


def test_a_weight_that_was_calibrated_but_not_compressed_is_not_scaled(saved):
    assert_reads_as(CODES, saved({"weight": CODES.astype(np.float16), "weight_scale": SCALES}))


def test_microscaling_stores_exponents(saved):
    path = saved({"weight": CODES.astype(FP8), "weight_scale": np.array([[127, 128], [126, 129]], np.uint8)})
    assert_reads_as(CODES * [[1, 1, 2, 2], [0.5, 0.5, 4, 4]], path)


@pytest.mark.parametrize(
    ("shape", "block", "is_declared"),
    [((256, 384), 128, False), ((192, 300), 128, False), ((192, 256), 128, False), ((24, 24), 16, True)],
)
def test_block_scales(saved, shape, block, is_declared):
    scales = np.random.default_rng(0).random([-(-side // block) for side in shape], np.float32)
    config = {"quant_method": "fp8", "weight_block_size": [block, block]} if is_declared else None
    path = saved({"weight": np.full(shape, 2, FP8), "weight_scale_inv": scales}, config)
    assert_reads_as(2 * scales.repeat(block, 0).repeat(block, 1)[: shape[0], : shape[1]], path)


@pytest.mark.parametrize("layer", ["proj.", "proj.weight."])
def test_the_names_of_a_weight_and_of_its_parts(saved, layer):
    path = saved(BITMASK, layer=layer)
    for name in None, "proj", "proj.weight", f"{layer}compressed":
        assert_reads_as(CODES, path, name)
    for part in "bitmask", "shape", "row_offsets":
        with pytest.raises(InputError, match=r"is no matrix, but a part of the compressed weight 'proj\.weight'"):
            read(path, tensor=layer + part)


def test_a_scale_is_no_matrix(saved):
    with pytest.raises(InputError, match="is no matrix"):
        read(saved({"weight": CODES, "weight_scale": SCALES}), tensor="proj.weight_scale")


def test_tensors_whose_names_only_resemble_parts_are_matrices(saved):
    names = ["weight_ih_l0", "weight_orig", "compressed", "shape", "scales"]
    path = saved({name: CODES * float(index) for index, name in enumerate(names)}, layer="")
    for index, name in enumerate(names):
        assert_reads_as(CODES * index, path, name)


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"qweight": WORDS, "qzeros": WORDS, "scales": SCALES, "g_idx": WORDS[0]}, "GPTQ or AWQ"),
        ({"weight": np.ones((4, 1), np.uint8), "weight.absmax": SCALES[0]}, "bitsandbytes"),
        ({"weight": np.ones((4, 1), np.float16), "weight.absmax": SCALES[0]}, "bitsandbytes"),
        ({"weight": CODES, "SCB": SCALES.ravel()}, "bitsandbytes"),
        ({"weight_packed": CODES.view(np.uint8), "weight_scale": SCALES, "weight_global_scale": SCALES[0]}, "NVFP4"),
        ({"weight_packed": CODES.view(np.uint8), "weight_scale": CODES.view(np.uint8)}, "MXFP4"),
        ({"weight_packed": WORDS, "scale_packed": SCALES, "meta": CODES}, "Marlin"),
        ({"weight": WORDS.view(np.uint32), "scales": SCALES, "biases": SCALES}, "not supported|is no matrix"),
        ({"weight": CODES.view(np.uint8), "weight_scale": SCALES[0]}, "packed into uint8|is no matrix"),
        ({"weight": CODES.astype(FP8), "scale_weight": SCALES[0]}, "'scale_weight'|is no matrix"),
        ({"weight": CODES, "weights_scaling_factor": SCALES.ravel()}, "'weights_scaling_factor'|is no matrix"),
    ],
)
def test_no_tensor_of_another_packed_format_passes_for_a_matrix(saved, parts, named):
    path = saved(parts)
    for name in None, "proj.weight", *(f"proj.{part}" for part in parts):
        with pytest.raises(InputError, match=named):
            read(path, tensor=name)


@pytest.mark.parametrize(
    ("parts", "config", "cause"),
    [
        (BITMASK | {"compressed": np.ones(4)}, None, "marks 5 elements, but it has 4 values"),
        (BITMASK | {"shape": np.array([2, 9])}, None, "does not fit 2 x 9"),
        (BITMASK | {"row_offsets": np.array([0, 2])}, None, "row offsets do not match"),
        ({"bitmask": BITMASK["bitmask"]}, None, "'shape' is missing"),
        ({"weight_scale": SCALES}, None, "'weight' is missing"),
        (PACKED | {"weight_shape": np.array([2, 80])}, None, "do not hold 80 codes"),
        (PACKED, config_of(num_bits=8), "do not hold 8 codes of 8 bits"),
        (PACKED, config_of(num_bits=4, symmetric=False), "'weight_zero_point' is missing"),
        (PACKED | {"weight_packed": WORDS[:, :1]}, None, "could be packed in several ways"),
        (PACKED | {"weight_g_idx": np.arange(8)}, None, "weight_g_idx must give one of 1 groups"),
        (PACKED | {"weight_zero_point": CODES}, None, "zero points of shape"),
        ({"weight": CODES}, config_of(num_bits=8), "its scales are missing"),
        ({"weight": CODES, "weight_scale": np.ones(3)}, None, "do not fit its 2 rows"),
        ({"weight": CODES, "weight_scale": np.float32(3e38)}, None, "overflow float32"),
        ({"weight": np.ones((24, 24), FP8), "weight_scale": np.ones((2, 2))}, None, "do not tell the blocks"),
    ],
)
def test_parts_that_do_not_add_up(saved, parts, config, cause):
    with pytest.raises(InputError, match=rf"cannot decode 'proj\.weight': .*{cause}"):
        read(saved(parts, config))


@pytest.mark.parametrize("has_index", [False, True])
def test_a_weight_whose_scale_is_in_another_shard(saved, tmp_path, has_index):
    names = ["a.safetensors", "b.safetensors"] if has_index else [f"m-0000{n}-of-00002.safetensors" for n in (1, 2)]
    first, second = saved({"weight": CODES}, name=names[0]), saved({"weight_scale": SCALES}, name=names[1])
    if has_index:
        index = {"weight_map": {"proj.weight": names[0], "proj.weight_scale": names[1]}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_reads_as(CODES * SCALES, first)
    second.unlink()
    with pytest.raises(InputError, match="missing"):
        read(first)


def test_codes_and_scales_are_available_before_they_are_multiplied():
    weight = compressed_tensors.decode(PACKED, {})
    assert (weight.bits, weight.zero_points) == (4, None)
    assert weight.codes.tolist() == [[1, 0, 1, 0, 1, 0, 1, 7], [0, 1] * 4]
    assert np.array_equal(weight.scales, SCALES)
