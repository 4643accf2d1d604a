"""The `gsparse` command, which tunes a kernel for a matrix and compares it with the vendor's library."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, cast

import msgspec
from tqdm import tqdm

from gsparse.api.calls import check_emulated_work
from gsparse.cli.application import is_sweep, run_application
from gsparse.cli.display import (
    Result,
    check_table_file,
    describe_refinement,
    describe_result,
    format_explanation,
    format_table,
    name_baseline,
    save_table,
)
from gsparse.core.errors import CompileError, Error, InputError, PlanError
from gsparse.core.files import expand_user
from gsparse.core.precision import precision_named
from gsparse.core.protocol import Exportable
from gsparse.core.refinement import Candidate
from gsparse.evaluation.exits import complain, console
from gsparse.evaluation.experiments.cases import Case, ProblemKeys, Search, get_fixed_width
from gsparse.evaluation.experiments.schema import CliConfig
from gsparse.evaluation.experiments.sweeps import list_searches
from gsparse.evaluation.provenance import probe
from gsparse.evaluation.stages.measuring import Measurer
from gsparse.evaluation.store.records import EMULATOR
from gsparse.export import program_files
from gsparse.export.folder import check_vacant, write_files
from gsparse.matrices.convert import to_csr
from gsparse.matrices.csr import Csr
from gsparse.matrices.sources import Source, load, parse_source
from gsparse.ops import operation_named
from gsparse.refine.chat import Chat, Settings, withhold_key
from gsparse.refine.loop import check_permission, make_task, refine
from gsparse.runtime.compiler import query_compiler
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import find_nvcc
from gsparse.tuning.planner import check_effort

DEFAULT_COLUMNS = 8


def main() -> None:
    sweep, rows = is_sweep(sys.argv), list[Any]()
    with console():
        try:
            run_application("cli", CliConfig, Session(sweep).run, rows)
        finally:
            results = msgspec.convert(rows, list[Result])
            report_results(results, sweep)
    if not all(result.record.verified for result in results):
        raise SystemExit(1)
    if reasons := [result.no_reply for result in results if result.no_reply]:
        complain(f"the model gave no reply: {reasons[0]}")
        raise SystemExit(1)


def report_results(results: Sequence[Result], sweep: bool) -> None:
    """Print the results of all jobs, and save their table even if printing fails."""
    try:
        for explanation in dict.fromkeys(map(format_explanation, results)):
            print(explanation, end="")
        if results:
            print(format_table(results) if sweep or len(results) > 1 else describe_result(results[0]))
        for refinement in filter(None, (result.refinement for result in results)):
            print(refinement)
        for failure in filter(None, dict.fromkeys(result.record.failure for result in results)):
            complain(failure)
    finally:
        for name in dict.fromkeys(name for result in results for name in result.table_files):
            save_table(results, expand_user(name))


class Session:
    """Runs the jobs of one command. Jobs that share a process also share the matrix that was loaded last."""

    def __init__(self, sweep: bool) -> None:
        self._sweep = sweep  # A launcher's job has another command line, so it cannot find this out itself.
        self._measurers: dict[str, Measurer] = {}
        self._bar = ProgressBar()

    def run(self, config: CliConfig) -> Iterator[Result]:
        """Yield a result for each precision and strategy of one config."""
        withhold_key()
        cases = list_cases(config)
        folder = None if config.export is None else check_destination(config.export, cases, self._sweep)
        for name in config.table:
            check_table_file(name)
        machine = probe(config.device.name)
        if config.refine.wanted:
            check_refinement(config.refine, config.deterministic, open_device(machine.device))
        if config.device.name not in self._measurers:
            load = partial(load_matrix, guard_emulator=config.device.name == "auto")
            self._measurers[config.device.name] = Measurer(machine, load, self._bar.show, remembered=True)
        measurer = self._measurers[config.device.name]
        for case in cases:
            result = Result(case.record(machine), case.search, table_files=config.table)
            try:
                self._measure(measurer, case, config, result)
            except Error as error:
                if len(cases) == 1 and not self._sweep:
                    raise
                result.record = case.record(machine, failure=str(error))
            finally:
                self._bar.close()
            yield result
            if folder and result.record.verified:  # The result is printed even if this fails.
                result.export_command = export_case(measurer, case, folder)

    def _measure(self, measurer: Measurer, case: Case, config: CliConfig, result: Result) -> None:
        """Fill in the result of a case, and time the operation's first baseline beside it."""
        if config.refine.wanted:  # The refined kernel is cached, so the measurement below uses it.
            bench = measurer.bench_for(case)
            refinement = refine(make_task(bench, case.search.to_options()), bench.device, config.refine, self._bar.show)
            result.refinement = describe_refinement(refinement)
            result.no_reply = "" if refinement.answered else refinement.ending
            if refinement.interrupted:
                self._bar.close()
                print(result.refinement)
                raise KeyboardInterrupt
        outcome = measurer.measure(case)
        result.record, result.source_path = outcome.record, outcome.source_path
        if config.explain:
            result.explanation = measurer.explain(case)
        if outcome.record.gpu == EMULATOR or not case.operation.baselines:
            return
        result.baseline = case.operation.baselines[0]
        with suppress(PlanError):  # The baseline does not support every case.
            baseline = measurer.measure(replace(case, contender=result.baseline, search=Search())).record
            result.baseline_us = baseline.time_us
            if baseline.failure:
                complain(f"{name_baseline(result.baseline)}: {baseline.failure}")


def list_cases(config: CliConfig) -> list[Case]:
    widths = config.columns, get_fixed_width(operation_named(config.operator)), DEFAULT_COLUMNS
    columns = next(width for width in widths if width is not None)
    source, problem = parse_source(config.matrix), ProblemKeys(columns, config.layout)
    quantize = "" if config.quantize in (None, "none") else str(config.quantize)
    check_effort(config.effort)
    searches = list_searches(config.strategy, [config.effort], config.deterministic, config.plan)
    return [
        Case("cli", source, precision, problem, search.contender, search, operator=config.operator, quantize=quantize)
        for precision, search in product(config.precision or ["fp16" if quantize else "fp32"], searches)
    ]


def load_matrix(case: Case, device: Device, guard_emulator: bool) -> Csr:
    """Read a case's matrix. With `guard_emulator`, refuse work that is too large for an emulator nobody asked for."""
    source = cast(Source, case.matrix)
    stored = load(source)
    try:
        matrix = to_csr(stored, precision_named(case.precision))
    except Error as error:
        raise type(error)(f"{source.location}: {error}") from None
    if device.emulated and guard_emulator:
        check_emulated_work(case.operation.estimate_work(matrix, case.make_problem()), rows=0, columns=1)
    return matrix


class ProgressBar:
    """A progress bar that shows only on a terminal, and is erased when it closes."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def show(self, step: str, index: int, count: int) -> None:
        if self._bar is None:
            self._bar = tqdm(unit="plan", leave=False, disable=None)
        if count:
            self._bar.total, self._bar.n = count, index
        self._bar.set_description(step[:40])

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def check_refinement(settings: Settings, deterministic: bool, device: Device) -> None:
    """Raise InputError for settings that cannot work, before anything is tuned or sent."""
    Chat(settings)
    check_permission(settings, device)
    if deterministic:
        raise InputError("refinement cannot promise equal bits at every call, so it excludes deterministic=true")


def check_destination(text: str, cases: list[Case], sweep: bool) -> Path:
    """Return the folder to export to, or raise InputError before anything is tuned."""
    if len(cases) > 1 or sweep:
        raise InputError("export writes one program: give one precision and one strategy, and no -m")
    if not issubclass(cases[0].operation, Exportable):
        raise InputError(f"{cases[0].operator} cannot be exported: only the product with a dense matrix or vector can")
    return check_vacant(text)


def export_case(measurer: Measurer, case: Case, folder: Path) -> str:
    """Write the program of a case that was verified, and return the command that builds and runs it."""
    plan, matrix, device = measurer.winner(case)
    if Candidate.of(plan).rewrites:
        complain("the export has the plan's own kernels, since a language model's serve only one kind of call")
    product = cast(Exportable, case.make_operation(matrix)).export(plan, device)
    write_files(folder, program_files(product, device, case.matrix.name, folder.name))
    return shlex.join(["make", "-C", str(folder), *compiler_setting(), "run"])


def compiler_setting() -> list[str]:
    """Return the argument NVCC=... if make would find no nvcc, or another version than gsparse uses."""
    setting = []
    with suppress(CompileError):  # Either compiler may be missing.
        setting = [f"NVCC={shlex.quote(find_nvcc()).replace('$', '$$')}"]
        if query_compiler(shutil.which("nvcc") or "nvcc", "--version") == query_compiler(find_nvcc(), "--version"):
            return []
    return setting
