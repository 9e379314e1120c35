"""Setting a grid of text as Markdown or as LaTeX."""

from itertools import groupby
from typing import NamedTuple

from vireid.evaluation._escape import latex_text, markdown_text


class Cell(NamedTuple):
    """A figure, and the marks that point from it to warnings."""

    figure: str
    marks: str = ""


class Row(NamedTuple):
    """Names, the method's first, and then a cell for each setting and column."""

    names: list[str]
    cells: list[Cell]


class Grid(NamedTuple):
    """All that a printed table holds, as plain text."""

    caption: str
    name_titles: list[str]
    settings: list[str]
    columns: list[str]
    rows: list[Row]
    notes: list[str]


def markdown(grid: Grid) -> str:
    """A pipe table, padded so that it also reads in a terminal."""
    # Markdown has no cell that spans columns, so each title repeats its setting.
    prefixes = [f"{setting}: " for setting in grid.settings] if grid.settings[1:] else [""]
    titles = [*grid.name_titles, *(prefix + name for prefix in prefixes for name in grid.columns)]
    body = [[*row.names, *map("".join, row.cells)] for row in grid.rows]
    columns = []
    for index, column in enumerate(zip(titles, *body, strict=True)):
        title, *cells = map(markdown_text, column)
        width = max(4, *map(len, [title, *cells]))
        pad, end = (str.ljust, "-") if index < len(grid.name_titles) else (str.rjust, ":")
        columns.append([pad(text, width) for text in (title, end.rjust(width, "-"), *cells)])
    lines = [f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)]
    notes = [f"- {markdown_text(note)}" for note in grid.notes]
    return "\n".join([grid.caption, "", *lines, "", *notes, ""])


def latex(grid: Grid) -> str:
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
    for _, rows in groupby(grid.rows, lambda row: row.names[:-1]):
        body.append(r"\midrule")
        body += [
            _latex_row([*map(latex_text, row.names), *map(_latex_cell, row.cells)]) for row in rows
        ]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(grid.caption)}}}",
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


def _latex_cell(cell: Cell) -> str:
    # A mark takes no width, so that the digits of a column stay in line.
    marks = rf"\rlap{{\textsuperscript{{{latex_text(cell.marks)}}}}}" if cell.marks else ""
    return latex_text(cell.figure) + marks
