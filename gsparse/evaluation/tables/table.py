"""The parts of a report (tables, figures and placeholders), and their forms in plain text, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
from tabulate import tabulate

FIGURES = "figures"  # The subfolder of a results folder that holds the figures.
COLUMN_FORMATS = {"sparsity": ".0%", **dict.fromkeys(["columns", "nnz", "products", "entries", "batch"], ".0f")}

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]")
_NUMBER = re.compile(r"[\d.]*%?")
# An underscore inside a word has no meaning in Markdown, so it needs no escape.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")

LATEX_PACKAGES = "booktabs,graphicx,longtable"
LATEX_HEADER = f"% Needs \\usepackage{{{LATEX_PACKAGES}}}.\n"
_LATEX_ESCAPES = {
    **{sign: rf"\{sign}" for sign in "#$%&_{}"},
    # Without braces, the \\ that ends the previous row would read these as its options.
    **{sign: f"{{{sign}}}" for sign in "[*"},
    **{sign: rf"\texttt{{\char{ord(sign)}}}" for sign in '"`~^'},
    "\\": r"\textbackslash{}",
    "|": r"\textbar{}",
    "<": r"\ensuremath{<}",
    ">": r"\ensuremath{>}",
}
_LIGATURE = re.compile(r"([-'])(?=\1)")
_IN_STANDARD_FONTS = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")
_FLOAT_ROWS, _FLOAT_WIDTH = 30, 140  # A table with more rows, or more characters in a row, becomes a longtable.
_SCRIPTSIZE_WIDTH = 120  # A longtable with more characters in a row is set in tiny type.
_CELL_WIDTH, _WORD_WIDTH = 40, 24  # Longer cells wrap, and longer words may break.


@dataclass(frozen=True)
class Table:
    """A table of text. `name` is the stem of its CSV file, and a `headline` table is printed after a run."""

    name: str
    title: str
    note: str
    cells: pd.DataFrame
    headline: bool = False

    @property
    def lines(self) -> list[list[str]]:
        return self.cells.replace(_CONTROL_CHARACTERS, " ", regex=True).to_numpy().tolist()

    @property
    def numeric(self) -> list[bool]:
        """Tell for each column whether it holds only numbers."""
        return [all(map(_NUMBER.fullmatch, self.cells[name])) for name in self.cells]

    def to_grid(self, style: str = "simple") -> str:
        alignment = ["right" if is_numeric else "left" for is_numeric in self.numeric]
        return tabulate(self.lines, list(self.cells), style, disable_numparse=True, colalign=alignment)

    def to_text(self) -> str:
        return f"{self.title}\n{self.note}\n\n{self.to_grid()}\n"

    def to_markdown(self) -> str:
        grid = replace(self, cells=self.cells.map(escape_markdown)).to_grid("pipe")
        return f"{_format_heading(self.title, self.note)}\n{grid}\n"

    def to_latex(self, setting: str) -> str:
        """Return LaTeX that pdflatex compiles whatever the cells hold, and that fits the page."""
        caption = escape_latex(f"{self.title} ({setting}). {self.note}")
        header, lines = list(self.cells), self.lines
        widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
        columns = ["r" if is_numeric else "l" for is_numeric in self.numeric]
        head = [r"\toprule", _format_latex_row(header), r"\midrule"]
        body = [*map(_format_latex_row, lines), r"\bottomrule"]
        if len(lines) <= _FLOAT_ROWS and sum(widths) <= _FLOAT_WIDTH:
            source = [
                r"\begin{table}[htbp]\centering\small",
                rf"\caption{{{caption}}}\medskip",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{''.join(columns)}}}",
                *head,
                *body,
                r"\end{tabular}}",
                r"\end{table}",
            ]
            return "\n".join(source) + "\n"

        size = r"\scriptsize" if sum(min(width, _CELL_WIDTH) + 1 for width in widths) <= _SCRIPTSIZE_WIDTH else r"\tiny"
        if size == r"\tiny":  # Headings are often wider than their numbers, so each word gets a line.
            stacks = (r"\\".join(map(escape_latex, heading.split())) for heading in header)
            head[1] = " & ".join(rf"\shortstack{{{stack}}}" for stack in stacks) + r" \\"
        wrapped = rf"p{{{_CELL_WIDTH // 2}em}}"
        columns = [wrapped if width > _CELL_WIDTH else column for column, width in zip(columns, widths, strict=True)]
        source = [
            r"\providecommand{\beforelongtable}{\clearpage}\beforelongtable",  # Earlier floats would overfill a page.
            rf"{{{size}\setlength{{\tabcolsep}}{{3pt}}\setlength{{\LTcapwidth}}{{\linewidth}}\sloppy",
            r"\renewcommand{\tablename}{\normalsize Table}",
            rf"\begin{{longtable}}{{{''.join(columns)}}}",
            rf"\caption{{\normalsize {caption}}}\\",
            *(*head, r"\endfirsthead", *head, r"\endhead"),
            *body,
            r"\end{longtable}}",
        ]
        return "\n".join(source) + "\n"


@dataclass(frozen=True)
class Figure:
    """A rendered figure. `name` is the stem of its two files."""

    name: str
    title: str
    note: str
    svg: bytes
    pdf: bytes

    def to_markdown(self) -> str:
        picture = f"![{escape_markdown(self.title)}]({FIGURES}/{self.name}.svg)"
        return f"{_format_heading(self.title, self.note)}\n{picture}\n"

    def to_latex(self, setting: str) -> str:
        picture = f"\\includegraphics[width=\\linewidth]{{{FIGURES}/{self.name}.pdf}}"
        caption = escape_latex(f"{self.title} ({setting}). {self.note}")
        return f"\\begin{{figure}}[htbp]\\centering\n{picture}\n\\caption{{{caption}}}\n\\end{{figure}}\n"


@dataclass(frozen=True)
class Placeholder:
    """The stand-in for a table or figure whose experiment has not been run."""

    title: str
    experiment: str

    @property
    def note(self) -> str:
        return f"Not measured. To fill this in, run {self.experiment} on a GPU."

    def to_markdown(self) -> str:
        return _format_heading(self.title, self.note)

    def to_latex(self, setting: str) -> str:
        caption, note = escape_latex(f"{self.title} ({setting})."), escape_latex(self.note)
        return f"\\begin{{table}}[htbp]\\centering\n\\caption{{{caption}}}\n{note}\n\\end{{table}}\n"


Exhibit = Table | Figure | Placeholder


@dataclass(frozen=True)
class Section:
    """The exhibits of one setting, such as a GPU model. `provenance` names the driver, compiler and commit."""

    setting: str
    provenance: str
    exhibits: Sequence[Exhibit]

    @property
    def tables(self) -> list[Table]:
        return [each for each in self.exhibits if isinstance(each, Table)]


def format_cells(rows: pd.DataFrame, /, *names: str, **formats: str) -> pd.DataFrame:
    """Return the columns `names` as text in their usual formats, then those of `formats`. A missing value is empty."""
    columns = {
        name: ["" if pd.isna(value) else format(value, spec) for value in rows[name]]
        for name, spec in ({name: COLUMN_FORMATS.get(name, "") for name in names} | formats).items()
    }
    cells = pd.DataFrame(columns, dtype=str)
    return cells.rename(columns=lambda name: "speed-up" if name == "speedup" else name.replace("_", " "))


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", text)


def escape_latex(text: str) -> str:
    """Escape LaTeX's special characters. A character that its standard fonts lack is written as its code point."""
    signs = (
        _LATEX_ESCAPES.get(sign, sign) if _IN_STANDARD_FONTS.match(sign) else f"(U+{ord(sign):04X})" for sign in text
    )
    return _LIGATURE.sub(r"\1{}", "".join(signs))


def _format_heading(title: str, note: str) -> str:
    return f"### {escape_markdown(title)}\n\n{escape_markdown(note)}\n"


def _format_latex_row(cells: Sequence[str]) -> str:
    unbroken = re.compile(rf"\S{{{_WORD_WIDTH}}}(?=\S)|.+?(?=\S{{{_WORD_WIDTH + 1}}}|$)", re.DOTALL)
    return " & ".join(r"\linebreak[0]".join(map(escape_latex, unbroken.findall(cell))) for cell in cells) + r" \\"
