"""The table of what `gsparse.compile` costs as a matrix grows."""

import pandas as pd

from gsparse.evaluation.store.records import COLD_COMPILE, FIRST_COMPILE
from gsparse.evaluation.tables.table import Table, formatted

EMPTY_CACHES = {COLD_COMPILE: "gsparse", FIRST_COMPILE: "gsparse, CuPy"}


def growth_table(rows: pd.DataFrame) -> Table:
    verified = rows[rows["verified"]].sort_values(["contender", "nnz"])
    lines = verified.assign(
        empty_caches=verified["contender"].map(EMPTY_CACHES),
        seconds=verified["prepare_s"],
        seconds_again=verified["again_s"],
        device_MB=verified["peak_device_bytes"] / 1e6,
        host_MB=verified["peak_host_bytes"] / 1e6,
        kept_MB=verified["bytes"] / 1e6,
    )
    problem = {"matrix": "", "nnz": ".0f", "precision": "", "columns": ".0f", "empty_caches": ""}
    costs = {"seconds": ".2f", "seconds_again": ".2f", "device_MB": ".0f", "host_MB": ".0f", "kept_MB": ".0f"}
    note = (
        "gsparse.compile at the default effort, from a SciPy matrix, in a new process that has opened the GPU; and the "
        "same call again. Memory is the first call's peak in CuPy's pool and in the process, without the matrix "
        "itself and the compilers; the operator keeps the last column's."
    )
    return Table("growth", "The cost of compiling", note, formatted(lines, problem | costs), headline=True)
