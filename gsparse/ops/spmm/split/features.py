"""What a pattern offers tensor cores, as sections of its summary."""

from collections.abc import Callable
from functools import partial

from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.family import Summary
from gsparse.ops.spmm.split.plan import HEIGHTS
from gsparse.ops.spmm.split.strips import THRESHOLDS, Census, Selection, census


def section_name(height: int, similar: bool) -> str:
    return f"strips of {height}{' similar' * similar} rows"


def _section(matrix: Csr, height: int, similar: bool) -> list[list[int]]:
    return [list(census(matrix, Selection(height, threshold, similar))) for threshold in THRESHOLDS]


FEATURES: dict[str, Callable[[Csr], list[list[int]]]] = {
    section_name(height, similar): partial(_section, height=height, similar=similar)
    for height in HEIGHTS
    for similar in (False, True)
}


def census_in(summary: Summary, selection: Selection) -> Census:
    """Read a selection's statistics from a summary, in which one threshold stands for all above 1."""
    return Census(*summary[section_name(selection.height, selection.similar)][selection.threshold > 1])


def describe_strips(section: list[list[int]]) -> str:
    """Describe one of these sections of a summary in words."""
    return "; ".join(
        f"at a threshold of {threshold}, {each.dense_nnz} nonzeros in {each.fragments} fragments of {each.strips} "
        f"strips, the longest of {each.longest}"
        for threshold, each in zip(THRESHOLDS, map(Census._make, section), strict=True)
    )
