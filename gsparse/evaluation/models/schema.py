"""The keys of conf/generate.yaml. Importing this loads no PyTorch."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from gsparse.evaluation.experiments.schema import DeviceChoice


@dataclass
class GenerateConfig:
    model: str = MISSING
    sparsity: Any = None
    method: str = "magnitude"
    quantize: str | None = None
    activations: float | None = None
    text: str | None = None
    calibration_tokens: int = 8192
    test_tokens: int = 8192
    prompt: str = "Explain in two sentences why the sky is blue."
    tokens: int = 64
    batch: int = 1
    precision: list[str] = field(default_factory=list)
    device: DeviceChoice = field(default_factory=DeviceChoice)
    compile: bool = False
    force: bool = False
    report: bool = False
    output: str | None = None
