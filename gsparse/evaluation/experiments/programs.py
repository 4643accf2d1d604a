"""The commands of the experiments that have no sweeps, but measure by themselves and keep a table of their own."""

import shlex
import sys
from pathlib import Path

from gsparse.core.errors import DeviceError, InputError
from gsparse.evaluation.experiments.config import included
from gsparse.evaluation.experiments.schema import WorkflowConfig
from gsparse.evaluation.experiments.sweeps import REPLACEABLE
from gsparse.evaluation.machine import Machine
from gsparse.evaluation.store.ledger import rows_in

SWEEP_KEYS = (*REPLACEABLE, "suite", "matrices")


def commands_of(experiment: str, config: WorkflowConfig, machine: Machine, results: str) -> dict[str, list[str]]:
    """The experiment's own, or those of its parts, by their names.

    Parts are left out without a GPU, and if the overrides ask for certain matrices or problems.
    """

    def command(module: str, *words: str) -> list[str]:
        settings = [f"--results={results}", f"--device={machine.device}"]
        return [sys.executable, "-m", f"gsparse.evaluation.{module}", *words, *settings]

    def is_measured(name: str) -> bool:
        return (machine.hardware.name,) in rows_in(table_of(name, results), ())

    if config.program:
        if given := keys_given(config, *SWEEP_KEYS, "skip_measured", "includes"):
            raise InputError(f"the experiment {experiment} has no sweeps, so it takes arguments=, not {given[0]}=")
        if machine.emulated:
            raise DeviceError(f"the experiment {experiment} only takes times, so it needs a GPU")
        return {experiment: command(*config.program) + words_of(config.arguments)}
    if config.arguments:
        raise InputError(f"the experiment {experiment} runs no program, so it takes no arguments")
    if machine.emulated or keys_given(config, *SWEEP_KEYS):
        return {}
    return {
        name: command(*part.program)
        for name, part in included(config)
        if part.program and not (config.skip_measured and is_measured(name))
    }


def table_of(experiment: str, results: str) -> Path:
    return Path(results, f"{experiment}.csv")


def keys_given(config: WorkflowConfig, *keys: str) -> list[str]:
    usual = WorkflowConfig()
    return [key for key in keys if getattr(config, key) not in (getattr(usual, key), False)]


def words_of(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError as error:
        raise InputError(f"arguments={arguments} cannot be split into words: {error}") from None
