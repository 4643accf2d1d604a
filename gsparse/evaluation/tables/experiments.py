"""Write each experiment's tables: one Markdown file, one LaTeX file, and a CSV file for each table."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gsparse.core.errors import InputError
from gsparse.evaluation.store.records import DEFAULT_OPERATOR, EMULATOR, EXPERIMENT_NAME, PREPARATIONS, write_text
from gsparse.evaluation.store.results import MEASUREMENTS, read_candidates, read_measurements, write_csv
from gsparse.evaluation.tables.matrices import tabulate_compile_cost, tabulate_matrices
from gsparse.evaluation.tables.speedups import tabulate_any_operation, tabulate_failures, tabulate_verification
from gsparse.evaluation.tables.spgemm import tabulate_spgemm
from gsparse.evaluation.tables.table import LATEX_HEADER, Section, Table, escape_markdown
from gsparse.evaluation.tables.weights import tabulate_weights


class TimedRows(NamedTuple):
    """A section's rows that time a product and that time compilation, and all that the results folder holds."""

    products: pd.DataFrame
    compiles: pd.DataFrame
    all_rows: pd.DataFrame
    candidates: pd.DataFrame


def _tabulate_spmm(rows: TimedRows) -> list[Table]:
    if (rows.products["pattern"] != "").any():
        tables = tabulate_weights(rows.products)
    else:
        tables = tabulate_matrices(rows.products, rows.all_rows, rows.candidates)
    return [*tables, tabulate_compile_cost(rows.compiles)]


# An operation needs no entry here: without one, it gets its speed-ups over each baseline and its times.
DETAILED_TABLES: dict[str, Callable[[TimedRows], list[Table]]] = {
    "spmv": _tabulate_spmm,
    "spmm": _tabulate_spmm,
    "spgemm": lambda rows: tabulate_spgemm(rows.products, rows.compiles, rows.all_rows),
}


def write_tables(folder: Path) -> dict[str, list[Section]]:
    """Write the tables of every experiment in a results folder, and return each experiment's sections."""
    if not (folder / MEASUREMENTS).exists():
        raise InputError(f"there is no {MEASUREMENTS} in {folder}")
    all_rows, candidates = read_measurements(folder), read_candidates(folder)
    reports = {
        str(name): list(_build_sections(rows, all_rows, candidates)) for name, rows in all_rows.groupby("experiment")
    }
    for experiment, sections in reports.items():
        if not re.fullmatch(EXPERIMENT_NAME, experiment):
            raise InputError(f"{folder / MEASUREMENTS} names an experiment {experiment!r}, which is no file name")
        latex, markdown = [LATEX_HEADER], [f"# Experiment `{experiment}`\n"]
        for section in sections:
            markdown.append(f"## {escape_markdown(section.setting)}\n\n{escape_markdown(section.provenance)}\n")
            markdown.extend(table.to_markdown() for table in section.tables)
            latex.extend(table.to_latex(section.setting) for table in section.tables)
        write_csv_tables(folder / "tables" / experiment, sections)
        write_text(folder / f"{experiment}.tex", "\n".join(latex))
        write_text(folder / f"{experiment}.md", "\n".join(markdown))
    return reports


def _build_sections(measured: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> Iterator[Section]:
    """Yield a section for each set of rows that may share a mean: one GPU, operator, method and kind of matrix."""
    quantised_labels = measured["precision"] + " x " + measured["b_precision"]
    measured = measured.assign(precision=measured["precision"].mask(measured["b_precision"] != "", quantised_labels))
    groups = measured.groupby(["gpu", "operator", measured["pattern"] != "", "layout", "cold"])
    for (gpu, operator, pruned, layout, cold), rows in groups:
        setting = [gpu, "pruned weights" if pruned else "sparse matrices"]
        setting.append(f"{layout} layout" if operator == DEFAULT_OPERATOR else operator)
        if gpu == EMULATOR:
            tables = [tabulate_verification(rows)]
        else:
            setting.append("cold caches" if cold else "warm caches")
            compiles = rows["contender"].isin(PREPARATIONS)
            tabulate = DETAILED_TABLES.get(operator, lambda timed: tabulate_any_operation(timed.products))
            tables = tabulate(TimedRows(rows[~compiles], rows[compiles], all_rows, candidates))
        filled = [table for table in (*tables, tabulate_failures(rows)) if not table.cells.empty]
        yield Section(", ".join(setting), describe_provenance(rows), filled)


def describe_provenance(rows: pd.DataFrame) -> str:
    known = {name: sorted(set(rows[name]) - {""}) for name in ("driver", "compiler", "commit")}
    return " ".join(f"{name.capitalize()}: {', '.join(values)}." for name, values in known.items() if values)


def format_headlines(sections: Sequence[Section]) -> str:
    """Return the main tables as plain text, for the end of a run."""
    parts = []
    for section in sections:
        parts.append(f"== {section.setting} ==\n")
        parts.extend(table.to_text() for table in section.tables if table.headline)
    return "\n".join(parts)


def write_csv_tables(folder: Path, sections: Sequence[Section]) -> None:
    """Write the tables of one name from all sections into one file, and remove the folder's other CSV files."""
    parts = defaultdict(list)
    for section in sections:
        for table in section.tables:
            parts[folder / f"{table.name}.csv"].append(table.cells.assign(setting=section.setting))
    for path, cells in parts.items():
        write_csv(path, pd.concat(cells).fillna(""))
    for stale in set(folder.glob("*.csv")) - set(parts):
        stale.unlink()
