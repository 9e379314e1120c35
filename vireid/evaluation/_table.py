"""A table of results, and the formats that it is written in."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from vireid._checks import check_choice
from vireid._files import StrPath, atomic_write
from vireid.evaluation._escape import csv_text
from vireid.evaluation._layout import Cell, Grid, Row, latex, markdown
from vireid.evaluation._notes import notes, protocol_phrases, warnings
from vireid.evaluation._report import COLUMNS, reranker_phrases
from vireid.evaluation._summary import Summary, per_cent

__all__ = ["ResultsTable"]

CSV_DECIMALS = 6


@dataclass(frozen=True)
class ResultsTable:
    """The result of :func:`results_table`, in per cent. ``str(table)`` is its Markdown.

    Attributes:
        summaries: A :class:`Summary` for each ``(method, setting)`` that has reports.
        columns: The figures shown for each setting, such as ``"rank1"`` and ``"mean_ap"``.
        decimals: Digits after the point, in Markdown and LaTeX.

    Example:
        >>> from vireid.metrics import Scores
        >>> report = Report(Scores([0.5] * 20, 0.4, 0.3, 5, 0), None, {"dataset": "llcm"})
        >>> table = results_table({"Mine": report})
        >>> table.summaries["Mine", "LLCM"].plain["mean_ap"].mean
        0.4
        >>> table.to_latex().count("Mine & 50.0 & 40.0")
        1
        >>> table.save("results.csv")
    """

    summaries: dict[tuple[str, str], Summary]
    columns: tuple[str, ...]
    decimals: int

    def to_markdown(self) -> str:
        """A caption, a pipe table and a list of notes."""
        return markdown(self._grid())

    def to_latex(self) -> str:
        """A ``table`` environment with its caption and notes. It needs the booktabs package.

        Names in other scripts, such as Chinese, need XeLaTeX or LuaLaTeX and a font for them.
        """
        return latex(self._grid())

    def to_csv(self) -> str:
        """A line for each method, setting and ranking, with means and deviations as numbers.

        A name that a spreadsheet would convert, such as ``007`` or ``=1+1``, follows an apostrophe.
        """
        file = io.StringIO()
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        titles = [
            f"{COLUMNS[one]} {part}" for one in self.columns for part in ("mean", "deviation")
        ]
        names = ["Method", "Setting", "Ranking"]
        writer.writerow([*names, "Runs", *titles, "Warning", "Protocol", "Re-ranker's options"])
        for place, summary in self.summaries.items():
            about = "; ".join(warnings(summary).values()), ", ".join(protocol_phrases(summary))
            options = reranker_phrases(summary.settings)
            for ranking, figures in summary.rows.items():
                numbers = [
                    None if value is None else round(100 * value, CSV_DECIMALS)
                    for column in self.columns
                    for value in figures[column]
                ]
                cells = [*place, ranking, summary.runs, *numbers, *about, options.get(ranking)]
                writer.writerow([csv_text(one) if isinstance(one, str) else one for one in cells])
        return file.getvalue()

    def save(self, path: StrPath) -> None:
        """Write a ``.md``, ``.tex`` or ``.csv`` file, atomically, in UTF-8."""
        formats = {".md": self.to_markdown, ".tex": self.to_latex, ".csv": self.to_csv}
        suffix = Path(path).suffix.lower()
        check_choice(f"the suffix of {path}", suffix, formats)
        text = formats[suffix]()
        needs_mark = suffix == ".csv" and not text.isascii()  # Or Excel guesses another encoding.
        with atomic_write(path) as file:
            file.write(text.encode("utf-8-sig" if needs_mark else "utf-8"))

    def __str__(self) -> str:
        return self.to_markdown().rstrip()

    def _grid(self) -> Grid:
        settings = list(dict.fromkeys(setting for _, setting in self.summaries))
        rankings: dict[str, dict[str, None]] = {}
        for (method, _), summary in self.summaries.items():
            rankings.setdefault(method, {}).update(dict.fromkeys(summary.rows))
        is_named, is_reranked = any(rankings), any(len(own) > 1 for own in rankings.values())
        shown = slice(0 if is_named else 1, 2 if is_reranked or not is_named else 1)
        rows = [
            Row([method, ranking][shown], self._cells(method, ranking, settings))
            for method, own in rankings.items()
            for ranking in own
        ]
        caption = "Scores in per cent."
        if any(summary.runs > 1 for summary in self.summaries.values()):
            caption = "Scores in per cent, as mean ± sample standard deviation over runs."
        titles = [COLUMNS[column] for column in self.columns]
        names = ["Method", "Ranking"][shown]
        return Grid(caption, names, settings, titles, rows, notes(self.summaries))

    def _cells(self, method: str, ranking: str, settings: list[str]) -> list[Cell]:
        cells = []
        for setting in settings:
            summary = self.summaries.get((method, setting))
            if summary is None or ranking not in summary.rows:
                cells += [Cell("–")] * len(self.columns)
                continue
            figures, marks = summary.rows[ranking], "".join(warnings(summary))
            cells += [Cell(per_cent(figures[one], self.decimals), marks) for one in self.columns]
        return cells
