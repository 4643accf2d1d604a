"""A sample of the sources of every family of kernels, for tests of compilers and architectures."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from gsparse.core.precision import BF16, FP16, FP32, FP64, PRECISIONS
from gsparse.matrices.convert import to_csr
from gsparse.ops.attention import appending, selection
from gsparse.ops.attention import operation as attention
from gsparse.ops.attention.prefill import plan as prefill
from gsparse.ops.attention.prefill.estimate import estimate_program
from gsparse.ops.cg import iteration as cg
from gsparse.ops.collectives import launch as collectives
from gsparse.ops.experts import launch as experts
from gsparse.ops.graphs import designs
from gsparse.ops.graphs.launch import Kernel
from gsparse.ops.sddmm import operation as sddmm
from gsparse.ops.spgemm.launch import Kernels, list_source
from gsparse.ops.spgemm.phases import INT32
from gsparse.ops.spgemm.plan import Tiling, general_plan
from gsparse.ops.spmm.activations import launch as activations
from gsparse.ops.spmm.activations.launch import Schedule
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.baselines.cast import cast_source
from gsparse.ops.spmm.split.plan import SplitPlan
from gsparse.ops.spmm.tiles import launch as tiles
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.ops.spmm.wgmma import launch as wgmma
from gsparse.ops.spmm.wgmma.plan import WgmmaPlan
from gsparse.runtime.emulator import LIKE_H100, Emulator
from gsparse.runtime.nvcc import has_sparse_wgmma
from tests.matrix_cases import with_split_rows
from tests.planning import shortlist, sources_of_plan
from tests.products import CUDA_CORE_STRATEGIES, WIDTHS


def hardware_of(arch):
    """It keeps an H100's limits, as a source does that was exported there and is compiled for another GPU."""
    return replace(LIKE_H100, arch=arch)


def boxes_sources(arch):
    for index, strategy in enumerate(CUDA_CORE_STRATEGIES):
        precision = ("fp32", "fp16", "fp64", "bf16")[index % 4]
        matrix, problem = to_csr(with_split_rows(), PRECISIONS[precision]), Problem(WIDTHS[precision])
        plan = shortlist(matrix, problem, hardware_of(arch), strategy)[0]
        yield from sources_of_plan(plan, matrix, problem, hardware_of(arch))


def spgemm_sources(arch):
    hardware = hardware_of(arch)
    kernels = Kernels(Emulator(hardware=hardware), general_plan(hardware, FP32), FP32, INT32)
    binned = [kernel.source for kernel in (*kernels.counting, *kernels.filling, kernels.survey, kernels.regroup)]
    return [*binned, list_source(Tiling(256, 15), FP32, "int")]


def sddmm_sources(arch):
    return [sddmm.source(BF16, 32, 8), sddmm.source(FP32, 1, 1)]


def cg_sources(arch):
    return [cg.source_of(step, real) for step in cg.STEPS for real in ("float", "double")]


def collectives_sources(arch):
    elements = collectives.Element(2, "bf16"), collectives.Element(8)
    return [collectives.source_of(step, element) for step in collectives.STEPS for element in elements]


def graphs_sources(arch):
    types = (FP32, 4), (BF16, 8), (FP64, 2)
    for index, design in enumerate(designs.FOR_FEATURES):
        yield Kernel(design, *types[index % 3], design.optional).source
    yield from (Kernel(design, FP64, 1).source for design in designs.FOR_SINGLES + designs.FOR_LAYERS)


def split_sources(arch):
    for plan, precision in ((SplitPlan(warps=1, panel=8), FP16), (SplitPlan(height=32, panel=64), BF16)):
        yield from sources_of_plan(plan, to_csr(np.eye(2), precision), Problem(plan.panel), hardware_of(arch))


def tiles_sources(arch):
    plans = [
        TilesPlan("tile_2_4", resident=32),
        *(TilesPlan(format) for format in FORMATS),
        TilesPlan("tile_2_4", quantize="int4"),
        TilesPlan("tile_bitmap", quantize="int8"),
        TilesPlan("tile_block", expand=True),
        TilesPlan("tile_2_4", quantize="fp8-dynamic"),
        TilesPlan("tile_bitmap", quantize="fp8"),
    ]
    if arch == 90:
        plans += [
            TilesPlan(format, row_warps=4, split=2, bulk=True, cluster=True, warpgroup=True)
            for format in ("tile_bitmap", "tile_delta")
        ]
    view, vector = Problem(8, "column").view(64), Problem(1).view(64)
    yield from (tiles.render_source(plan, (FP16, BF16)[index % 2], view, view) for index, plan in enumerate(plans))
    yield tiles.render_source(TilesPlan("tile_delta", vector=True), FP16, vector, vector)
    yield tiles.recomputing_source(TilesPlan("tile_2_4", quantize="int4"), FP16)
    yield tiles.rounding_for(view, FP16).source


def wgmma_sources(arch):
    plans = [
        WgmmaPlan("tile_bitmap", 64, consumers=4, k_groups=2, cluster=2),
        WgmmaPlan("tile_delta", 256, multicast=2, undo=4),
        WgmmaPlan("tile_2_4", quantize="int4"),
        WgmmaPlan("tile_2_4", depth=2, quantize="fp8-dynamic"),
    ]
    plans = [plan for plan in plans if plan.name != "tile_2_4" or has_sparse_wgmma()]
    views = Problem(64, "column").view(64), Problem(64).view(64)
    return [wgmma.render_source(plan, (FP16, BF16)[i % 2], views[i % 2], views[0]) for i, plan in enumerate(plans)]


def activations_sources(arch):
    view = Problem(16).view(4096)
    return [
        activations.source(Schedule(16, 128), BF16, view),
        activations.wide_source(FP16, view),
        activations.recomputing_source(FP16),
    ]


def experts_sources(arch):
    view = Problem(8, "column").view(64)
    return [
        experts.tile_source(TilesPlan("tile_2_4", k_warps=8), FP16, view, view),
        experts.DirectoryKernel(SimpleNamespace(launcher=lambda source, shape: print), 2, 8, "predictor").source,
        experts.copier_source(),
        experts.unlocker_source(),
        experts.dense_source((64, 64), BF16),
    ]


def attention_sources(arch):
    hardware, plain = hardware_of(arch), attention.Problem(1, 1, 8, 2, 128, 16, 4, budget=3)
    quantised = replace(plain, tokens=3, dim=64, keys="int8", values="int4-g32", memory=0.5)
    for problem, precision in ((plain, BF16), (quantised, FP16)):
        yield from attention.DecodePlan(8, 3, 2 * (arch >= 90)).program(problem, precision, hardware).sources
        yield from appending.append_program(problem, precision, hardware, with_bounds=True).sources
        yield from selection.Selection().program(problem, precision, hardware).sources


def prefill_sources(arch):
    hardware = hardware_of(arch)
    for dim, precision in ((128, BF16), (64, FP16)):
        prompt = prefill.Problem(1, 2, 1, 64, 64, dim)
        yield from prefill.PrefillPlan.usual(prompt.dim, hardware).program(prompt, precision, hardware).sources
        yield from estimate_program(prompt, precision, hardware, 0.5, rows=32).sources


ON_CUDA_CORES = {
    "baselines": lambda arch: [cast_source(FP16), cast_source(BF16)],
    "boxes": boxes_sources,
    "spgemm": spgemm_sources,
    "sddmm": sddmm_sources,
    "cg": cg_sources,
    "collectives": collectives_sources,
    "graphs": graphs_sources,
}
FAMILIES = ON_CUDA_CORES | {
    "split": split_sources,
    "tiles": tiles_sources,
    "wgmma": wgmma_sources,
    "activations": activations_sources,
    "experts": experts_sources,
    "attention": attention_sources,
    "prefill": prefill_sources,
}


def families_for(*archs):
    """Returns the pairs of a family and an architecture that it serves."""
    pairs = [(family, arch) for arch in archs for family in (FAMILIES if arch >= 80 else ON_CUDA_CORES)]
    return [(family, arch) for family, arch in pairs if family != "wgmma" or arch == 90]


def sources_of(family, arch):
    return list(dict.fromkeys(FAMILIES[family](arch)))
