"""Imports point one way, as docs/design.md draws them."""

import ast
from pathlib import Path

import gsparse

PACKAGE = Path(gsparse.__file__).parent
PUBLIC = "the public interface"
LAYERS = [
    {"shared"},
    {"matrices", "runtime"},
    {"kernels", "baselines"},
    {"tuning"},
    {PUBLIC},
    {"torch"},
    {"evaluation", "exporting"},
    {"cli"},
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}
MODULES = dict.fromkeys(["errors", "files", "interrupts", "precision", "recognising", "xp"], "shared") | {
    "__main__": "cli"
}


def part_of(name):
    """Of a name at the top of the package."""
    return name if name and (PACKAGE / name).is_dir() else MODULES.get(name, PUBLIC)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}.".split(".") for alias in node.names)
            yield from (part_of(name[1]) for name in names if name[0] == "gsparse")


def test_a_part_imports_only_itself_and_those_below():
    imports = {
        (part_of(path.relative_to(PACKAGE).with_suffix("").parts[0]), other)
        for path in PACKAGE.rglob("*.py")
        for other in imported_parts(path)
    }
    assert {("kernels", "runtime"), (PUBLIC, "tuning")} <= imports
    assert {(part, other) for part, other in imports if other != part and HEIGHTS[other] >= HEIGHTS[part]} == set()
