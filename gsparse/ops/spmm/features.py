"""A pattern's summary: all that the cost model knows of a matrix."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gsparse.matrices.csr import Csr
from gsparse.matrices.features import size_features
from gsparse.ops.spmm import FAMILIES

SECTIONS: dict[str, Callable[[Csr], Any]] = {
    "size": size_features,
    **{name: section for family in FAMILIES.values() for name, section in family.features.items()},
}

_known: weakref.WeakKeyDictionary[Csr, dict[str, Any]] = weakref.WeakKeyDictionary()


class LazySummary(Mapping[str, Any]):
    """Computes each section when it is first read, since some are costly and few plans need them."""

    def __init__(self, matrix: Csr) -> None:
        self._matrix = matrix
        self.computed = _known.setdefault(matrix, {})

    def __getitem__(self, name: str) -> Any:
        if name not in self.computed:
            self.computed[name] = SECTIONS[name](self._matrix)
        return self.computed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(SECTIONS)

    def __len__(self) -> int:
        return len(SECTIONS)


def summary_of(matrix: Csr) -> dict[str, Any]:
    """Every section, as data for JSON. It serves all precisions and problems."""
    return dict(LazySummary(matrix))
