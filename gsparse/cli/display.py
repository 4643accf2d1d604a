"""What the `gsparse` command prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

from gsparse.evaluation.cases import Search
from gsparse.evaluation.records import CUSTOM, EMULATOR, NOTHING_TIMED, Outcome


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    search: Search = field(default_factory=Search)
    cusparse_us: float | None = None
    explanation: str = ""

    @property
    def speedup(self) -> float | None:
        time_us = self.outcome.record.time_us
        return self.cusparse_us / time_us if self.cusparse_us and time_us else None


def description_of(result: Result) -> str:
    record = result.outcome.record
    lines = {
        "matrix": f"{record.matrix}: {record.rows:,} x {record.cols:,}, {record.nnz:,} nonzeros",
        "problem": f"columns={record.columns}, {record.precision}, {record.layout} layout, on {record.gpu}",
        "plan": record.plan,
        "error": f"{record.error:.3f} of its bound: {'verified' if record.verified else 'WRONG'}",
        "time": timing_of(result),
        "source": result.outcome.source_path,
    }
    return "\n".join(f"{label:8} {text}" for label, text in lines.items() if text)


def explanation_of(result: Result) -> str:
    record = result.outcome.record
    heading = f"== {record.matrix}, columns={record.columns}, {record.precision} =="
    return result.explanation and f"{heading}\n\n{result.explanation.rstrip()}\n\n"


def timing_of(result: Result) -> str:
    record = result.outcome.record
    if record.gpu == EMULATOR:
        return NOTHING_TIMED
    if record.time_us is None:
        return ""
    if result.speedup is None:
        return f"{record.time_us:.2f} us; cuSPARSE gave no verified time"
    return f"{record.time_us:.2f} us; cuSPARSE at its best {result.cusparse_us:.2f} us; speed-up {result.speedup:.2f}"


def table_of(results: Sequence[Result]) -> str:
    records, searches = [result.outcome.record for result in results], [result.search for result in results]
    columns: dict[str, list] = {
        "matrix": [record.matrix for record in records],
        "columns": [record.columns for record in records],
        "precision": [record.precision for record in records],
        "layout": [record.layout for record in records],
        "device": [record.gpu for record in records],
        "strategy": [CUSTOM if search.plan else search.strategy for search in searches],
        "effort": unless_usual([search.effort for search in searches], "default"),
        "deterministic": unless_usual(["yes" if search.deterministic else "no" for search in searches], "no"),
        "plan": [record.plan if record.strategy == CUSTOM else record.strategy for record in records],
        "verified": ["yes" if record.verified else "NO" for record in records],
        "error": [record.error for record in records],
        "bytes": [record.bytes for record in records],
        "time us": [record.time_us for record in records],
        "cuSPARSE us": [result.cusparse_us for result in results],
        "speed-up": [result.speedup for result in results],
    }
    filled = {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}
    table = tabulate(filled, "keys", floatfmt=".2f", disable_numparse=[0])  # a matrix may be called 007
    return f"{table}\n\n{NOTHING_TIMED}" if all(record.gpu == EMULATOR for record in records) else table


def unless_usual(cells: list[str], usual: str) -> list[str]:
    return [] if set(cells) == {usual} else cells
