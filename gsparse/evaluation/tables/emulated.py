"""The table for a run on the emulator, which checks results and knows no times."""

import pandas as pd

from gsparse.evaluation.store.records import NOTHING_TIMED, SPGEMM
from gsparse.evaluation.tables.table import Table, formatted


def emulated_tables(rows: pd.DataFrame) -> list[Table]:
    pruning = {"pattern": "", "sparsity": ".0%"} if (rows["pattern"] != "").any() else {}
    problem = {"matrix": "", **pruning, "precision": "", "columns": ".0f", "contender": ""}
    result = {"strategy": "", "verified": "", "error": ".3f", "bytes": ".0f", "registers": ".0f"}
    note = f"{NOTHING_TIMED} The error is the largest as a share of its bound; registers are nvcc's count."
    if (rows["operator"] == SPGEMM).all():
        del problem["columns"]
        result, note = {"products": ".0f", "entries": ".0f", "verified": ""}, NOTHING_TIMED
    if rows["quantisation_error"].notna().any():
        result["quantisation_error"] = ".2%"
    cells = formatted(rows.assign(verified=rows["verified"].map({True: "yes", False: "NO"})), problem | result)
    return [Table("verification", "Verification", note, cells, headline=True)]
