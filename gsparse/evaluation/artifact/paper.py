"""Which exhibits make up the paper, in their order. Each GPU model has a sheet of its own."""

import re
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from gsparse.evaluation.artifact import matrices, weights
from gsparse.evaluation.artifact.claims import claims_table
from gsparse.evaluation.artifact.decoding import decoding_table
from gsparse.evaluation.artifact.exhibits import Exhibit, Gap, Sheet
from gsparse.evaluation.artifact.picture import boxes_figure
from gsparse.evaluation.store.records import EMULATOR
from gsparse.evaluation.tables.report import Section, provenance_of
from gsparse.evaluation.tables.table import Table

NO_GPU = "no GPU"
FIGURE_FILE = re.compile(r"(shapes|sparsity|nonzeros|boxes)(_[0-9]+_\w+)?\.(svg|pdf)")  # of any sheet
BORROWED = {  # from the experiments' own tables
    "survey/ablation": "Ablation: speed-up over a block per row",
    "survey/ablation_cusparse": "Ablation: speed-up over cuSPARSE at its best",
    "collection/accuracy": "The cost model's accuracy",
}

Reports = Mapping[str, list[Section]]  # by experiment


def sheets_of(rows: pd.DataFrame, decoded: pd.DataFrame, reports: Reports) -> list[Sheet]:
    gpus = sorted({*rows["gpu"], *decoded["gpu"]} - {EMULATOR}) or [NO_GPU]
    sheets = []
    for number, gpu in enumerate(gpus, 1):
        own = rows[rows["gpu"] == gpu]
        suffix = f"_{number}_{re.sub('[^A-Za-z0-9]+', '_', gpu)}" if len(gpus) > 1 else ""  # of its figures' files
        tables = {
            f"{experiment}/{table.name}": table
            for experiment, sections in reports.items()
            for section in sections
            if section.setting.startswith(f"{gpu}, ")
            for table in section.tables
        }
        exhibits = [
            weights.pruning_table(own),
            weights.shape_figure(own, suffix),
            weights.sparsity_figure(own, suffix),
            weights.block_table(own),
            matrices.means_table(own),
            matrices.histogram_table(own),
            matrices.nonzeros_figure(own, suffix),
            *(borrowed(tables.get(name), title) for name, title in BORROWED.items()),
            decoding_table(decoded[decoded["gpu"] == gpu]),
        ]
        tables |= {each.name: each for each in exhibits if isinstance(each, Table)}
        claims = claims_table({name: table.cells for name, table in tables.items()})
        sheets.append(Sheet(gpu, provenance_of(own), [claims, *exhibits]))
    return [*sheets, Sheet("any GPU", "", [boxes_figure()])]


def borrowed(table: Table | None, title: str) -> Exhibit:
    return replace(table, title=title) if table else Gap(title, "survey.full and collection")
