"""Runs a function as a Hydra application that leaves no files behind and reports a mistake in one line."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from gsparse.cli.launching import mailbox_for
from gsparse.errors import Error, InputError
from gsparse.evaluation.experiments.config import CONF, one_line_errors, quoted


def is_sweep() -> bool:
    return not {"-m", "--multirun"}.isdisjoint(sys.argv)


def run_application(
    config_name: str, task: Callable[[Any], None], override_of: Callable[[str, str], str], findings: Sequence[list] = ()
) -> None:
    """Calls `task` with each config that the command line asks for, as an instance of its schema.

    `findings` are the lists to which it appends. They are filled even if a launcher runs it elsewhere.
    """

    mistakes: list[Exception] = []

    @hydra.main(str(CONF), config_name, version_base="1.3")
    def application(config: DictConfig) -> None:
        try:
            with one_line_errors():
                task(OmegaConf.to_object(config))
        except (Error, OSError) as error:
            mistakes.append(error)  # raised through Hydra, it would gain a second line
        mailbox.send()

    def for_hydra(argument: str) -> str:
        key, equals, value = argument.partition("=")
        return override_of(key, value) if equals else argument

    program, *arguments = sys.argv
    if arguments and "=" not in arguments[0] and not arguments[0].startswith("-"):
        raise InputError(f"expected KEY=VALUE, such as matrix={arguments[0]}; see --help")
    # Hydra takes its settings in one run of arguments, so -m goes ahead of them.
    sweep = ["--multirun"] if is_sweep() else []
    settings = [for_hydra(argument) for argument in arguments if argument not in ("-m", "--multirun")]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit
    with mailbox_for([mistakes, *findings]) as mailbox, one_line_errors():
        sweep += [f"hydra.sweep.dir={quoted(str(mailbox.folder))}"] if sweep else []
        sys.argv = [program, *sweep, *(settings if arguments else ["--help"])]
        application()
    if mistakes:
        raise mistakes[0]
