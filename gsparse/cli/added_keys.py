"""Refuses the settings that Hydra would add to a config, where nothing would read them. No message quotes a value."""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

from hydra.conf import HydraConf

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.config import is_plan_key
from gsparse.refine.secret import KEY_VARIABLE

_NAMES_A_SECRET = re.compile(r"(?i)[-+~]*((?:[\w.-]*[._-])?(?:api)?(?:key|token|secret|password))(?:[=:\s]|$)")


def refuse_added_keys(arguments: Sequence[str], keys: Sequence[str], config_dir: str | None) -> None:
    """Checks what Hydra gets unchanged: its own keys, and any key beside a user's folder of configs."""
    for argument in arguments:
        written = argument.partition("=")[0]
        key, is_added = written.lstrip("+~"), written.startswith("+")
        if key in keys or is_plan_key(key) or key.startswith("hydra/"):
            continue
        is_hydras, secret = key.startswith("hydra."), _NAMES_A_SECRET.match(argument)
        if secret and "refine.endpoint" in keys and (not is_hydras or key.endswith(KEY_VARIABLE)):
            raise InputError(f"there is no key {secret[1]!r}; a server's key comes from the variable {KEY_VARIABLE}")
        if is_hydras:
            is_known = not is_added or _has_key(HydraConf, key.split(".")[1:])
        elif config_dir and "=" in argument and not argument.startswith("-"):
            is_group = bool(key) and Path(config_dir, key.partition("@")[0]).is_dir()
            is_known = is_group or (not is_added and key.partition(".")[0] in keys)
        else:
            continue
        if not is_known:
            raise InputError(f"there is no key {key!r}; see --help")


def _has_key(node: Any, path: Sequence[str]) -> bool:
    """Below a mapping or a plugin's settings, every key has a reader."""
    if not path or not is_dataclass(node):
        return True
    children = get_type_hints(node)
    return path[0] in children and _has_key(children[path[0]], path[1:])
