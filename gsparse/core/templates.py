"""Renders Jinja templates: kernels, exported programs, prompts and reports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2


def make_renderer(*folders: Path, **filters: Callable[..., Any]) -> Callable[..., str]:
    """Return `render(template, **context)` for the templates in these folders, which are searched in order.

    An undefined variable is an error. Only templates named `*.html.j2` escape their values.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters |= filters
    return lambda template, /, **context: environment.get_template(template).render(context)
