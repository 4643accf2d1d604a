"""Writes the paper, and one report in HTML and one in LaTeX that hold it and every experiment's tables."""

import base64
from pathlib import Path

import jinja2
import pandas as pd

from gsparse.core.errors import InputError
from gsparse.core.files import atomic_path
from gsparse.evaluation.artifact import decoding
from gsparse.evaluation.artifact.exhibits import FIGURES, Exhibit, Figure, Sheet
from gsparse.evaluation.artifact.paper import FIGURE_FILE, Reports, sheets_of
from gsparse.evaluation.store.results import MEASUREMENTS, read_measurements
from gsparse.evaluation.store.spreadsheet import check_columns, read_csv
from gsparse.evaluation.store.storage import write_text
from gsparse.evaluation.tables.latex import PACKAGES, as_latex
from gsparse.evaluation.tables.report import Section, write_csv_tables
from gsparse.evaluation.tables.table import Table, as_markdown

PAPER, REPORT = "paper", "report"

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    autoescape=jinja2.select_autoescape(["html.j2"]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters |= {
    "latex": as_latex,
    "markdown": as_markdown,
    "base64": lambda content: base64.b64encode(content).decode(),
}


def write_report(folder: Path, reports: Reports) -> Path:
    """`reports` are the experiments' tables, whose own files are written. Returns the HTML file."""
    if taken := {PAPER, REPORT} & set(reports):
        raise InputError(f"{folder} holds rows of an experiment {min(taken)}, whose files the report would overwrite")
    paper = sheets_of(read_measurements(folder), decoded_rows(folder / "decode.csv"), reports)
    write_figures(folder / FIGURES, [each for sheet in paper for each in sheet.exhibits if isinstance(each, Figure)])
    sections = [Section(sheet.setting, sheet.provenance, tables_in(sheet.exhibits)) for sheet in paper]
    write_csv_tables(folder / "tables" / PAPER, sections)
    experiments = {
        name: [Sheet(section.setting, section.provenance, [*section.tables]) for section in sections]
        for name, sections in sorted(reports.items())
    }
    # A table that an experiment keeps for itself, and that nothing sums up, is shown as it is.
    ledgers = {
        path.name: recorded(path)
        for path in sorted(folder.glob("*.csv"))
        if path.name != MEASUREMENTS and path.stem not in reports
    }
    for name in (f"{PAPER}.md", f"{PAPER}.tex", f"{REPORT}.tex", f"{REPORT}.html"):
        template = TEMPLATES.get_template(f"{name}.j2")
        write_text(
            folder / name, template.render(paper=paper, experiments=experiments, ledgers=ledgers, packages=PACKAGES)
        )
    return folder / f"{REPORT}.html"


def tables_in(exhibits: list[Exhibit]) -> list[Table]:
    return [each for each in exhibits if isinstance(each, Table)]


def decoded_rows(path: Path) -> pd.DataFrame:
    rows = read_csv(path) if path.exists() else pd.DataFrame(columns=decoding.COLUMNS, dtype=str)
    check_columns(path, rows, decoding.COLUMNS)
    return rows


def recorded(path: Path) -> list[Sheet]:
    """A sheet for each GPU model. What all its rows share stands above them."""
    rows = read_csv(path)
    sheets = []
    for gpu, own in rows.groupby(rows["gpu"] if "gpu" in rows else pd.Series("no GPU", rows.index)):
        cells = own.drop(columns="gpu", errors="ignore").rename(columns=lambda name: name.replace("_", " "))
        shared = [name for name in cells.columns[1:] if cells[name].nunique() == 1]
        facts = " ".join(f"{name.capitalize()}: {value}." for name, value in cells[shared].iloc[0].items() if value)
        sheets.append(
            Sheet(str(gpu), "", [Table(path.stem, f"The rows of {path.name}", facts, cells.drop(columns=shared))])
        )
    return sheets


def write_figures(folder: Path, figures: list[Figure]) -> None:
    folder.mkdir(exist_ok=True)
    files = {folder / f"{each.name}.{form}": getattr(each, form) for each in figures for form in ("svg", "pdf")}
    for path, content in files.items():
        with atomic_path(path) as draft:
            draft.write_bytes(content)
    for other in set(folder.iterdir()) - set(files):
        if FIGURE_FILE.fullmatch(other.name):  # a user's own figures may lie here too
            other.unlink()
