"""What every family that multiplies on tensor cores asks of the precision and of the GPU."""

from gsparse.precision import Precision
from gsparse.runtime.device import Hardware


def objection_to_precision(precision: Precision) -> str | None:
    return None if precision.itemsize == 2 else f"tensor cores take fp16 or bf16, not {precision}"


def objection_to_gpu(hardware: Hardware) -> str | None:
    if hardware.arch < 80:
        return f"its tensor-core instructions need sm_80 or later, and this GPU is sm_{hardware.arch}"
    return None
