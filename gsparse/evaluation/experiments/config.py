"""Composes the files under conf/ with a user's overrides."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from typing import Any, cast

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.overrides import (
    CONF,
    QUOTES,
    STORE,
    list_keys,
    one_line_errors,
    quote_literal,
    translate_override,
)
from gsparse.evaluation.experiments.schema import Suite, WorkflowConfig
from gsparse.evaluation.studies.schema import STUDIES

NEXT_KEY = re.compile(r"\s+(?=\+*[\w.]+=|~\w)")

STORE.store("workflow_schema", WorkflowConfig)
for _name, _schema in STUDIES.items():
    STORE.store(_name, _schema, group="study")


def load_workflow(experiment: str, overrides: str = "") -> WorkflowConfig:
    """Return the settings of an experiment. Each override lasts until the next key, so a value may hold spaces."""
    settings = filter(None, NEXT_KEY.split(overrides.strip()))
    translated = [f"experiment={quote_literal(experiment)}", *map(_check_override, settings)]
    if keys := [override for override in translated if re.match(r"[+~]*study\.", override)]:
        with _composing():
            if hydra.compose("workflow", translated[:1]).study is None:
                raise InputError(f"the experiment {experiment} is no study, so it has no {keys[0].partition('=')[0]}")
    return compose_workflow(translated)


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
