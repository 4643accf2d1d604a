"""A deliberately weak incumbent, and kernels that a model might offer in its place."""

import json
from dataclasses import replace

import numpy as np
import scipy.sparse

from gsparse.core.precision import FP32
from gsparse.core.refinement import Candidate
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.refine.loop import Task
from gsparse.runtime.emulator import LIKE_H100, Emulator
from gsparse.tuning.planner import Options, Planner

PLAN = {"block": "rows(1)", "narrow": False}  # 256 threads for a row of four nonzeros
PROBLEM = Problem(1, dependent_launch=True)
STAND_IN = Emulator(hardware=replace(LIKE_H100, name="stand-in", emulated=False))  # the library takes it for a GPU

# A thread for each row. A row's nonzeros lie four slots apart, in a box of 1,024.
ENTRY = """
extern "C" __global__ void entry(const __grid_constant__ Params p) {{
  const u32 row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= p.rows) return;
  const u32* columns = reinterpret_cast<const u32*>(p.parts[0].columns) + 1024 * row;
  const float* values = reinterpret_cast<const float*>(p.parts[0].values) + 1024 * row;
  const float* b = p.call.b;
  float* c = p.call.c;
  float sum = 0;
  {before}
  for (int i = 0; i < 16; i += 4) sum += {term};
  {after}
  c[row] = sum;
}}
"""


def matrix(rows=40):
    columns = np.sort((np.arange(rows)[:, None] + [0, 1, 5, 9]) % rows).ravel()
    values = np.random.default_rng(0).uniform(1, 2, 4 * rows).astype(np.float32)
    return scipy.sparse.csr_array((values, columns.astype(np.int32), 4 * np.arange(rows + 1, dtype=np.int32)))


def task(device, A=None, plan=PLAN):
    return task_for(Spmm(to_csr(matrix() if A is None else A, FP32), PROBLEM), device, plan)


def task_for(operation, device, strategy):
    """Return a task whose incumbent is the planner's first proposal, without a search."""
    planner = Planner(operation, device.hardware, Options(strategy))
    return Task(planner, operation.subject(), planner.default_plans, Candidate(planner.default_plans[0]))


def kernel(own_source, before="", after="", term="values[i] * b[columns[i]]", outside=""):
    """Return the fast kernel, with the incumbent's types and with any mischief."""
    return own_source.rpartition('extern "C"')[0] + outside + ENTRY.format(before=before, after=after, term=term)


def source_in(prompt):
    return prompt.partition("```cuda\n")[2].partition("```")[0]


def answer(rows=40, **mischief):
    """Return an item for a server's script, which answers with that kernel."""
    shape = json.dumps({"grid": [-(-rows // 128)], "threads": 128, "shared_bytes": 0})
    return lambda prompt: f"Try this.\n```cuda\n{kernel(source_in(prompt), **mischief)}```\n```json\n{shape}\n```\n"
