"""What the `gsparse` command prints, and the files in which it saves its table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from gsparse.cli.application import check_output_path
from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.cases import Search
from gsparse.evaluation.store.records import CUSTOM, DEFAULT_OPERATOR, EMULATOR, NOTHING_TIMED, Record, write_text
from gsparse.refine.loop import Refinement

TABLE_SUFFIXES = (".csv", ".md", ".tex")
LIBRARY_NAMES = {"cusparse": "cuSPARSE", "cublas": "cuBLAS"}
LONGEST_LINE = 200


@dataclass
class Result:
    """One row of the command's table, with all else that the command prints about its case."""

    record: Record
    search: Search = field(default_factory=Search)
    baseline: str = ""
    baseline_us: float | None = None
    source_path: str = ""
    explanation: str = ""
    export_command: str = ""  # This builds and runs the exported program.
    refinement: str = ""  # This describes the rounds of a refinement.
    no_reply: str = ""  # This is the reason why the language model never answered.
    table_files: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        return self.baseline_us / self.record.time_us if self.baseline_us and self.record.time_us else None


def name_baseline(baseline: str) -> str:
    return LIBRARY_NAMES.get(baseline, baseline)


def describe_result(result: Result) -> str:
    """Return the lines that the command prints for a single case."""
    record = result.record
    lines = {
        "matrix": f"{record.matrix}: {record.rows:,} x {record.cols:,}, {record.nnz:,} nonzeros",
        "problem": f"{_describe_problem(record)}, on {record.gpu}",
        "result": f"{record.entries:,} entries from {record.products:,} products" if record.entries is not None else "",
        "rounding": _describe_rounding(record),
        "plan": record.plan,
        "error": _describe_verdict(record),
        "time": _describe_time(result),
        "source": result.source_path,
        "export": result.export_command,
    }
    return "\n".join(f"{label:8} {text}" for label, text in lines.items() if text)


def format_explanation(result: Result) -> str:
    record = result.record
    problem = f"columns={record.columns}" if record.columns else record.operator
    heading = f"== {record.matrix}, {problem}, {_describe_precision(record)} =="
    return result.explanation and f"{heading}\n\n{result.explanation.rstrip()}\n\n"


def describe_refinement(refinement: Refinement) -> str:
    """Return the lines that the command prints about the rounds."""
    wins = sum(each.accepted for each in refinement.rounds)
    lines = [
        f"refine   {wins} of {len(refinement.rounds)} rounds won, in {refinement.tokens:,} tokens; {refinement.ending}",
        *(f"  {number:<6} {_to_one_line(each.feedback)}" for number, each in enumerate(refinement.rounds, 1)),
        f"  log    {refinement.transcript}",
    ]
    return "\n".join(lines)


def _to_one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:LONGEST_LINE]


def _describe_problem(record: Record) -> str:
    if record.products is not None:
        return f"{'A A' if record.rows == record.cols else 'A A^T'}, {record.precision}"
    return f"columns={record.columns}, {_describe_precision(record)}, {record.layout} layout"


def _describe_precision(record: Record) -> str:
    return f"{record.precision} x {record.b_precision}" if record.b_precision else record.precision


def _describe_rounding(record: Record) -> str:
    if record.quantisation_error is None:
        return ""
    return f"{record.precision} changes the matrix by {record.quantisation_error:.2%} of its Frobenius norm"


def _describe_verdict(record: Record) -> str:
    if not record.verified:  # The record's failure says whether the result was wrong, or the kernel never ran.
        return "NOT verified"
    if record.error is None:  # A sparse result is either right or wrong, so it has no share of a bound.
        return "by C x = A (B x) and by sampled rows: verified"
    return f"{record.error:.3f} of its bound: verified"


def _describe_time(result: Result) -> str:
    if result.record.gpu == EMULATOR:
        return NOTHING_TIMED
    if result.record.time_us is None:
        return ""
    time, baseline = f"{result.record.time_us:.2f} us", name_baseline(result.baseline)
    if result.speedup is None:
        return f"{time}; {baseline} gave no verified time" if baseline else time
    return f"{time}; {baseline} at its best {result.baseline_us:.2f} us; speed-up {result.speedup:.2f}"


def format_table(results: Sequence[Result]) -> str:
    """Return the table that the command prints for several cases."""
    columns = _list_columns(results)
    table = tabulate(columns, "keys", floatfmt=".2f", disable_numparse=[0])  # A matrix may be called 007.
    return f"{table}\n\n{NOTHING_TIMED}" if _is_emulated(results) else table


def check_table_file(name: str) -> None:
    """Refuse a file that the table could not be saved in, before anything is tuned."""
    path = check_output_path(name)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{path}: a table's name must end in one of {', '.join(TABLE_SUFFIXES)}")
    if path.is_dir():
        raise InputError(f"{path}: it is a folder, so the table cannot be saved there")


def save_table(results: Sequence[Result], path: Path) -> None:
    """Save the printed table and the reason for each failure, in the format that the file's suffix names."""
    import pandas as pd  # A command that saves no table does not wait for these imports.

    from gsparse.evaluation.store.results import write_csv
    from gsparse.evaluation.tables.table import LATEX_HEADER, Table

    failures = [result.record.failure for result in results]
    columns = _list_columns(results) | ({"failure": failures} if any(failures) else {})
    cells = pd.DataFrame({name: list(map(_format_cell, values)) for name, values in columns.items()}, dtype=str)
    note = NOTHING_TIMED if _is_emulated(results) else "Times are in microseconds per call."
    note += " The error is the largest one, as a share of its bound." if "error" in cells else ""
    table = Table(path.stem, "Kernels tuned by gsparse", note, cells)
    match path.suffix.lower():
        case ".csv":
            write_csv(path, cells)
        case ".md":
            write_text(path, table.to_markdown())
        case ".tex":
            write_text(path, f"{LATEX_HEADER}\n{table.to_latex(', '.join(dict.fromkeys(cells['device'])))}")


def _list_columns(results: Sequence[Result]) -> dict[str, list[Any]]:
    """Return the table's columns, without those that are empty or that hold only a key's default."""

    def unless_all(usual: str, cells: list[str]) -> list[str]:
        return [] if set(cells) == {usual} else cells

    records, searches = [result.record for result in results], [result.search for result in results]
    columns: dict[str, list[Any]] = {
        "matrix": [record.matrix for record in records],
        "operator": unless_all(DEFAULT_OPERATOR, [record.operator for record in records]),
        "columns": [record.columns or None for record in records],
        "precision": list(map(_describe_precision, records)),
        "layout": [record.layout if record.columns else None for record in records],
        "device": [record.gpu for record in records],
        "strategy": [CUSTOM if search.plan else search.strategy for search in searches],
        "effort": unless_all("default", [search.effort for search in searches]),
        "deterministic": unless_all("no", ["yes" if search.deterministic else "no" for search in searches]),
        "plan": [record.plan if record.strategy == CUSTOM else record.strategy for record in records],
        "verified": ["yes" if record.verified else "NO" for record in records],
        "error": [record.error for record in records],
        "rounding %": [record.quantisation_error and 100 * record.quantisation_error for record in records],
        "products": [record.products for record in records],
        "bytes": [record.bytes for record in records],
        "time us": [record.time_us for record in records],
        **{
            f"{name_baseline(name)} us": [each.baseline_us if each.baseline == name else None for each in results]
            for name in dict.fromkeys(result.baseline for result in results)
        },
        "speed-up": [result.speedup for result in results],
    }
    return {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}


def _format_cell(value: object) -> str:
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def _is_emulated(results: Sequence[Result]) -> bool:
    return all(result.record.gpu == EMULATOR for result in results)
