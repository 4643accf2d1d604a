"""The saved form of an operator: a neutral matrix and a plan as a hint, in safetensors. See docs/library.md."""

import dataclasses
import json
import os
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np
import safetensors.numpy

from gsparse.api.tensor_files import check_checksum, check_version, checksum_of, reading, writing
from gsparse.core.errors import InputError
from gsparse.core.precision import Precision, precision_named
from gsparse.core.xp import expand_offsets
from gsparse.matrices.csr import Csr, Scales
from gsparse.matrices.quantisation import (
    check_density,
    check_saved,
    dequantise,
    pack_integers,
    parse_quantisation,
    unpack_integers,
)
from gsparse.ops.spmm import FAMILIES, family_name, plan_as_data, plan_from_data
from gsparse.ops.spmm.activations.plan import threshold_of, with_threshold
from gsparse.ops.spmm.activations.threshold import checked_threshold
from gsparse.ops.spmm.boxes.notation import CUSTOM
from gsparse.ops.spmm.family import Plan
from gsparse.refine import carrying

FORMAT, VERSION = "gsparse.operator", 1
ORDERS = "csr", "csc", "dense", "other", "unknown"


class Saved(NamedTuple):
    matrix: Csr
    columns: int
    plan: Plan | None
    code: str | None = None  # a language model's kernels, as they were read
    order: str = "unknown"  # This names the order in which the matrix's values were first given.


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    matrix = saved.matrix
    rows, cols = matrix.shape
    if 0 < rows * -(-cols // 8) < matrix.indptr.nbytes + matrix.indices.nbytes:
        mask = np.zeros(matrix.shape, bool)
        mask[expand_offsets(matrix.indptr), matrix.indices] = True
        pattern = {"bitmap": np.packbits(mask, axis=1, bitorder="little")}
    else:
        pattern = {"indptr": matrix.indptr, "indices": matrix.indices}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "shape": json.dumps([rows, cols]),
        "precision": matrix.precision.name,
        "columns": str(saved.columns),
        "order": saved.order,
        "plan": json.dumps(plan_as_data(saved.plan)),
        **carrying.metadata_of(saved.plan),
    }
    if threshold := threshold_of(saved.plan):  # it decides the result, so it is no mere hint
        metadata["threshold"] = repr(threshold)
    weights = {"values": matrix.values}
    if matrix.scales:
        weights = {"values": pack_integers(matrix, matrix.scales), "scales": matrix.scales.values}
        metadata["quantize"] = matrix.quantize
    metadata["checksum"] = checksum_of(metadata, (pattern | weights).items())
    with writing(path) as draft:
        safetensors.numpy.save_file(pattern | weights, draft, metadata)


def read(path: str | os.PathLike[str]) -> Saved:
    with reading(path, "numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") == "gsparse.model":
            raise InputError("it is a saved model, which gsparse.torch.load opens")
        if metadata.get("format") != FORMAT:
            raise InputError("it is not a saved operator; gsparse.read opens a matrix in a safetensors file")
        check_version(metadata, VERSION)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
        rows, cols = json.loads(metadata["shape"])
        columns = int(metadata["columns"])
        if not all(type(size) is int and 0 <= size < 2**31 for size in (rows, cols, columns)) or columns == 0:
            raise ValueError("a size is out of range")
        matrix = _matrix((rows, cols), precision_named(metadata["precision"]), metadata.get("quantize"), tensors)
        threshold = checked_threshold(float(metadata.get("threshold", 0)))
        plan = with_threshold(hint_in(metadata.get("plan", "")), threshold)
        if (order := metadata.get("order", "unknown")) not in ORDERS:
            raise ValueError(f"its order is none of {', '.join(ORDERS)}")
        check_checksum(metadata, tensors.items())
        return Saved(matrix, columns, plan, metadata.get("code"), order)


def hint_in(text: str) -> Plan | None:
    """The saved plan, unless it is damaged. The matrix is whole without it."""
    try:
        plan = plan_from_data(json.loads(text))
    except (RecursionError, ValueError):
        return None
    is_known = plan and _conforms(plan, type(plan)) and plan.name in (*FAMILIES[family_name(plan)].strategies, CUSTOM)
    return plan if is_known else None


def _conforms(value: Any, annotation: Any) -> bool:
    """Whether a value that came from JSON has the type that a plan declares for it, which `objection` relies on."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if origin in (Union, UnionType):
        return any(_conforms(value, choice) for choice in arguments)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        items = arguments[:1] * len(value) if ... in arguments else arguments
        return len(items) == len(value) and all(map(_conforms, value, items))
    if dataclasses.is_dataclass(value):
        return all(_conforms(getattr(value, field.name), field.type) for field in dataclasses.fields(value))
    return type(value) is annotation or (annotation is float and type(value) is int)


def _matrix(shape: tuple[int, int], precision: Precision, quantize: str | None, tensors: dict[str, np.ndarray]) -> Csr:
    def tensor(name: str, dtype: type | np.dtype, *sizes: int) -> np.ndarray:
        if tensors[name].dtype != dtype or tensors[name].shape != sizes:
            raise ValueError(f"{name} has the wrong type or size")
        return tensors[name]

    def filled(pattern: Csr) -> Csr:
        if quantize is None:
            return pattern.with_values(tensor("values", precision.storage, pattern.nnz))
        scales = Scales(parse_quantisation(quantize), tensors["scales"])
        scales.quantisation.check(precision)
        check_saved(tensors["values"], pattern.nnz, scales, shape, precision)
        check_density(pattern)
        return dequantise(pattern, unpack_integers(tensors["values"], pattern.nnz, scales.quantisation), scales)

    rows, cols = shape
    if "bitmap" in tensors:
        bitmap = tensor("bitmap", np.uint8, rows, -(-cols // 8))
        if bitmap.size == 0:  # it could claim billions of rows at no cost
            raise ValueError("the bitmap is empty")
        mask = np.unpackbits(bitmap, axis=1, count=cols, bitorder="little").view(bool)
        return filled(Csr.from_dense(mask, mask, precision))
    indptr = tensor("indptr", np.int64, rows + 1)
    if indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        raise ValueError("the row offsets do not rise from 0")
    indices = tensor("indices", np.int32, indptr[-1])
    if ((indices < 0) | (indices >= cols)).any() or (np.diff(expand_offsets(indptr) << 31 | indices) <= 0).any():
        raise ValueError("the column indices are out of range or out of order")
    return filled(Csr(shape, indptr, indices, indices, precision))
