"""Composes the files under conf/ with a user's overrides."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from traceback import walk_tb
from typing import Any, cast, get_origin

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.schema import CliConfig, PruneConfig, Suite, WorkflowConfig
from gsparse.evaluation.store.storage import digest
from gsparse.evaluation.studies.schema import STUDIES
from gsparse.evaluation.versions import PACKAGE

CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"  # in a wheel, or in a checkout

NEXT_KEY = re.compile(r"\s+(?=\+*[\w.]+=|~\w)")
_HYDRAS_PREAMBLE = re.compile(r"\w+ raised while composing config:\n")  # the cause is on the next line
QUOTES = "'\""  # Snakemake drops one that ends the overrides, so they need not pair up

STORE = ConfigStore.instance()
STORE.store("workflow_schema", WorkflowConfig)
STORE.store("cli_schema", CliConfig)
STORE.store("prune_schema", PruneConfig)
for _name, _schema in STUDIES.items():
    STORE.store(_name, _schema, group="study")

_STUDY_KEYS = {field.name: field.type for schema in STUDIES.values() for field in fields(schema)}


def load_workflow(experiment: str, overrides: str = "") -> WorkflowConfig:
    """Return the settings of an experiment. Each override lasts until the next key, so a value may hold spaces."""
    translated = [f"experiment={quoted(experiment)}"]
    for typed in filter(None, NEXT_KEY.split(overrides.strip())):
        key, _, value = typed.partition("=")
        if key == "arguments":
            translated += _translate_options(value)
        elif study_key := re.fullmatch(r"study\.(\w+)", key):
            name = study_key[1]
            translated.append(_set_study_key(name, items_of(value) if _is_list(name) else [value.strip(QUOTES)]))
        else:
            translated.append(checked_override(typed))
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
            yield checked_override(f"{name}={' '.join(values)}")
        else:
            yield _set_study_key(name, values if _is_list(name) else [" ".join(values)])


def _is_list(study_key: str) -> bool:
    return get_origin(_STUDY_KEYS.get(study_key)) is list


def _set_study_key(name: str, values: Sequence[str]) -> str:
    """Return the override of one key of a study. Every value is quoted, and the schema converts it to its type."""
    if name not in _STUDY_KEYS:
        raise InputError(f"there is no key 'study.{name}'; a study's keys are in its file in conf/experiment")
    listed = ",".join(map(quoted, values))
    return f"study.{name}=[{listed}]" if _is_list(name) else f"study.{name}={listed}"


def checked_override(typed: str) -> str:
    """In Hydra's grammar, whose own complaints do not say which override they mean."""
    written, keys = re.match(r"[+~]*((\w+)[\w.]*)", typed), [field.name for field in fields(WorkflowConfig)]
    if written and written[2] not in ("experiment", *keys):
        # This comes first because later messages quote the value, which may be a secret.
        guess = "".join(f"; did you mean {key}?" for key in get_close_matches(written[2], keys, 1))
        raise InputError(f"there is no key {written[1]!r}{guess}")
    override = for_workflow(typed)
    try:
        key = OverridesParser.create().parse_override(override).key_or_group
    except HydraException:
        raise InputError(f"cannot read {typed!r}; write overrides='KEY=VALUE KEY=[VALUE,VALUE]'") from None
    if key == "experiment":  # its rows would be stored under another experiment's name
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
    with one_line_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            config = OmegaConf.to_object(hydra.compose("workflow", list(overrides)))
        except RecursionError:
            raise InputError("a config file is nested too deeply, or holds itself") from None
    _refuse_added_keys(config)
    return cast(WorkflowConfig, config)


def _refuse_added_keys(node: Any, path: str = "") -> None:
    """Refuse a key that Hydra's `+key=` added beside the schema, since nothing would read it."""
    if is_dataclass(node) and (added := vars(node).keys() - {field.name for field in fields(node)}):
        raise InputError(f"there is no key {path + min(added)!r}")
    children = vars(node) if is_dataclass(node) else node if isinstance(node, dict) else {}
    for key, child in children.items():
        _refuse_added_keys(child, f"{path}{key}.")


def for_workflow(override: str) -> str:
    """The override in Hydra's grammar: one value may stand for a list, and text needs no quotes."""
    key, equals, value = override.partition("=")
    if not equals:
        return override
    if key in ("results", "build", "training", "suite", "machine"):
        return f"{key}={quoted(value.strip(QUOTES))}"
    if is_plan_key(key):
        return plan_override(key, value)
    if key in ("columns", "effort", "quantize", "includes"):
        return f"{key}=[{','.join(items_of(value))}]"
    if key in ("matrices", "suite.files", "suite.folders", "suite.suitesparse", "suite.shapes"):
        return f"{key}=[{','.join(map(quoted, items_of(value)))}]"
    if key in ("precision", "strategy", "device"):
        return f"{key}={group_option(key, items_of(value))}"
    return override


def items_of(text: str) -> list[str]:
    """The items of `a`, `a,b` or `[a,b]`. Quotes protect a comma."""
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    items = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))""", listed)
    return [single or double or bare.strip() for single, double, bare in items]


def quoted(text: str) -> str:
    """Text that Hydra and OmegaConf take literally, whatever spaces, accents or signs it holds."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def group_option(group: str, names: Sequence[str]) -> str:
    """An option of a Hydra group that stands for these names, so that `device=cuda:1` needs no file.

    A file of the same name wins. The code that uses a name checks it, and knows the choices.
    """
    option = "+".join(names)
    if not re.fullmatch(r"[\w:+-]+", option, re.ASCII):
        raise InputError(f"unknown {group} {','.join(names)!r}")
    if not (CONF / group / f"{option}.yaml").exists():
        STORE.store(option, {"name": option} if group == "device" else list(names), group=group)
    return quoted(option)  # Hydra takes no bare number for an option


def is_plan_key(key: str) -> bool:
    return re.fullmatch(r"\+*plan(\..+)?", key) is not None


def plan_override(key: str, text: str, sweep: bool = False) -> str:
    """`plan=` takes a name in conf/plan, a YAML file or a YAML mapping. `plan.KEY=` sets one key to a YAML value."""
    text = text.strip(QUOTES)
    if "." in key:
        values = parsed_yaml(f"[{text}]", key) if sweep else [parsed_yaml(text, key)]
        return f"++{key.lstrip('+')}={','.join(map(in_hydras_grammar, values))}"
    if re.fullmatch(r"\w+(,\w+)*", text, re.ASCII):
        return f"plan={','.join(map(quoted, text.split(',')))}"
    if text.startswith("{"):
        plan = parsed_yaml(text, "plan")
    elif (path := Path(text).expanduser()).is_file():
        plan = parsed_yaml(path.read_text(encoding="utf-8-sig", errors="replace"), text)
    else:
        raise InputError(f"plan={text} is no file, no name in conf/plan and no {{KEY: VALUE, ...}}")
    if not plan or not isinstance(plan, dict):
        raise InputError(f"plan={text} must hold keys and values, such as `warp: rows(1) TOTAL`")
    option = f"written_{digest(repr(plan))}"
    with one_line_errors():
        STORE.store(option, plan, group="plan")
    return f"plan={option}"


def parsed_yaml(text: str, origin: str) -> Any:
    """As Hydra reads its own files, so a key that is given twice is a mistake."""
    try:
        return cast(dict, OmegaConf.to_container(OmegaConf.from_dotlist([f"plan={text}"])))["plan"]
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply, or holds itself") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{origin} is not YAML: {' '.join(str(error).split())}") from None


def in_hydras_grammar(value: Any) -> str:
    """Hydra would take a bare `rows(1)` for a call of one of its functions."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_hydras_grammar(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_hydras_grammar, value))}]"
    return quoted(value) if isinstance(value, str) else "null" if value is None else str(value)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turns Hydra's and OmegaConf's reports of a mistake, which fill many lines, into an InputError."""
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
