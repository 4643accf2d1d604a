"""The part that tile and activation plans share when B is so wide that cuBLAS multiplies."""

from gsparse.core.precision import Precision
from gsparse.ops.spmm.family import Program, Step, kernel_step
from gsparse.runtime import cublas
from gsparse.runtime.device import Device, Shape, View
from gsparse.runtime.memory import Need

SQUARE = 256  # One block checks so many rows and columns of C.


def with_recomputation(
    steps: list[Step], source: str, rest: bytes, operand_bytes: int, c: View, precision: Precision, device: Device
) -> Program:
    """Adds the kernel `source`, which computes again whatever is not finite in C.

    Scratch memory holds an operand of `operand_bytes`, the workspace of cuBLAS, and a copy of C if the call reads it.
    """
    blocks = -(-c.rows // SQUARE) * -(-c.columns // SQUARE)
    shape = Shape((blocks, 1, 1), SQUARE, dependent=device.hardware.arch >= 90)
    nbytes = operand_bytes + cublas.WORKSPACE_BYTES
    with_c = nbytes + c.rows * c.columns * precision.itemsize
    return Program([*steps, kernel_step(device, source, shape, precision, rest)], Need(nbytes), Need(with_c))
