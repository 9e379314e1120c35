"""Setting a grid of text as Markdown or LaTeX. A name stays text in those, and in CSV."""

import re
import unicodedata
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

GREEK = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega
"""
# pdfLaTeX refuses most of these outside maths, such as the letter in "λ=0.3".
MATHS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", GREEK.split(), strict=True)),
    **{"±": "pm", "×": "times", "≤": "leq", "≥": "geq", "†": "dagger", "‡": "ddagger"},
}
LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # At the start of a row, these would be read as arguments of the line break before them.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # The default text font has no straight quotation mark.
    "–": "--",
    "−": "$-$",
    **{character: f"$\\{command}$" for character, command in MATHS.items()},
}
LINE_BREAKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
TRUTH_OR_DATE = re.compile(rf"(true|false|{MONTH}\W*\d[\d\W]*(am|pm)?)\s*", re.IGNORECASE)


class Grid(NamedTuple):
    """All that a printed table holds, as plain text."""

    caption: str
    name_titles: list[str]
    settings: list[str]
    columns: list[str]
    rows: list[list[str]]  # The names, and then a figure for each setting and column.
    notes: list[str]
    bold: set[tuple[int, int]]  # Rows and columns.

    def set_in(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The rows, escaped, with the bold cells put into that template."""
        return [
            [(bold if (i, j) in self.bold else "%s") % escape(cell) for j, cell in enumerate(row)]
            for i, row in enumerate(self.rows)
        ]


def markdown(grid: Grid) -> str:
    """A pipe table, padded so that it also reads in a terminal."""
    # Markdown has no cell that spans columns, so each title repeats its setting.
    prefixes = [f"{setting}: " for setting in grid.settings] if grid.settings[1:] else [""]
    titles = [*grid.name_titles, *(prefix + name for prefix in prefixes for name in grid.columns)]
    columns, rows = [], grid.set_in(markdown_text, "**%s**")
    for index, (title, *cells) in enumerate(zip(map(markdown_text, titles), *rows, strict=True)):
        width = max(4, *map(len, [title, *cells]))
        pad, end = (str.ljust, "-") if index < len(grid.name_titles) else (str.rjust, ":")
        columns.append([pad(text, width) for text in (title, end.rjust(width, "-"), *cells)])
    lines = [f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)]
    notes = [f"- {markdown_text(note)}" for note in grid.notes]
    return "\n".join([grid.caption, "", *lines, "", *notes, ""])


def latex(grid: Grid, label: str | None) -> str:
    """A ``table`` with booktabs rules, and the notes below it."""
    left, span = len(grid.name_titles), len(grid.columns)
    head = []
    if grid.settings[1:]:
        groups = [rf"\multicolumn{{{span}}}{{c}}{{{latex_text(one)}}}" for one in grid.settings]
        starts = range(left + 1, left + 1 + span * len(groups), span)
        rules = (rf"\cmidrule(lr){{{start}-{start + span - 1}}}" for start in starts)
        head = [_latex_row([""] * left + groups), " ".join(rules)]
    head.append(_latex_row([*grid.name_titles, *grid.columns * len(grid.settings)]))
    body = []
    for _, rows in groupby(grid.set_in(latex_text, r"\textbf{%s}"), lambda row: row[: left - 1]):
        body.append(r"\midrule")
        body += [_latex_row([*row[:left], *map(_latex_figure, row[left:])]) for row in rows]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(grid.caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        r"\smallskip\small",
        rf"\begin{{tabular}}{{{'l' * left}{'r' * span * len(grid.settings)}}}",
        *(r"\toprule", *head, *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\par\smallskip\footnotesize\raggedright",
        *(rf"{latex_text(note)}\par" for note in grid.notes),
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_figure(cell: str) -> str:
    """Its marks take no width, so that the digits of a column stay in line."""
    return re.sub(r"(\$\\d?dagger\$)+", r"\\rlap{\\textsuperscript{\g<0>}}", cell)


def markdown_text(text: str) -> str:
    """``text`` for a cell of a Markdown table, or for the middle of a line."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", LINE_BREAKS.sub(" ", text))


def latex_text(text: str) -> str:
    """``text`` for a cell, a caption or a paragraph. It needs no package."""
    characters = LINE_BREAKS.sub(" ", unicodedata.normalize("NFC", text))
    # TeX would join a doubled character into a dash or a quotation mark.
    pieces = re.split(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)", characters)
    return "{}".join("".join(LATEX.get(one, one) for one in piece) for piece in pieces)


def csv_text(text: str) -> str:
    """``text``, after an apostrophe if a spreadsheet might read a formula, a number or a date.

    Quotation marks would not do, since spreadsheets convert quoted fields too.
    """
    is_safe = not text or (text[0].isalpha() and not TRUTH_OR_DATE.fullmatch(text))
    return text if is_safe else f"'{text}"
