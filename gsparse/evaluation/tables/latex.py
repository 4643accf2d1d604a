"""Text and tables as LaTeX that pdflatex compiles whatever they hold, and that fits the page."""

import re
from collections.abc import Sequence

PACKAGES = "booktabs,graphicx,longtable"
FLOAT_ROWS = 30  # a longer table runs over pages
FLOAT_SIGNS = 140  # a wider one would be scaled down too far
LINE_SIGNS = 120  # that fit a line of such a table, unless its type is tiny
CELL_SIGNS, WORD_SIGNS = 40, 24  # past which its cells wrap, and words within those

SPELT = {
    **{sign: rf"\{sign}" for sign in "#$%&_{}"},
    # Braces keep these from a row's \\, which takes them for options, and from ligatures such as --.
    **{sign: f"{{{sign}}}" for sign in "[*"},
    **{sign: rf"\texttt{{\char{ord(sign)}}}" for sign in '"`~^'},
    "\\": r"\textbackslash{}",
    "|": r"\textbar{}",
    "<": r"\ensuremath{<}",
    ">": r"\ensuremath{>}",
}
LIGATURE = re.compile(r"([-'])(?=\1)")
PRINTABLE = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")  # in LaTeX's standard fonts


def as_latex(text: str) -> str:
    """A character that the fonts lack is written as its code point."""
    signs = (SPELT.get(sign, sign) if PRINTABLE.match(sign) else f"(U+{ord(sign):04X})" for sign in text)
    return LIGATURE.sub(r"\1{}", "".join(signs))


def latex_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    columns = ["r" if is_numeric else "l" for is_numeric in numeric]
    head = ["\\toprule", line_of(header), "\\midrule"]
    body = [*map(line_of, rows), "\\bottomrule"]
    if len(rows) <= FLOAT_ROWS and sum(widths) <= FLOAT_SIGNS:
        lines = [
            r"\begin{table}[htbp]\centering\small",
            rf"\caption{{{as_latex(caption)}}}\medskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(columns)}}}",
            *head,
            *body,
            r"\end{tabular}}",
            r"\end{table}",
        ]
    else:
        size = r"\scriptsize" if sum(min(width, CELL_SIGNS) + 1 for width in widths) <= LINE_SIGNS else r"\tiny"
        if size == r"\tiny":  # headings are often wider than their numbers
            head[1] = " & ".join(map(_stacked, header)) + r" \\"
        wrapped = rf"p{{{CELL_SIGNS // 2}em}}"
        columns = [wrapped if width > CELL_SIGNS else column for column, width in zip(columns, widths, strict=True)]
        lines = [
            r"\providecommand{\beforelongtable}{\clearpage}\beforelongtable",  # floats above it would overfill a page
            rf"{{{size}\setlength{{\tabcolsep}}{{3pt}}\setlength{{\LTcapwidth}}{{\linewidth}}\sloppy",
            r"\renewcommand{\tablename}{\normalsize Table}",
            rf"\begin{{longtable}}{{{''.join(columns)}}}",
            rf"\caption{{\normalsize {as_latex(caption)}}}\\",
            *(*head, r"\endfirsthead", *head, r"\endhead"),
            *body,
            r"\end{longtable}}",
        ]
    return "\n".join(lines) + "\n"


def _stacked(heading: str) -> str:
    return r"\shortstack{" + r"\\".join(map(as_latex, heading.split())) + "}"


def line_of(cells: Sequence[str]) -> str:
    pieces = (
        re.findall(rf"\S{{{WORD_SIGNS}}}(?=\S)|.+?(?=\S{{{WORD_SIGNS + 1}}}|$)", cell, re.DOTALL) for cell in cells
    )
    return " & ".join(r"\linebreak[0]".join(map(as_latex, each)) for each in pieces) + r" \\"
