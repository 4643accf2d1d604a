"""Writes the formats that only old versions of compressed-tensors can. Run it with version 0.14.0.1.

`stored.safetensors` holds a layer for each format, and `expected.npz` what that version decodes them to.
"""

from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import BitmaskTensor, Sparse24BitMaskTensor, pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize
from safetensors.torch import save_file

ROWS, COLS = 6, 80


def main():
    torch.manual_seed(0)
    stored, expected = {}, {}
    weight = torch.randn(ROWS, COLS) * (torch.rand(ROWS, COLS) < 0.4)
    scale = torch.rand(ROWS, 1) / 8 + 0.05
    for kind, form in {"bitmask": BitmaskTensor, "two_four": Sparse24BitMaskTensor}.items():
        for dtype in torch.bfloat16, torch.int8, torch.float8_e4m3fn:
            layer, is_quantised = f"{kind}_{str(dtype).removeprefix('torch.')}", dtype.itemsize == 1
            tensor = form.from_dense((weight / scale if is_quantised else weight).to(dtype))
            stored |= tensor.dict(layer)
            tensor.compressed = tensor.compressed.float()
            expected[layer] = tensor.decompress() * (scale if is_quantised else 1)
            if is_quantised:
                stored[f"{layer}.weight_scale"] = scale

    scale = torch.rand(ROWS, COLS // 16) / 2 + 0.25
    g_idx = (torch.randperm(COLS) // 16).int()
    for bits in 3, 4, 6:
        layer, args = f"reordered_{bits}", QuantizationArgs(num_bits=bits, symmetric=False, group_size=16)
        zero_point = torch.randint(-2, 3, scale.shape, dtype=torch.int8)
        codes = quantize(weight, scale, zero_point, args, torch.int8, g_idx)
        expected[layer] = dequantize(codes, scale, zero_point, args, g_idx=g_idx)
        stored |= {
            f"{layer}.weight_packed": pack_to_int32(codes, bits),
            f"{layer}.weight_zero_point": pack_to_int32(zero_point, bits, packed_dim=0),
            f"{layer}.weight_shape": torch.tensor(weight.shape),
            f"{layer}.weight_scale": scale,
            f"{layer}.weight_g_idx": g_idx,
        }
    folder = Path(__file__).parent
    save_file({key: tensor.contiguous().clone() for key, tensor in stored.items()}, folder / "stored.safetensors")
    np.savez_compressed(folder / "expected.npz", **{layer: tensor.numpy() for layer, tensor in expected.items()})


if __name__ == "__main__":
    main()
