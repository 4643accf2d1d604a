"""Finds the weights in a safetensors checkpoint, where one weight may be several tensors in several shards."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from gsparse.core.errors import InputError
from gsparse.matrices.formats.compressed_tensors import BITMASK_PARTS, QuantisedWeight, decode, holds_codes

_DTYPES: dict[str, np.dtype] = {
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
# These formats are not decoded. Each is recognised by a tensor that only its layers have.
_UNSUPPORTED = {
    "qweight": "GPTQ or AWQ",
    "qzeros": "GPTQ or AWQ",
    "weight.absmax": "bitsandbytes",
    "weight.quant_map": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "codebooks": "AQLM",
    "weight._data": "Quanto",
    "weight._data._data": "Quanto",
    "_weight_qdata": "torchao",
    "scale_packed": "Marlin 2:4",
    "weight_global_scale": "NVFP4",
    "weight_scale_2": "NVFP4",
    "weight_codebook": "a codebook",
}
_VALUE_PARTS = ("weight", "weight_packed", "compressed")
_LAYER_AND_PART = re.compile(r"(|.*?\.)(weight\..*|[^.]*)", re.DOTALL)
_SUFFIXED = re.compile(r"(.+)_(packed|shape|scales?|scale_inv|zero_point|g_idx)")
_QUANTISER_STATE = re.compile(r"(?!input|output|act|[qkv]_|bias$).*(scale|scaling|zero|biases).*|weight[._].*")
_SHARD_NAME = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_MOST_SHARDS = 10_000


@dataclass(frozen=True)
class _Tensor:
    path: Path
    type_name: str
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def holds_codes(self) -> bool:
        return self.type_name not in _DTYPES or holds_codes(_DTYPES[self.type_name])

    def load(self) -> np.ndarray:
        """Read the tensor from its bytes, because safetensors' own reader for NumPy has no FP8."""
        if self.type_name not in _DTYPES:
            raise InputError(f"tensors of type {self.type_name} are not supported")
        content = np.fromfile(self.path, np.uint8, self.stop - self.start, offset=self.start)
        return content.view(_DTYPES[self.type_name]).reshape(self.shape)


class Checkpoint:
    """One file, with the shards and the config.json beside it. A weight has the name that it has in the model."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.metadata, own = _header(path)
        self._index, shards = _other_shards(path)
        self._tensors, self._lacks_shards = dict(own), False
        for shard in shards:
            try:
                self._tensors = _header(shard)[1] | self._tensors
            except (OSError, safetensors.SafetensorError):
                self._lacks_shards = True  # This matters only to a weight that has a part there.
        self._roles = _assign_roles(self._tensors)
        self._parts: dict[str, dict[str, _Tensor]] = defaultdict(dict)
        for key, (name, part) in self._roles.items():
            self._parts[name][part] = self._tensors[key]
        self.names = dict.fromkeys(self._roles[key][0] for key in sorted(own)).keys()

    def matrices(self) -> list[str]:
        """Return the names of the weights that are two-dimensional or compressed."""
        plain = {name: parts["weight"] for name, parts in self._parts.items() if "weight" in parts}
        return [name for name in self.names if name not in plain or len(plain[name].shape) == 2]

    def resolve_name(self, key: str) -> str:
        """Return a weight's name, given that name, its layer's name, or the name of the tensor with its values."""
        if key not in self._roles:
            return f"{key}.weight" if f"{key}.weight" in self.names else key
        name, part = self._roles[key]
        self._check_supported(name)
        if part not in _VALUE_PARTS:
            raise InputError(f"{key!r} is no matrix, but a part of the compressed weight {name!r}; ask for that")
        return name

    def weight(self, name: str) -> np.ndarray:
        """Return a weight as a dense array, decompressed and dequantised."""
        self._check_supported(name)
        parts = self._parts[name]
        try:
            if parts.keys() == {"weight"} and not parts["weight"].holds_codes:
                return parts["weight"].load()
            config = _quantization_config(self._path.with_name("config.json"))
            self._check_complete(name, config)
            weight = decode({part: tensor.load() for part, tensor in parts.items()}, config)
            return weight.dequantised() if isinstance(weight, QuantisedWeight) else weight
        except InputError as error:
            raise InputError(f"cannot decode {name!r}: {error}") from None

    def _check_supported(self, name: str) -> None:
        parts = self._parts[name]
        formats = [_UNSUPPORTED[part] for part in parts if part in _UNSUPPORTED]
        if "weight_packed" in parts and parts["weight_packed"].type_name == "U8":
            formats.append("MXFP4, MXFP6 or NVFP4")
        if formats:
            raise InputError(
                f"{name!r} is quantised with {formats[0]}, which is not supported; save the model dequantised"
            )

    def _check_complete(self, name: str, config: Mapping[str, Any]) -> None:
        """Refuse a weight that may lack its scales or zero points, since its bare codes would pass for a matrix."""
        parts, layer = self._parts[name], name.removesuffix("weight")
        for key, shard in self._index.items():
            if key.startswith(layer) and key not in self._tensors and not key.endswith("bias"):
                raise InputError(f"its tensor {key!r} is in {shard!r}, which is missing or damaged")
        if not any(parts[part].holds_codes for part in _VALUE_PARTS if part in parts):
            return
        lacks_shards = self._lacks_shards and not self._index
        is_scaled = any("scale" in part for part in parts)
        if not is_scaled and name.endswith("weight") and (lacks_shards or config.get("quant_method")):
            raise InputError("it holds the codes of a quantised model, but its scales are missing; is a shard absent?")
        if lacks_shards:
            for part in {part for _, part in self._roles.values()} & {"weight_zero_point", "weight_g_idx"} - set(parts):
                raise InputError(f"its tensor {part!r} may be in a shard that is missing")


def _header(path: Path) -> tuple[dict[str, str], dict[str, _Tensor]]:
    with path.open("rb") as file, safetensors.safe_open(path, "np"):  # Opening it checks the header.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    return metadata, {
        key: _Tensor(path, entry["dtype"], tuple(entry["shape"]), *(start + end for end in entry["data_offsets"]))
        for key, entry in header.items()
    }


def _other_shards(path: Path) -> tuple[dict[str, str], list[Path]]:
    """Return each tensor's shard, if an index lists this file, and the other shards, whether or not they exist."""
    for index in sorted(path.parent.glob("*.safetensors.index.json")):
        shard_of = _json_in(index).get("weight_map", {})
        if path.name in (names := set(shard_of.values())):
            return shard_of, [path.parent / name for name in sorted(names - {path.name})]
    if not (match := _SHARD_NAME.fullmatch(path.name)):
        return {}, []
    numbers = (number for number in range(1, min(int(match[4]), _MOST_SHARDS) + 1) if number != int(match[2]))
    return {}, [path.with_name(f"{match[1]}{number:0{len(match[2])}}{match[3]}") for number in numbers]


def _quantization_config(path: Path) -> Mapping[str, Any]:
    config = _json_in(path) if path.is_file() else {}
    holders = config, config.get("text_config") or {}
    keys = "quantization_config", "compression_config"
    return next((holder[key] for holder in holders for key in keys if holder.get(key)), {})


def _json_in(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"the {path.name} beside it cannot be read: {error}") from None


def _assign_roles(tensors: Mapping[str, _Tensor]) -> dict[str, tuple[str, str]]:
    """Map each tensor to the weight that it belongs to and the part that it is. A plain one is its own `weight`."""
    splits = {key: (match[1], match[2]) for key in tensors if (match := _LAYER_AND_PART.fullmatch(key))}
    unsupported = {layer for layer, part in splits.values() if part in _UNSUPPORTED}
    masked = {
        layer
        for layer, part in splits.values()
        if part.removeprefix("weight.") == "bitmask" or (layer and part.removeprefix("weight.") == "compressed")
    }
    codes = {key for key, tensor in tensors.items() if tensor.holds_codes and len(tensor.shape) > 1}

    def role(key: str, layer: str, part: str) -> tuple[str, str]:
        weight = f"{layer}weight"
        if layer in masked and part.removeprefix("weight.") in BITMASK_PARTS:
            return weight, part.removeprefix("weight.")
        if layer in unsupported and part != "bias":
            return weight, part
        if (match := _SUFFIXED.fullmatch(key)) and (match[1] == weight or match[1] in codes):
            return match[1], f"weight_{match[2]}"
        if weight in codes and _QUANTISER_STATE.fullmatch(part):
            return weight, part
        return key, "weight"

    return {key: role(key, *split) for key, split in splits.items()}
