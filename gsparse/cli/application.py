"""Runs a function as a Hydra application that leaves no files behind."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

import gsparse
from gsparse.cli.arguments import OverrideOf, for_hydra, is_sweep
from gsparse.cli.launching import mailbox_for
from gsparse.core.errors import Error, InputError
from gsparse.evaluation.experiments.config import CONF, one_line_errors, quoted


def run_application(
    config_name: str, schema: type, task: Callable[[Any], None], override_of: OverrideOf, findings: Sequence[list] = ()
) -> None:
    """Calls `task` with each config that the command line asks for, as an instance of `schema`.

    `findings` are the lists to which it appends. They are filled even if a launcher runs it elsewhere. Without any
    there is no sweep, since the runs could not be told apart and would write to one output.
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

    program, *arguments = sys.argv
    if "--version" in arguments:  # Hydra would print its own
        print("gsparse", gsparse.__version__)
        return
    if is_sweep(arguments) and not findings:
        raise InputError("this command takes no -m: run it once for each setting")
    arguments = for_hydra(arguments or ["--help"], schema, override_of)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit
    with mailbox_for([mistakes, *findings]) as mailbox, one_line_errors():
        folder = [f"hydra.sweep.dir={quoted(str(mailbox.folder))}"] if is_sweep(arguments) else []
        sys.argv = [program, *folder, *arguments]
        application()
    if len(causes := dict.fromkeys(map(str, mistakes))) > 1:
        raise Error("; ".join(causes))
    if mistakes:
        raise mistakes[0]
