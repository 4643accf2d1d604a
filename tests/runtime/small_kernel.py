"""Kernels of a few lines, whose parameters are all arrays."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest

from gsparse.core.launch import LaunchConfig
from gsparse.core.xp import to_host
from gsparse.runtime.device import View


@dataclass(frozen=True)
class SmallKernel:
    """`body` sees the pointers that `arrays` declares as members of `p`, and knows `t`, `lane`, `warp` and `shared`."""

    arrays: str
    body: str
    arch: int = 75  # This is the oldest GPU that runs the kernel.
    helpers: str = ""

    def definition(self, name):
        return f"""{self.helpers}
struct Params {{ {self.arrays}; }};
extern "C" __global__ void __launch_bounds__(1024) {name}(const __grid_constant__ Params p) {{
  [[maybe_unused]] const u32 t = threadIdx.x, lane = t % 32, warp = t / 32, shared = shared_address(shared_memory());
  {self.body}
}}
"""

    @property
    def source(self):
        return '#include "device.cuh"\n' + self.definition("entry")

    def run(self, device, *arrays, threads=32, grid=(1, 1, 1), shared_bytes=0):
        """Launch the kernel on copies of `arrays`, and return the last copy."""
        if device.hardware.arch < self.arch:
            pytest.skip(f"needs sm_{self.arch}")
        copies = [device.xp.asarray(np.array(array, order="C")) for array in arrays]
        pointers = [View.of(copy.reshape(1, -1)).pointer for copy in copies]
        launch = device.launcher(self.source, LaunchConfig(grid, threads, shared_bytes))
        launch(struct.pack(f"{len(pointers)}P", *pointers), 0)
        return to_host(copies[-1])
