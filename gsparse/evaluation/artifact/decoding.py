"""The paper's table of end-to-end decoding, from decode.csv."""

import pandas as pd

from gsparse.evaluation.artifact.exhibits import Exhibit, Gap
from gsparse.evaluation.tables.table import Table, formatted

CASE = ["model", "sparsity", "batch", "prompt", "output", "precision"]
NUMBERS = ["batch", "tokens_per_s", "ttft_ms", "weight_bytes"]
COLUMNS = [*CASE, *NUMBERS[1:], "contender", "status", "gpu"]


def decoding_table(rows: pd.DataFrame) -> Exhibit:
    """`rows` are one GPU model's, as text."""
    title = "End-to-end decoding"
    rows = rows[rows["contender"].isin(["dense", "gsparse"])]
    if rows.empty:
        return Gap(title, "decode")
    rows = rows.assign(**{name: pd.to_numeric(rows[name], errors="coerce") for name in NUMBERS})
    timed = rows[["tokens_per_s", "ttft_ms"]].where(rows["status"] == "verified")
    rows = rows.assign(**timed)
    sides = rows[rows["contender"] == "dense"], rows[rows["contender"] == "gsparse"]
    pairs = pd.merge(*sides, how="outer", on=CASE, suffixes=("_dense", "_gsparse"), sort=True)
    columns = {"speed-up": (pairs["tokens_per_s_gsparse"] / pairs["tokens_per_s_dense"], ".2f")}
    for measure, unit, scale in (
        ("tokens_per_s", "tokens/s", 1),
        ("ttft_ms", "first ms", 1),
        ("weight_bytes", "GB", 1e9),
    ):
        columns |= {f"{side} {unit}": (pairs[f"{measure}_{side}"] / scale, ".1f") for side in ("dense", "gsparse")}
    lines = pairs.assign(
        **{name: values for name, (values, _) in columns.items()}, remark=pairs.apply(remark_on, axis=1)
    )
    formats = {"model": "", "sparsity": "", "batch": ".0f", **{name: spec for name, (_, spec) in columns.items()}}
    prompt, output, precision = (" or ".join(sorted(set(rows[name]))) for name in ("prompt", "output", "precision"))
    note = (
        f"Full-size models with seeded random weights in {precision}, a prompt of {prompt} tokens and an output of "
        f"{output}. Both sides hold the same masked weights. First ms is the time to the first token, and GB the "
        "size of the weights. 70/90 is 70% in the outer quarters of the layers, and 90% between. "
        "A model, sparsity or batch that is not listed was not measured."
    )
    return Table("decoding", title, note, formatted(lines, formats | ({"remark": ""} if lines["remark"].any() else {})))


def remark_on(pair: pd.Series) -> str:
    statuses = {side: pair.fillna("not measured")[f"status_{side}"] for side in ("dense", "gsparse")}
    return "; ".join(f"{side}: {status}" for side, status in statuses.items() if status != "verified")
