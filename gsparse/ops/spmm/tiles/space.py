"""The tile plans worth trying: the formats that suit a pattern, each with the launches that suit the problem."""

import math
from dataclasses import replace

from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.family import Problem
from gsparse.ops.spmm.tiles import schedules
from gsparse.ops.spmm.tiles.encoding import tile_counts
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.formats.format import TILE
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.ops.spmm.tiles.structure import structure_of
from gsparse.runtime.device import Hardware


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[TilesPlan]:
    plans = []
    for name in _formats(matrix, hardware) if strategy == "auto" else [strategy]:
        plan = TilesPlan(name, bulk=hardware.arch == 90, undo=_rounds_to_undo(matrix) if name == "tile_delta" else 0)
        plan = replace(plan, quantize=matrix.quantize)
        if plan.unsupported(matrix, hardware):
            plans.append(plan)
            continue
        if problem.columns >= schedules.EXPAND_FROM and not hardware.emulated:
            plans.append(replace(plan, expand=True))
        if problem.columns < schedules.always_expand_from(plan) or hardware.emulated:
            b, tile = problem.view(matrix.shape[1]), _largest_tile(matrix, plan)
            plans += _varied(schedules.ranked(plan, matrix.shape, b, tile, hardware), matrix, problem, hardware)
    return plans


def least_bytes(plan: TilesPlan, matrix: Csr) -> int:
    tiles = math.prod(tile_counts(matrix.shape))
    if quantised := plan.quantised:
        return tiles * quantised.tile_bytes(matrix.nnz // tiles)
    header = 512 if plan.name == "tile_bitmap" else 32
    return tiles * FORMATS[plan.name].fixed_bytes or tiles * header + 2 * matrix.nnz


def _varied(ranked: list[TilesPlan], matrix: Csr, problem: Problem, hardware: Hardware) -> list[TilesPlan]:
    """The first launches, and some that the ranking underrates."""

    def rounds_of_blocks(plan: TilesPlan) -> float:
        dealt = schedules.deal(plan, matrix.shape, problem.columns, hardware)
        return dealt.blocks * dealt.panels * plan.row_warps * plan.k_warps / plan.resident / hardware.multiprocessors

    # Many short blocks even out multiprocessors that get unequal shares of the memory's bandwidth.
    short = [plan for plan in ranked[11:] if rounds_of_blocks(plan) > 1.5 and plan.row_warps == 1][:4]
    # With one stage, the next kernel's blocks can often move in early.
    lean = [replace(plan, stages=1) for plan in ranked[:6] if plan.stages > 1]
    return list(dict.fromkeys([*ranked[:11], *short, *lean]))


def _formats(matrix: Csr, hardware: Hardware) -> list[str]:
    density = _density(matrix)
    if matrix.scales:  # no other kernel takes it. Below a quarter, the bitmap is far smaller than 2:4
        return [
            "tile_2_4"
            if matrix.nnz > math.prod(matrix.shape) / 4 and not structure_of(matrix).crowded_group
            else "tile_bitmap"
        ]
    if min(matrix.shape) < 4 * TILE or density < 0.02 or TilesPlan("tile_bitmap").unsupported(matrix, hardware):
        return []
    if density > 0.4 and not structure_of(matrix).crowded_group:
        return ["tile_2_4"]
    unstructured = ["tile_delta"] * (density < 0.25) + ["tile_bitmap"] * (density > 0.14)
    return ["tile_block"] * (structure_of(matrix).block_fill > 0.7) + unstructured


def _density(matrix: Csr) -> float:
    """Within whole tiles."""
    row_tiles, k_tiles = tile_counts(matrix.shape)
    return matrix.nnz / max(row_tiles * k_tiles * TILE**2, 1)


def _rounds_to_undo(matrix: Csr) -> int:
    """Enough for all but the fullest tiles, if that is cheaper than clearing them."""
    density = _density(matrix)
    return 0 if density >= 0.13 else 4 if density < 0.11 and structure_of(matrix).fullest_tile < 700 else 6


def _largest_tile(matrix: Csr, plan: TilesPlan) -> int:
    """An estimate of its bytes. A launch shrinks if the encoding turns out to need more."""
    name = plan.name
    if quantised := plan.quantised:
        return quantised.fixed_bytes or quantised.tile_bytes(structure_of(matrix).fullest_tile)
    if name == "tile_2_4":
        return 4608
    count = structure_of(matrix).fullest_tile
    if name == "tile_block":
        return 32 + min(int(2 * count / max(structure_of(matrix).block_fill, 1 / 16)), 2 * TILE**2)
    return 512 + 2 * count if name == "tile_bitmap" else 288 + count * 11 // 4
