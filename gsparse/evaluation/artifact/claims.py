"""The paper's claims, each with its result in a few words, for a reviewer to compare with the published ones."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from gsparse.evaluation.tables.table import Table

NOT_MEASURED = "not measured"


class Claim(NamedTuple):
    """Its result is the range of some cells of a table."""

    text: str
    experiment: str
    table: str  # the paper's, or EXPERIMENT/TABLE
    headings: str  # a regular expression
    lines: dict[str, str]  # what other cells of those lines hold, likewise


def on_layers(text: str, experiment: str, **lines: str) -> Claim:
    return Claim(f"{text} over cuBLAS, N=8 to 64", experiment, "pruning", "cuBLAS.*", lines)


def on_quantised(form: str) -> Claim:
    lines = {"pattern": "2:4", "precision": f"{form} .*", "contender": "gsparse"}
    return Claim(f"2:4 in {form} over cuBLAS, N=1 to 16", "quantised", "quantised/weights_speedup", "N=(1|8|16)", lines)


PUBLIC, ALL_WIDTHS, FP16 = {"set": "collection:.*"}, {"columns": "all"}, {"precision": "fp16"}
CLAIMS = (
    Claim("The collection over cuSPARSE, N=1 to 128", "collection", "collection", "mean", {"set": "collection"}),
    Claim("Its downloaded and generated matrices alone", "collection", "collection", "mean", PUBLIC),
    Claim("The worst of those at each width", "collection", "collection", "worst", PUBLIC),
    Claim("The default effort, as a share of a full search", "survey.full", "accuracy", "default mean", ALL_WIDTHS),
    Claim("The cost model alone, likewise", "survey.full", "accuracy", "none mean", ALL_WIDTHS),
    Claim("The best named strategy over cuSPARSE", "survey.full", "ablation_cusparse", "N=.*", {"plans": "best of.*"}),
    Claim("The whole design space over cuSPARSE", "survey.full", "ablation_cusparse", "N=.*", {"plans": "everything"}),
    Claim("SpGEMM over cuSPARSE", "spgemm", "spgemm/speedup", "mean", {"contender": "gsparse"}),
    Claim("Repeated SpGEMM over cuSPARSE's reuse interface", "spgemm", "spgemm/repeated", "mean", {}),
    Claim(
        "Seconds to compile 10^6 to 10^8 nonzeros",
        "preparation",
        "preparation/growth",
        "seconds",
        {"empty caches": "gsparse"},
    ),
    on_layers("OPT-30B's layers at 2:4", "weights", model="OPT-30B", pattern="2:4"),
    on_layers("OPT-30B's layers at 70%", "weights", model="OPT-30B", sparsity="70%"),
    on_layers("OPT-30B's layers at 90%", "weights", model="OPT-30B", sparsity="90%"),
    Claim("Layers over cuBLAS, N=256 to 2048", "weights", "weights/weights_speedup", "N=(256|512|2048)", FP16),
    on_layers("OPT-66B's layers at 70% and 90%", "opt66b", model="OPT-66B"),
    on_layers("Layers at 60% and 80%", "sparsities", sparsity="[68]0%"),
    Claim("Blocks of 4x4 and 8x8 over cuBLAS, N=8 to 64", "blocks", "blocks", "cuBLAS.*", {"block": "4x4|8x8"}),
    on_quantised("int8"),
    on_quantised("int4"),
    Claim("50% to 90% zero activations over cuBLAS, N=1", "activations", "activations/weights_speedup", "N=1", FP16),
    Claim("Decoding over the dense model", "decode", "decoding", "speed-up", {}),
)


def claims_table(tables: Mapping[str, pd.DataFrame]) -> Table:
    lines = [(claim.text, claim.experiment, result_of(claim, tables.get(claim.table))) for claim in CLAIMS]
    note = (
        "Each result is the range of some cells in one of the report's tables. A speed-up below 1 is a loss. "
        "Throughout, a product is C = A B with a sparse A, and N or columns is the width of a dense B."
    )
    return Table("claims", "Claims", note, pd.DataFrame(lines, columns=["claim", "experiment", "result"]), True)


def result_of(claim: Claim, cells: pd.DataFrame | None) -> str:
    if cells is None:
        return NOT_MEASURED
    for heading, pattern in claim.lines.items():
        cells = cells[cells[heading].str.fullmatch(pattern)]
    values = set(cells.filter(regex=f"^{claim.headings}$").to_numpy().flat) - {""}
    ranked = sorted(values, key=lambda value: float(value.removesuffix("%")))
    return " to ".join(dict.fromkeys(ranked[:1] + ranked[-1:])) or NOT_MEASURED
