"""Renders the templates of this folder. Jinja picks types, constants and phases; the rest is ordinary CUDA."""

from pathlib import Path

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader([Path(__file__).parent / "spmm", Path(__file__).parent]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


def render(template: str, **context: object) -> str:
    return _ENVIRONMENT.get_template(template).render(context)
