"""Composes the files under conf/ with users' KEY=VALUE settings, for the commands and the workflow alike.

Hydra's grammar needs quotes around most text, brackets around a list, and a file for each option of a group. Users may
leave all of these out, since a config's schema says what each key holds.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from functools import cache
from traceback import walk_tb
from typing import Any, cast, get_args, get_origin

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from gsparse.core.errors import InputError
from gsparse.core.files import expand_user
from gsparse.evaluation.experiments.schema import Suite, WorkflowConfig
from gsparse.evaluation.provenance import PACKAGE
from gsparse.evaluation.store.records import digest
from gsparse.evaluation.studies.schema import STUDIES

# A wheel holds the configs inside the package, and a checkout beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
STORE = ConfigStore.instance()
QUOTES = "'\""

_NAME_GROUPS = ("precision", "strategy", "device")  # Any name is an option of these groups, with or without a file.
_KEYWORD_KEYS = ("operator", "effort", "layout", "quantize")  # These hold a keyword, and keep Hydra's own grammar.
_HYDRAS_PREAMBLE = re.compile(r"\w+ raised while composing config:\n")
_NEXT_KEY = re.compile(r"\s+(?=\+*[\w.]+=|~\w)")

STORE.store("workflow_schema", WorkflowConfig)
for _name, _schema in STUDIES.items():
    STORE.store(_name, _schema, group="study")


@cache
def list_keys(schema: type) -> dict[str, Any]:
    """Return the type of each key that a schema offers. A nested schema offers its subclasses' keys too."""
    keys: dict[str, Any] = {}
    for field in fields(schema):
        nested = next(filter(is_dataclass, (field.type, *get_args(field.type))), None)
        if nested is None or field.name in _NAME_GROUPS or get_origin(field.type) is dict:
            keys[field.name] = field.type
            continue
        if (CONF / field.name).is_dir():  # Such a key also takes the name of a file in its group.
            keys[field.name] = str
        for each in (cast(type, nested), *cast(type, nested).__subclasses__()):
            keys |= {f"{field.name}.{key}": kind for key, kind in list_keys(each).items()}
    return keys


def translate_override(key: str, value: str, schema: type, sweep: bool = False) -> str:
    """Return a setting in Hydra's grammar. With `sweep`, commas may separate the values of several jobs."""
    kind = list_keys(schema).get(key)
    if is_plan_key(key):
        return _translate_plan(key, value.strip(QUOTES), sweep)
    if key in _NAME_GROUPS:
        names = split_items(value)
        options = [[name] for name in names] if sweep else [names]
        return f"{key}={','.join(_register_option(key, each) for each in options)}"
    if get_origin(kind) is list:
        items = split_items(value)
        return f"{key}=[{','.join(map(quote_literal, items) if kind == list[str] else items)}]"
    if key == "matrix" and sweep and not os.path.exists(expand_user(value)):  # noqa: PTH110 (pathlib's raises on a long list)
        return f"{key}={','.join(map(quote_literal, split_items(value)))}"
    is_text = kind is str or (kind == str | None and value != "null")
    return f"{key}={quote_literal(value) if is_text and key not in _KEYWORD_KEYS else value}"


def split_items(text: str) -> list[str]:
    """Return the items of `a`, `a,b` or `[a,b]`. Quotes protect a comma."""
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    items = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))""", listed)
    return [single or double or bare.strip() for single, double, bare in items]


def quote_literal(text: str) -> str:
    """Quote text so that Hydra and OmegaConf take it literally, whatever spaces, accents or signs it holds."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def is_plan_key(key: str) -> bool:
    return re.fullmatch(r"\+*plan(\..+)?", key) is not None


def _register_option(group: str, names: Sequence[str]) -> str:
    """Return an option of a Hydra group that stands for these names, so that `device=cuda:1` needs no file.

    A file of the same name wins. The code that uses a name checks it, since only that code knows the choices.
    """
    option = "+".join(names)
    if not re.fullmatch(r"[\w:+-]+", option, re.ASCII):
        raise InputError(f"unknown {group} {','.join(names)!r}")
    if not (CONF / group / f"{option}.yaml").exists():
        STORE.store(option, {"name": option} if group == "device" else list(names), group=group)
    return quote_literal(option)  # Hydra takes no bare number for an option.


def _translate_plan(key: str, text: str, sweep: bool) -> str:
    """Translate `plan=`, which takes a name in conf/plan, a YAML file or a mapping, or `plan.KEY=` with a value."""
    if "." in key:
        values = _parse_yaml(f"[{text}]", key) if sweep else [_parse_yaml(text, key)]
        return f"++{key.lstrip('+')}={','.join(map(_format_for_hydra, values))}"
    if re.fullmatch(r"\w+(,\w+)*", text, re.ASCII):
        return f"plan={','.join(map(quote_literal, text.split(',')))}"
    if text.startswith("{"):
        plan = _parse_yaml(text, "plan")
    elif (path := expand_user(text)).is_file():
        plan = _parse_yaml(path.read_text(encoding="utf-8-sig", errors="replace"), text)
    else:
        raise InputError(f"plan={text} is no file, no name in conf/plan and no {{KEY: VALUE, ...}}")
    if not plan or not isinstance(plan, dict):
        raise InputError(f"plan={text} must hold keys and values, such as `warp: rows(1) TOTAL`")
    option = f"written_{digest(repr(plan))}"
    with one_line_errors():
        STORE.store(option, plan, group="plan")
    return f"plan={option}"


def _parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML as Hydra parses its own files, where a key that is given twice is an error."""
    try:
        return cast(dict, OmegaConf.to_container(OmegaConf.from_dotlist([f"plan={text}"])))["plan"]
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply, or holds itself") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{origin} is not YAML: {' '.join(str(error).split())}") from None


def _format_for_hydra(value: Any) -> str:
    """Write a value with all its text quoted, since Hydra would take a bare `rows(1)` for one of its functions."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_for_hydra(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_format_for_hydra, value))}]"
    return quote_literal(value) if isinstance(value, str) else "null" if value is None else str(value)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's reports of a mistake, which fill many lines, into an InputError."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} is not set; add {error.full_key}=...") from error
    except MissingConfigException as error:
        choices = f"; choose from {', '.join(error.options)}" if error.options else ""
        raise InputError(f"there is no config {error.missing_cfg_file!r}{choices}") from error
    except UnicodeDecodeError as error:
        line = error.object[error.object.rfind(b"\n", 0, error.start) + 1 :].partition(b"\n")[0]
        text = "".join(filter(str.isprintable, line[:60].decode(errors="replace")))
        raise InputError(f"a file with the line {text!r} is not UTF-8 text; save it as that") from error
    except yaml.YAMLError as error:
        advice = "; indent it with spaces, not tabs" if "'\\t'" in str(error) else ""
        raise InputError(f"a config file is not YAML: {' '.join(str(error).split())}{advice}") from error
    except OSError as error:
        if not str(error).startswith("Invalid loaded object type"):  # OmegaConf has no class for this mistake.
            raise
        raise InputError("a config file holds only a single value, such as a number; write KEY: VALUE") from error
    except (HydraException, OmegaConfBaseException) as error:
        if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
            raise InputError(f"these settings need the environment variable {unset[1]}, which is not set") from error
        reports = [_HYDRAS_PREAMBLE.sub("", str(part)) for part in (error, error.__cause__) if part and str(part)]
        lines = [report.partition("\n")[0].rstrip(".") for report in reports]
        hint = "; add -m to sweep over the values" if "--multirun" in str(error) else ""
        raise InputError(": ".join(lines) + hint) from error
    except (ValueError, AssertionError) as error:  # Hydra raises these for a faulty defaults list or header.
        *_, (origin, _) = walk_tb(error.__traceback__)
        if not origin.f_globals.get("__name__", "").startswith("hydra."):
            raise
        cause = f": {error}" if isinstance(error, ValueError) else ""
        raise InputError(f"a config file has faulty defaults or a faulty header{cause}") from error


def load_workflow(experiment: str, overrides: str = "") -> WorkflowConfig:
    """Return the settings of an experiment. Each override lasts until the next key, so a value may hold spaces."""
    translated = [f"experiment={quote_literal(experiment)}"]
    for typed in filter(None, _NEXT_KEY.split(overrides.strip())):
        key, _, value = typed.partition("=")
        translated += _translate_options(value) if key == "arguments" else [_check_override(typed)]
    if keys := [override for override in translated if re.match(r"[+~]*study\.", override)]:
        with _composing():
            if hydra.compose("workflow", translated[:1]).study is None:
                raise InputError(f"the experiment {experiment} is no study, so it has no {keys[0].partition('=')[0]}")
    return compose_workflow(translated)


def _translate_options(text: str) -> Iterator[str]:
    """Yield the overrides that `arguments=` spells as options: `--sides 20 50` stands for `study.sides=20,50`."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"arguments={text} cannot be split into words: {error}") from None
    options: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            options.append(word[2:].split("=", 1))
        elif options:
            options[-1].append(word)
        else:
            raise InputError(f"arguments={text} must start with an option, as in arguments=--sides 20 50")
    for option, *values in options:
        name, values = option.replace("-", "_"), values or ["true"]
        if name in ("device", "results", "skip_measured"):
            yield _check_override(f"{name}={' '.join(values)}")
        else:
            is_list = get_origin(list_keys(WorkflowConfig).get(f"study.{name}")) is list
            yield _check_override(
                f"study.{name}={','.join(map(quote_literal, values)) if is_list else ' '.join(values)}"
            )


def _check_override(typed: str) -> str:
    """Return an override in Hydra's grammar. Each is checked alone, since Hydra's errors do not name the override."""
    written, keys = re.match(r"[+~]*((\w+)[\w.]*)", typed), [field.name for field in fields(WorkflowConfig)]
    if written and written[2] not in ("experiment", *keys):
        # This comes first because later messages quote the value, which may be a secret.
        guess = "".join(f"; did you mean {key}?" for key in get_close_matches(written[2], keys, 1))
        raise InputError(f"there is no key {written[1]!r}{guess}")
    if written and written[2] == "study" and written[1].count(".") == 1 and written[1] not in list_keys(WorkflowConfig):
        raise InputError(f"there is no key {written[1]!r}; a study's keys are in its file in conf/experiment")
    key, equals, value = typed.partition("=")
    if list_keys(WorkflowConfig).get(key) in (str, str | None):
        value = value.strip(QUOTES)  # Snakemake drops a quote that ends the overrides, so they need not pair up.
    override = translate_override(key, value, WorkflowConfig) if equals else typed
    try:
        key = OverridesParser.create().parse_override(override).key_or_group
    except HydraException:
        raise InputError(f"cannot read {typed!r}; write overrides='KEY=VALUE KEY=[VALUE,VALUE]'") from None
    if key == "experiment":  # Its rows would be stored under another experiment's name.
        raise InputError(f"{typed} is no override; give it to --config, or to make as EXPERIMENT")
    return override


def load_suite(name: str) -> Suite:
    return compose_workflow([f"suite={name}"]).suite


def load_included(config: WorkflowConfig) -> Iterator[tuple[str, WorkflowConfig]]:
    """Yield the name and settings of each included experiment, with only the sweeps that are asked for."""
    for entry in config.includes:
        name, _, sweep = entry.partition(".")
        part = load_workflow(name)
        if part.includes:
            raise InputError(f"the experiment {name} includes others, so it cannot be included")
        if sweep and sweep not in part.sweeps:
            raise InputError(f"the experiment {name} has no sweep {sweep!r}; choose from {', '.join(part.sweeps)}")
        yield name, replace(part, sweeps={sweep: part.sweeps[sweep]}) if sweep else part


def compose_workflow(overrides: Sequence[str]) -> WorkflowConfig:
    with _composing():
        config = OmegaConf.to_object(hydra.compose("workflow", list(overrides)))
    _refuse_added_keys(config)
    return cast(WorkflowConfig, config)


@contextmanager
def _composing() -> Iterator[None]:
    """Let Hydra find the files under conf/, and report a mistake in them as an InputError."""
    with one_line_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            yield
        except RecursionError:
            raise InputError("a config file is nested too deeply, or holds itself") from None


def _refuse_added_keys(node: Any, path: str = "") -> None:
    """Refuse a key that Hydra's `+key=` added beside the schema, since nothing would read it."""
    if is_dataclass(node) and (added := vars(node).keys() - {field.name for field in fields(node)}):
        raise InputError(f"there is no key {path + min(added)!r}")
    children = vars(node) if is_dataclass(node) else node if isinstance(node, dict) else {}
    for key, child in children.items():
        _refuse_added_keys(child, f"{path}{key}.")
