"""The sections of a pattern's summary that the boxes family reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gsparse.core.xp import to_host
from gsparse.matrices.csr import Csr
from gsparse.matrices.features import length_features, locality_features, longest_first, popularity_features
from gsparse.matrices.similarity import similar_order
from gsparse.ops.spmm.boxes.bundles import SIZES, outline_of

LOCALITY, LOCALITY_BY_LENGTH, LOCALITY_SIMILAR = "locality", "locality, longest rows first", "locality, similar rows"
POPULARITY = "popularity of columns"


def lengths_section(bundle: int, similar: bool) -> str:
    """Return the name of the summary's section that holds the lengths of these bundles."""
    return "lengths of " + (f"bundles of {bundle} " if bundle > 1 else "") + "similar " * similar + "rows"


def _length_features(matrix: Csr, bundle: int, similar: bool) -> dict[str, Any]:
    outline = outline_of(matrix, bundle, similar)
    return length_features(outline.lengths) | {"span": outline.widest_span}


FEATURES: dict[str, Callable[[Csr], Any]] = {
    **{
        lengths_section(bundle, similar): partial(_length_features, bundle=bundle, similar=similar)
        for similar in (False, True)
        for bundle in SIZES
    },
    POPULARITY: popularity_features,
    LOCALITY: locality_features,
    LOCALITY_BY_LENGTH: lambda matrix: locality_features(matrix, longest_first(matrix.row_lengths)),
    LOCALITY_SIMILAR: lambda matrix: locality_features(matrix, to_host(similar_order(matrix))),
}
