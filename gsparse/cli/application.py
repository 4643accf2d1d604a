"""Run a function as a Hydra application that leaves no files behind, and that reports a mistake in one line."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

import hydra
from hydra._internal.utils import get_args_parser  # This is the parser that hydra.main uses, in all of 1.3.
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

import gsparse
from gsparse.core.errors import Error, InputError
from gsparse.core.files import expand_user, scratch_folder
from gsparse.evaluation.experiments.config import (
    CONF,
    STORE,
    is_plan_key,
    list_keys,
    one_line_errors,
    quote_literal,
    translate_override,
)
from gsparse.evaluation.store.records import write_json
from gsparse.refine.chat import KEY_VARIABLE

_NAMES_A_SECRET = re.compile(r"(?i)[-+~]*((?:[\w.-]*[._-])?(?:api)?(?:key|token|secret|password))(?:[=:\s]|$)")


def is_sweep(arguments: Sequence[str]) -> bool:
    return not {"-m", "--multirun"}.isdisjoint(arguments)


def check_output_path(name: str) -> Path:
    """Return the path of a file that a command is to write, if its folder exists."""
    if not (path := expand_user(name)).parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    return path


def run_application(
    config_name: str, schema: type, task: Callable[[Any], Iterable[Any] | None], rows: list[Any] | None = None
) -> None:
    """Call `task` with each config that the command line asks for, as an instance of `schema`.

    The dataclasses that the task yields are added to `rows` as JSON data, even if a job fails or a launcher runs it on
    another host. Without `rows` there can be no sweep, since all jobs would write to one output.
    """
    program, *arguments = sys.argv
    if "--version" in arguments:  # Hydra would print its own version.
        print("gsparse", gsparse.__version__)
        return
    if (sweep := is_sweep(arguments)) and rows is None:
        raise InputError("this command takes no -m: run it once for each setting")
    STORE.store(f"{config_name}_schema", schema)
    arguments = _translate_arguments(arguments or ["--help"], schema)

    @hydra.main(str(CONF), config_name, version_base="1.3")
    def run_job(config: DictConfig) -> None:
        output: dict[str, Any] = {"rows": [], "error": ""}
        try:
            with one_line_errors():
                output["rows"].extend(task(OmegaConf.to_object(config)) or ())
        except (Error, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            output["error"] = str(error)  # If it were raised, it would end a sweep, and Hydra would add a line to it.
        finally:
            write_json(folder / f"{HydraConfig.get().job.num if sweep else 0:09}.json", output)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit.
    has_launcher = any(argument.startswith("hydra/launcher=") for argument in arguments)
    with _shared_folder() if has_launcher else scratch_folder(Path(tempfile.gettempdir())) as folder:
        sweep_folder = [f"hydra.sweep.dir={quote_literal(str(folder))}"] if sweep else []
        sys.argv = [program, *sweep_folder, *arguments]
        try:
            with one_line_errors():
                run_job()
        finally:
            outputs = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
            if rows is not None:
                rows.extend(row for output in outputs for row in output["rows"])
    if errors := dict.fromkeys(output["error"] for output in outputs if output["error"]):
        raise Error("; ".join(errors))


@contextmanager
def _shared_folder() -> Iterator[Path]:
    """Yield a folder for a launcher's jobs. A cluster's nodes share the working folder, but not /tmp.

    It stays if the launcher fails, since it holds the logs, or if the command is killed, since jobs outlive that.
    """
    folder, has_logs = Path(tempfile.mkdtemp(prefix="gsparse-sweep-", dir=Path.cwd())), False
    try:
        yield folder
    except Exception as error:
        if has_logs := type(error).__module__.startswith("submitit."):
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"the launcher reports: {cause} (the jobs' logs are in {folder}/.submitit)") from error
        raise
    finally:
        if not has_logs:
            shutil.rmtree(folder, ignore_errors=True)


def _translate_arguments(arguments: Sequence[str], schema: type) -> list[str]:
    """Check a command line, and return it in Hydra's grammar. The settings come first, as Hydra needs them together."""
    parser, keys = get_args_parser(), list(list_keys(schema))
    parser.allow_abbrev = False
    given, unknown = parser.parse_known_intermixed_args(arguments)
    for argument in (*unknown, *given.overrides):
        _refuse_added_key(argument, keys, given.config_dir)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(f"there is no option {unknown[0]}{_suggest_key(name, keys)}")
    if sum(map(bool, (given.run, given.multirun, given.cfg, given.info, given.shell_completion))) > 1:
        raise InputError("give only one of -m, --run, --cfg, --info and --shell-completion")
    if given.shell_completion:  # Its settings are Hydra's own.
        return list(arguments)

    def translate(setting: str) -> str:
        written, equals, value = setting.partition("=")
        key = written.lstrip("+")
        if not equals:
            raise InputError(f"expected KEY=VALUE, not {setting!r}{_suggest_key(key, keys, f'{keys[0]}={setting}')}")
        if key in keys or ("plan" in keys and is_plan_key(key)):
            return translate_override(key, value, schema, given.multirun)
        if key.startswith(("hydra.", "hydra/")) or given.config_dir:  # A user's own configs may have other groups.
            return setting
        raise InputError(f"there is no key {key!r}{_suggest_key(key, keys)}")

    return [*map(translate, given.overrides), *(each for each in arguments if each not in given.overrides)]


def _suggest_key(word: str, keys: Sequence[str], otherwise: str = "") -> str:
    guess = next((f"{key}=..." for key in get_close_matches(word, keys)), otherwise)
    return f"; did you mean {guess}? See --help" if guess else "; see --help"


def _refuse_added_key(argument: str, keys: Sequence[str], config_dir: str | None) -> None:
    """Refuse a setting that Hydra would add to the config, where nothing would read it.

    This checks what Hydra gets unchanged: its own keys, and any key if there is a user's folder of configs. No message
    quotes the value, which may be a secret.
    """
    written = argument.partition("=")[0]
    key, is_added = written.lstrip("+~"), written.startswith("+")
    if key in keys or is_plan_key(key) or key.startswith("hydra/"):
        return
    is_hydras, secret = key.startswith("hydra."), _NAMES_A_SECRET.match(argument)
    if secret and "refine.endpoint" in keys and (not is_hydras or key.endswith(KEY_VARIABLE)):
        raise InputError(f"there is no key {secret[1]!r}; a server's key comes from the variable {KEY_VARIABLE}")
    if is_hydras:
        is_known = not is_added or _has_key(HydraConf, key.split(".")[1:])
    elif config_dir and "=" in argument and not argument.startswith("-"):
        is_group = bool(key) and Path(config_dir, key.partition("@")[0]).is_dir()
        is_known = is_group or (not is_added and key.partition(".")[0] in keys)
    else:
        return
    if not is_known:
        raise InputError(f"there is no key {key!r}; see --help")


def _has_key(schema: Any, path: Sequence[str]) -> bool:
    """Return whether a schema has this nested key. A mapping, or a plugin's settings, may hold any key."""
    if not path or not is_dataclass(schema):
        return True
    children = get_type_hints(schema)
    return path[0] in children and _has_key(children[path[0]], path[1:])
