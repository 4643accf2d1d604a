"""Turns a command line into one for Hydra, whose own reports of a slip are long, or name its internals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from difflib import get_close_matches

from hydra._internal.utils import get_args_parser  # the one that hydra.main uses, in all of 1.3

from gsparse.cli.added_keys import refuse_added_keys
from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.config import is_plan_key
from gsparse.refine.settings import Settings

OverrideOf = Callable[[str, str], str]  # a key and a value as the user wrote it, in Hydra's grammar


def is_sweep(arguments: Sequence[str]) -> bool:
    return not {"-m", "--multirun"}.isdisjoint(arguments)


def for_hydra(arguments: Sequence[str], schema: type, override_of: OverrideOf) -> list[str]:
    """The settings come first, since Hydra takes them only in one run. Its flags follow as they are."""
    parser, keys = get_args_parser(), list(_keys_of(schema))
    parser.allow_abbrev = False
    given, unknown = parser.parse_known_intermixed_args(arguments)
    refuse_added_keys([*unknown, *given.overrides], keys, given.config_dir)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(f"there is no option {unknown[0]}{_hint(name, keys)}")
    if sum(map(bool, (given.run, given.multirun, given.cfg, given.info, given.shell_completion))) > 1:
        raise InputError("give only one of -m, --run, --cfg, --info and --shell-completion")
    if given.shell_completion:  # its settings are Hydra's own
        return list(arguments)

    def override(setting: str) -> str:
        written, equals, value = setting.partition("=")
        key = written.lstrip("+")
        if not equals:
            raise InputError(f"expected KEY=VALUE, not {setting!r}{_hint(key, keys, f'{keys[0]}={setting}')}")
        if key in keys or ("plan" in keys and is_plan_key(key)):
            return override_of(key, value)
        if key.startswith(("hydra.", "hydra/")) or given.config_dir:  # a user's own configs may have other groups
            return setting
        raise InputError(f"there is no key {key!r}{_hint(key, keys)}")

    return [*map(override, given.overrides), *(each for each in arguments if each not in given.overrides)]


def _keys_of(schema: type) -> Iterator[str]:
    for field in fields(schema):
        if field.type is Settings:
            yield from (f"{field.name}.{key}" for key in _keys_of(Settings))
        else:
            yield field.name


def _hint(word: str, keys: Sequence[str], otherwise: str = "") -> str:
    guess = next((f"{key}=..." for key in get_close_matches(word, keys)), otherwise)
    return f"; did you mean {guess}? See --help" if guess else "; see --help"
