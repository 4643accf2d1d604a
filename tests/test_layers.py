"""Imports point one way, as docs/develop/design.md draws them."""

import ast
from pathlib import Path

import pytest

import gsparse

PACKAGE = Path(gsparse.__file__).parent
BELOW_API = {"matrices", "runtime", "ops", "tuning", "refine", "export"}
MAY_IMPORT = {  # Every folder may also import `core`.
    "core": set(),
    "matrices": set(),
    "runtime": set(),
    "ops": {"matrices", "runtime"},
    "tuning": {"runtime"},
    "refine": {"tuning", "runtime"},
    "export": {"runtime"},
    "api": BELOW_API,
    "torch": {"api", "ops", "matrices", "runtime"},
    "evaluation": {*BELOW_API, "api", "torch"},
    "cli": {*BELOW_API, "api", "torch", "evaluation"},
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1:] for name in names if name[0] == "gsparse" and name[1:])


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    paths = list((PACKAGE / folder).rglob("*.py"))
    allowed = {"core", folder, *MAY_IMPORT[folder]}
    imports = {(path.name, name[0]) for path in paths for name in imported_names(path) if name[0] in MAY_IMPORT}
    assert paths
    assert {(module, other) for module, other in imports if other not in allowed} == set()
