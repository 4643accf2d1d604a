"""Matplotlib, set up so that equal data gives equal bytes."""

import io
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from gsparse.core.errors import InputError
from gsparse.evaluation.artifact.exhibits import Figure

try:
    import matplotlib.figure
    import matplotlib.style
except ImportError as error:
    raise InputError("the report's figures need matplotlib; install gsparse[report]") from error

Arguments = ParamSpec("Arguments")
Drawn = TypeVar("Drawn")

WIDTH_INCHES = 9
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#999999"  # apart for colour-blind readers too
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e5e5",
    "legend.frameon": False,
    "text.parse_math": False,  # a name may hold a $
    "svg.fonttype": "none",
    "svg.hashsalt": "gsparse",
    "pdf.compression": 0,  # zlib's output depends on its build
}
UNSIGNED = {"svg": dict.fromkeys(["Date", "Creator"]), "pdf": dict.fromkeys(["CreationDate", "Creator", "Producer"])}


def styled(draw: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn]:
    """Whatever the user's matplotlibrc says."""

    @wraps(draw)
    def drawing(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Drawn:
        with matplotlib.style.context(["default", STYLE]):
            return draw(*arguments, **keywords)

    return drawing


def panels(
    rows: int, columns: int, height: float, below: float, left: float = 0.6, one_scale: bool = True
) -> Sequence[Any]:
    """Axes, row by row, with one scale or else one for each column.

    The margins, in inches, are fixed: fitted ones would depend on the fonts.
    """
    canvas = matplotlib.figure.Figure((WIDTH_INCHES, height))
    margins = {"left": left / WIDTH_INCHES, "right": 0.99, "bottom": below / height, "top": 1 - 0.6 / height}
    grid = margins | {"wspace": 0.08 if one_scale else 0.16, "hspace": 0.25}
    scales: Any = "all" if one_scale else "col"
    return list(canvas.subplots(rows, columns, sharex=True, sharey=scales, squeeze=False, gridspec_kw=grid).flat)


def finished(axes: Sequence[Any], name: str, title: str, note: str) -> Figure:
    canvas = axes[0].figure
    keys = {label: handle for each in axes for handle, label in zip(*each.get_legend_handles_labels(), strict=True)}
    canvas.legend(keys.values(), keys, loc="upper center", ncols=len(keys))

    def saved(form: str) -> bytes:
        content = io.BytesIO()
        canvas.savefig(content, format=form, metadata=UNSIGNED[form])
        return content.getvalue()

    return Figure(name, title, note, saved("svg"), saved("pdf"))
