"""Reads a model's reply: a kernel with its launch shape, or another plan."""

import json
import re
from typing import Any, NamedTuple

import yaml

from gsparse.core.launch import LaunchConfig
from gsparse.refine.rejection import Rejection
from gsparse.runtime.device import Hardware
from gsparse.runtime.emulator import LARGEST_GRID

MOST_THREADS = 1024
LONGEST_REPLY = 1_000_000  # characters
SHAPE_KEYS = ("grid", "threads", "shared_bytes")
YAML_LABELS, JSON_LABELS = ("yaml", "yml"), ("json", "jsonc", "json5")
# A fence opens at the start of a line or after a colon, so prose may speak of "a ```cuda block".
_BLOCK = re.compile(r"(?m)(?:^[ \t]*+|: )`{3,}+([^`\n]*+)\n(?s:(.*?))(`{3,}|\Z)")


class _Block(NamedTuple):
    label: str
    body: str

    @property
    def is_data(self) -> bool:
        return self.label in JSON_LABELS + YAML_LABELS or (not self.label and self.body.lstrip().startswith("{"))


class KernelAnswer(NamedTuple):
    source: str
    shape: LaunchConfig


class PlanAnswer(NamedTuple):
    plan: Any  # as the model wrote it


def answer_in(text: str, shape: LaunchConfig, hardware: Hardware) -> KernelAnswer | PlanAnswer:
    """The last block of each kind counts. What it does not say of the launch stays as in `shape`."""
    if len(text) > LONGEST_REPLY:
        raise Rejection(f"the reply has more than {LONGEST_REPLY:,} characters")
    blocks = _blocks_in(text.rpartition("</think>")[2])
    kernels = [each.body for each in blocks if not each.is_data and "__global__" in each.body]
    kernels = [each for each in kernels if "#include" in each] or kernels  # the others are excerpts
    data = [each for each in blocks if each.is_data]
    fields = _fields_in(data[-1]) if data else {}
    if "plan" in fields:
        if kernels or len(fields) > 1:
            raise Rejection("the reply has both a plan and a kernel or its shape; give one or the other")
        return PlanAnswer(fields["plan"])
    if not kernels:
        raise Rejection("the reply has no code: give a whole kernel in a ```cuda block, or a plan in a ```json block")
    # Comments often hold arrows and the like. Elsewhere, the compiler will name what stands in for them.
    return KernelAnswer(re.sub(r"[^\x00-\x7f]", "~", kernels[-1]), _shape_from(fields, shape, hardware))


def _blocks_in(text: str) -> list[_Block]:
    """A reply that is nothing but code needs no fences."""
    text = text.replace("\r\n", "\n")
    found = _BLOCK.findall(text)
    if not found and text.lstrip().startswith(("{", "//", "#include")):
        return [_Block("", text)]
    if not all(closing for _, _, closing in found):
        raise Rejection("the reply was cut off inside a code block")
    return [_Block(label.strip().lower(), body) for label, body, _ in found]


def _fields_in(block: _Block) -> dict[str, Any]:
    is_yaml = block.label in YAML_LABELS
    try:
        fields = yaml.safe_load(block.body) if is_yaml else json.loads(re.sub(r"//.*", "", block.body))
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        raise Rejection(f"the last block of data is not {'YAML' if is_yaml else 'JSON'}: {error}") from None
    if not isinstance(fields, dict) or fields.keys() - {"plan", *SHAPE_KEYS}:
        raise Rejection(f"the json block must be an object with the key plan, or with any of {', '.join(SHAPE_KEYS)}")
    return fields


def _shape_from(fields: dict[str, Any], usual: LaunchConfig, hardware: Hardware) -> LaunchConfig:
    grid = fields.get("grid", list(usual.grid))
    x, y, z, *more = [*(grid if isinstance(grid, list) and grid else [grid]), 1, 1]
    if len(more) > 2:
        raise Rejection("grid must be a list of up to three numbers")
    threads, shared_bytes = fields.get("threads", usual.threads), fields.get("shared_bytes", usual.shared_bytes)
    limits = [
        *((f"grid.{axis}", size, 1, most) for axis, size, most in zip("xyz", (x, y, z), LARGEST_GRID, strict=True)),
        ("threads", threads, 1, MOST_THREADS),
        ("shared_bytes", shared_bytes, 0, hardware.shared_bytes),
    ]
    for name, value, least, most in limits:
        if type(value) is not int or not least <= value <= most:
            raise Rejection(f"{name} must be a whole number from {least} to {most}")
    return LaunchConfig((x, y, z), threads, shared_bytes, cluster=usual.cluster)
