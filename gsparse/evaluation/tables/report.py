"""Writes every table of a results folder: one Markdown and one LaTeX file per experiment, one CSV file per table."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gsparse.core.errors import InputError
from gsparse.evaluation.store.records import EMULATOR, EXPERIMENT_NAME, PREPARATIONS, SPGEMM, SPMM
from gsparse.evaluation.store.results import MEASUREMENTS, read_candidates, read_measurements
from gsparse.evaluation.store.spreadsheet import write_csv
from gsparse.evaluation.store.storage import write_text
from gsparse.evaluation.tables.comparison import failure_table
from gsparse.evaluation.tables.emulated import emulated_tables
from gsparse.evaluation.tables.growth import growth_table
from gsparse.evaluation.tables.latex import PACKAGES
from gsparse.evaluation.tables.matrices import matrix_tables
from gsparse.evaluation.tables.spgemm import spgemm_tables
from gsparse.evaluation.tables.table import Table, as_markdown
from gsparse.evaluation.tables.weights import weight_tables


@dataclass(frozen=True)
class Section:
    """The tables of rows that may share a mean: one GPU model, one way of measuring, one kind of matrix."""

    setting: str
    provenance: str
    tables: list[Table]


def write_tables(folder: Path) -> dict[str, list[Section]]:
    """Returns each experiment's sections."""
    if not (folder / MEASUREMENTS).exists():
        raise InputError(f"there is no {MEASUREMENTS} in {folder}")
    every, candidates = read_measurements(folder), read_candidates(folder)
    reports = {str(name): sections_of(rows, every, candidates) for name, rows in every.groupby("experiment")}
    for experiment, sections in reports.items():
        if not re.fullmatch(EXPERIMENT_NAME, experiment):
            raise InputError(f"{folder / MEASUREMENTS} names an experiment {experiment!r}, which is no file name")
        write_csv_tables(folder / "tables" / experiment, sections)
        write_text(folder / f"{experiment}.tex", latex_of(sections))
        write_text(folder / f"{experiment}.md", markdown_of(experiment, sections))
    return reports


def sections_of(measurements: pd.DataFrame, folder_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Section]:
    sections = []
    is_quantised = measurements["b_precision"] != ""
    labels = measurements["precision"].mask(
        is_quantised, measurements["precision"] + " x " + measurements["b_precision"]
    )
    measurements = measurements.assign(precision=labels)
    grouped = measurements.groupby(["gpu", "operator", measurements["pattern"] != "", "layout", "cold"])
    for (gpu, operator, pruned, layout, cold), rows in grouped:
        setting = f"{gpu}, {'pruned weights' if pruned else 'sparse matrices'}, "
        setting += f"{layout} layout" if operator == SPMM else operator
        if gpu == EMULATOR:
            tables = emulated_tables(rows)
        else:
            setting += ", cold caches" if cold else ", warm caches"
            compiles = rows["contender"].isin(PREPARATIONS)
            products = rows[~compiles]
            if operator == SPGEMM:
                tables = spgemm_tables(products, rows[compiles], folder_rows)
            else:
                tables = weight_tables(products) if pruned else matrix_tables(products, folder_rows, candidates)
                tables.append(growth_table(rows[compiles]))
        filled = [table for table in (*tables, failure_table(rows)) if not table.cells.empty]
        sections.append(Section(setting, provenance_of(rows), filled))
    return sections


def provenance_of(rows: pd.DataFrame) -> str:
    known = {name: sorted(set(rows[name]) - {""}) for name in ("driver", "compiler", "commit")}
    return " ".join(f"{name.capitalize()}: {', '.join(values)}." for name, values in known.items() if values)


def markdown_of(experiment: str, sections: list[Section]) -> str:
    parts = [f"# Experiment `{experiment}`\n"]
    for section in sections:
        parts.append(f"## {as_markdown(section.setting)}\n\n{as_markdown(section.provenance)}\n")
        parts.extend(table.to_markdown() for table in section.tables)
    return "\n".join(parts)


def latex_of(sections: list[Section]) -> str:
    tables = [table.to_latex(section.setting) for section in sections for table in section.tables]
    return "\n".join([f"% Needs \\usepackage{{{PACKAGES}}}.\n", *tables])


def headlines_of(sections: list[Section]) -> str:
    parts = []
    for section in sections:
        parts.append(f"== {section.setting} ==\n")
        parts.extend(table.to_text() for table in section.tables if table.headline)
    return "\n".join(parts)


def write_csv_tables(folder: Path, sections: list[Section]) -> None:
    parts = defaultdict(list)
    for section in sections:
        for table in section.tables:
            parts[folder / f"{table.name}.csv"].append(table.cells.assign(setting=section.setting))
    for path, cells in parts.items():
        write_csv(path, pd.concat(cells).fillna(""))
    for stale in set(folder.glob("*.csv")) - set(parts):
        stale.unlink()
