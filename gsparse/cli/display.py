"""What the `gsparse` command prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

from gsparse.evaluation.experiments.cases import Search
from gsparse.evaluation.store.records import CUSTOM, EMULATOR, NOTHING_TIMED, SPGEMM, SPMM, Outcome, Record


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    search: Search = field(default_factory=Search)
    cusparse_us: float | None = None
    explanation: str = ""
    exported: str = ""  # the command that builds and runs the program

    @property
    def speedup(self) -> float | None:
        time_us = self.outcome.record.time_us
        return self.cusparse_us / time_us if self.cusparse_us and time_us else None


def description_of(result: Result) -> str:
    record = result.outcome.record
    lines = {
        "matrix": f"{record.matrix}: {record.rows:,} x {record.cols:,}, {record.nnz:,} nonzeros",
        "problem": f"{problem_of(record)}, on {record.gpu}",
        "result": f"{record.entries:,} entries from {record.products:,} products" if record.entries is not None else "",
        "rounding": rounding_of(record),
        "plan": record.plan,
        "error": verdict_of(record),
        "time": timing_of(result),
        "source": result.outcome.source_path,
        "export": result.exported,
    }
    return "\n".join(f"{label:8} {text}" for label, text in lines.items() if text)


def problem_of(record: Record) -> str:
    if record.operator == SPGEMM:
        return f"{'A A' if record.rows == record.cols else 'A A^T'}, {record.precision}"
    return f"columns={record.columns}, {precision_of(record)}, {record.layout} layout"


def precision_of(record: Record) -> str:
    return f"{record.precision} x {record.b_precision}" if record.b_precision else record.precision


def rounding_of(record: Record) -> str:
    if record.quantisation_error is None:
        return ""
    return f"{record.precision} changes the matrix by {record.quantisation_error:.2%} of its Frobenius norm"


def verdict_of(record: Record) -> str:
    if not record.verified:  # its failure says whether it was wrong, or never ran
        return "NOT verified"
    if record.operator == SPGEMM:
        return "by C x = A (B x) and by sampled rows: verified"
    return f"{record.error:.3f} of its bound: verified"


def explanation_of(result: Result) -> str:
    record = result.outcome.record
    problem = SPGEMM if record.operator == SPGEMM else f"columns={record.columns}"
    heading = f"== {record.matrix}, {problem}, {precision_of(record)} =="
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
        "operator": unless_usual([record.operator for record in records], SPMM),
        "columns": [record.columns or None for record in records],
        "precision": list(map(precision_of, records)),
        "layout": [record.layout if record.columns else None for record in records],
        "device": [record.gpu for record in records],
        "strategy": [CUSTOM if search.plan else search.strategy for search in searches],
        "effort": unless_usual([search.effort for search in searches], "default"),
        "deterministic": unless_usual(["yes" if search.deterministic else "no" for search in searches], "no"),
        "plan": [record.plan if record.strategy == CUSTOM else record.strategy for record in records],
        "verified": ["yes" if record.verified else "NO" for record in records],
        "error": [record.error for record in records],
        "rounding %": [record.quantisation_error and 100 * record.quantisation_error for record in records],
        "products": [record.products for record in records],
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
