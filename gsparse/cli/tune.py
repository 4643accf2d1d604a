"""The `gsparse` command: tunes a kernel for a matrix, and shows it beside cuSPARSE."""

import os
import sys
from dataclasses import replace
from itertools import product
from typing import cast

from tqdm import tqdm

from gsparse.api.calls import check_emulated_work
from gsparse.cli.application import run_application
from gsparse.cli.arguments import is_sweep
from gsparse.cli.console import console
from gsparse.cli.display import Result, description_of, explanation_of, table_of
from gsparse.cli.export import destination, export
from gsparse.cli.refine import account_of, check_refinement, refine_case
from gsparse.core.errors import Error, PlanError
from gsparse.core.precision import precision_named
from gsparse.evaluation.exits import complain
from gsparse.evaluation.experiments.cases import Case, Search, width_of
from gsparse.evaluation.experiments.config import group_option, is_plan_key, items_of, plan_override, quoted
from gsparse.evaluation.experiments.schema import CliConfig
from gsparse.evaluation.experiments.sweeps import searches_of
from gsparse.evaluation.machine import Machine, probe
from gsparse.evaluation.stages.measuring import Measurer
from gsparse.evaluation.stages.multiplying import products_in
from gsparse.evaluation.store.records import SPGEMM, Outcome
from gsparse.matrices.convert import to_csr
from gsparse.matrices.csr import Csr
from gsparse.matrices.reading import expand_user
from gsparse.matrices.sources import Source, load, parse_source
from gsparse.ops.spmm.family import Problem
from gsparse.refine.loop import Refinement
from gsparse.refine.secret import withhold_key
from gsparse.runtime.device import Device, Layout
from gsparse.runtime.devices import open_device
from gsparse.tuning.planner import check_effort

USUAL_COLUMNS = 8


def main() -> None:
    session = Session(is_sweep(sys.argv))
    with console():
        try:
            run_application("cli", CliConfig, session.run, session.override_of, [session.results, session.refinements])
        finally:
            session.show()
    if not all(result.outcome.record.verified for result in session.results):
        raise SystemExit(1)
    if unanswered := [each for each in session.refinements if not each.answered]:
        complain(f"the model gave no reply: {unanswered[0].ending}")
        raise SystemExit(1)


def value_for_hydra(key: str, value: str, sweep: bool) -> str:
    """File names need no quotes, and a group's option needs no file."""
    if key == "matrix":
        several = sweep and not os.path.exists(expand_user(value))  # noqa: PTH110 (pathlib's raises on a long list)
        return ",".join(map(quoted, items_of(value) if several else [value]))
    if key in ("refine.endpoint", "refine.model"):
        return quoted(value)
    if key in ("precision", "strategy", "device"):
        names = items_of(value)
        return ",".join(group_option(key, [name]) for name in names) if sweep else group_option(key, names)
    return quoted(value) if key == "export" else value


class Session:
    """Gathers the results of one command, which with -m runs many configs."""

    def __init__(self, sweep: bool) -> None:
        self._sweep = sweep  # a launcher's job has another command line
        self.results: list[Result] = []
        self.refinements: list[Refinement] = []
        self._measurers: dict[str, Measurer] = {}
        self._bar = ProgressBar()

    def override_of(self, key: str, value: str) -> str:
        if is_plan_key(key):
            return plan_override(key, value, self._sweep)
        return f"{key}={value_for_hydra(key, value, self._sweep)}"

    def run(self, config: CliConfig) -> None:
        withhold_key()
        columns = width_of(config.operator, USUAL_COLUMNS) if config.columns is None else config.columns
        source, problem = parse_source(config.matrix), Problem(columns, cast(Layout, config.layout))
        quantize = "" if config.quantize in (None, "none") else str(config.quantize)
        check_effort(config.effort)
        searches = searches_of(config.strategy, [config.effort], config.deterministic, config.plan)
        cases = [
            Case(
                "cli", source, precision, problem, search.contender, search, operator=config.operator, quantize=quantize
            )
            for precision, search in product(config.precision or ["fp16" if quantize else "fp32"], searches)
        ]
        folder = None if config.export is None else destination(config.export, cases, self._sweep)
        machine = probe(config.device.name)
        if config.refine.wanted:
            check_refinement(config.refine, config.deterministic, open_device(machine.device))
        for case in cases:
            try:
                self.results.append(self._measure(case, machine, config))
            except Error as error:
                if len(cases) == 1 and not self._sweep:
                    raise
                self.results.append(Result(Outcome(case.record(machine, failure=str(error))), case.search))
            finally:
                self._bar.close()
        if folder and self.results[0].outcome.record.verified:
            command = export(self._measurers[config.device.name], cases[0], folder)
            self.results[0] = replace(self.results[0], exported=command)

    def show(self) -> None:
        for explanation in dict.fromkeys(map(explanation_of, self.results)):
            print(explanation, end="")
        if len(self.results) == 1 and not self._sweep:
            print(description_of(self.results[0]))
        elif self.results:
            print(table_of(self.results))
        for refinement in self.refinements:
            print(account_of(refinement))
        for failure in dict.fromkeys(result.outcome.record.failure for result in self.results):
            if failure:
                complain(failure)

    def _measure(self, case: Case, machine: Machine, config: CliConfig) -> Result:
        asked_for, explain = config.device.name, config.explain

        def load_matrix(case: Case, device: Device) -> Csr:
            source = cast(Source, case.matrix)
            matrix = load(source)
            if device.emulated and asked_for == "auto":
                work = (products_in(matrix), 1) if case.operator == SPGEMM else (matrix.nnz, case.problem.columns)
                check_emulated_work(work[0], matrix.shape[0], work[1])
            try:
                return to_csr(matrix, precision_named(case.precision))
            except Error as error:
                raise type(error)(f"{source.location}: {error}") from None

        if asked_for not in self._measurers:
            self._measurers[asked_for] = Measurer(machine, load_matrix, self._bar.show, remembered=True)
        measurer = self._measurers[asked_for]
        if config.refine.wanted:  # its winner is kept, and so is the one that is measured
            self.refinements.append(refine_case(measurer, case, config.refine, self._bar.show))
            if self.refinements[-1].interrupted:
                raise KeyboardInterrupt
        result = Result(measurer.measure(case), case.search, explanation=measurer.explain(case) if explain else "")
        if machine.emulated:
            return result
        try:
            cusparse = measurer.measure(replace(case, contender="cusparse", search=Search())).record
        except PlanError:
            return result
        if cusparse.failure:
            complain(f"cuSPARSE: {cusparse.failure}")
        return replace(result, cusparse_us=cusparse.time_us)


class ProgressBar:
    """Shows on a terminal only, and leaves no trace."""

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
