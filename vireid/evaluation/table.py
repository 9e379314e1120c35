"""A table of results: sorting reports into its methods and settings, and the notes below it."""

import csv
import glob
import io
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

from vireid._utils import StrPath, check_choice, check_count
from vireid._utils.benchmarks import look_up
from vireid._utils.files import atomic_write
from vireid.evaluation._typeset import Grid, csv_text, latex, markdown
from vireid.evaluation.report import (
    COLUMNS,
    PROTOCOL,
    Report,
    Spread,
    Summary,
    load_reports,
    reranker_phrases,
    setting_phrases,
    summarize,
    trained_warning,
)

Source = Report | StrPath
Sources = Source | Iterable[Source]
Place = tuple[str, str]  # A method and a setting.
CSV_DECIMALS = 6
HEADINGS = {
    "mode=all": "all-search",
    "mode=indoor": "indoor",
    "shots=1": "single-shot",
    "shots=10": "multi-shot",
    "query=infrared": "infrared to visible",
    "query=visible": "visible to infrared",
}


@dataclass(frozen=True)
class ResultsTable:
    """The result of :func:`results_table`, in per cent. ``str(table)`` is its Markdown.

    Attributes:
        summaries: A :class:`Summary` for each ``(method, setting)`` that has reports. The other
            attributes are that function's keywords.

    Example:
        >>> from vireid.metrics import Scores
        >>> report = Report(Scores([0.5] * 20, 0.4, 0.3, 5, 0), None, {"dataset": "llcm"})
        >>> results_table({"Mine": report}).summaries["Mine", "LLCM"].plain["mean_ap"].mean
        0.4
    """

    summaries: dict[tuple[str, str], Summary]
    columns: tuple[str, ...]
    decimals: int
    baseline: str | None = None
    bold: bool = True
    label: str | None = None
    notes: bool = True

    def to_markdown(self) -> str:
        """A caption, a pipe table and a list of notes."""
        return markdown(self._grid())

    def to_latex(self) -> str:
        """A ``table`` environment with its caption and notes. It needs the booktabs package.

        Names in other scripts, such as Chinese, need XeLaTeX or LuaLaTeX and a font for them.
        """
        return latex(self._grid(), self.label)

    def to_csv(self) -> str:
        """A line for each method, setting and ranking, with means and deviations as numbers.

        A name that a spreadsheet would convert, such as ``007`` or ``=1+1``, follows an apostrophe.
        """
        file = io.StringIO()
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        parts = Spread._fields + (("gain", "gain from", "gain to") if self.baseline else ())
        titles = [f"{COLUMNS[one]} {part}" for one in self.columns for part in parts]
        names = ["Method", "Setting", "Ranking"]
        writer.writerow([*names, "Runs", *titles, "Warning", "Protocol", "Re-ranker's options"])
        for place, summary in self.summaries.items():
            about = "; ".join(_warnings(summary).values()), ", ".join(_protocol_phrases(summary))
            options = reranker_phrases(summary)
            for ranking, figures in summary.rows.items():
                numbers = [
                    None if value is None else round(100 * value, CSV_DECIMALS)
                    for column in self.columns
                    for value in (*figures[column], *self._gain(*place, ranking, column))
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
        # A column of names is left out if it would say nothing, but one of the two always stays.
        is_named, is_reranked = any(rankings), any(len(own) > 1 for own in rankings.values())
        shown = is_named, is_reranked or not is_named
        lines = [(method, ranking) for method, own in rankings.items() for ranking in own]
        titles = [COLUMNS[column] for column in self.columns]
        titles += [f"{title} gain" for title in titles if self.baseline]
        rows, bold = [list(compress(line, shown)) for line in lines], set()
        for setting in settings:
            for at, column in enumerate(self.columns, len(rows[0])):
                bold |= {(row, at) for row in self._best(lines, setting, column)}
            for row, (method, ranking) in zip(rows, lines, strict=True):
                row += self._cells(method, setting, ranking) or ["–"] * len(titles)
        caption = "Scores in per cent."
        if any(summary.runs > 1 for summary in self.summaries.values()):
            caption = "Scores in per cent, as mean ± sample standard deviation over runs."
        if self.baseline:
            caption += f" Gains are over {self.baseline}, with Welch's 95% interval."
        names = list(compress(("Method", "Ranking"), shown))
        notes = _notes(self.summaries, self.notes)
        return Grid(caption, names, settings, titles, rows, notes, bold)

    def _figures(self, method: str, setting: str, ranking: str) -> dict[str, Spread] | None:
        summary = self.summaries.get((method, setting))
        return summary.rows.get(ranking) if summary else None

    def _cells(self, method: str, setting: str, ranking: str) -> list[str]:
        if not (figures := self._figures(method, setting, ranking)):
            return []
        marks = "".join(_warnings(self.summaries[method, setting]))
        cells = [f"{figures[column]:.{self.decimals}f}{marks}" for column in self.columns]
        for column in self.columns if self.baseline else ():
            known = [x for x in self._gain(method, setting, ranking, column) if x is not None]
            form = {0: "–", 1: "{}", 3: "{} ({} to {})"}[len(known)]
            numbers = (f"{100 * x:+z.{self.decimals}f}".replace("-", "−") for x in known)
            cells.append(form.format(*numbers))
        return cells

    def _best(self, lines: list[tuple[str, str]], setting: str, column: str) -> list[int]:
        """The rows with the highest printed mean. A score of trained people takes no part."""
        means = {
            row: round(100 * figures[column].mean, self.decimals)
            for row, (method, ranking) in enumerate(lines)
            if (figures := self._figures(method, setting, ranking))
            and not trained_warning(self.summaries[method, setting].settings)
        }
        is_contest = self.bold and len(set(means.values())) > 1
        return [row for row, mean in means.items() if is_contest and mean == max(means.values())]

    def _gain(self, method: str, setting: str, ranking: str, column: str) -> tuple[Any, ...]:
        """Over the baseline's mean under that ranking, and its interval's ends; None if unknown."""
        if not self.baseline:
            return ()
        ours, theirs = (self._figures(name, setting, ranking) for name in (method, self.baseline))
        if not ours or not theirs or method == self.baseline:
            return None, None, None
        gain = ours[column].mean - theirs[column].mean
        n, m = (self.summaries[name, setting].runs for name in (method, self.baseline))
        about = self.summaries[method, setting].settings
        if min(n, m) < 2 or (about.get("dataset") == "regdb" and "split" not in about):  # No seeds.
            return gain, None, None
        a, b = (ours[column].deviation or 0) ** 2 / n, (theirs[column].deviation or 0) ** 2 / m
        freedom = (a + b) ** 2 / (a**2 / (n - 1) + b**2 / (m - 1)) if a + b else 1
        margin = float(stdtrit(freedom, 0.975)) * math.sqrt(a + b)
        return gain, gain - margin, gain + margin


def results_table(
    reports: Sources | Mapping[str, Sources],
    *,
    columns: Sequence[str] = ("rank1", "mean_ap"),
    decimals: int = 1,
    baseline: str | None = None,
    bold: bool = True,
    label: str | None = None,
    notes: bool = True,
) -> ResultsTable:
    """A table for a paper: a row for each method and re-ranker, and columns for each protocol.

    A method's reports of one protocol are its runs. :func:`summarize` averages them, and refuses
    them if they differ in flip or re-ranking. An incomplete RegDB is marked †, and a score of
    people whom the model trained on ‡. Notes give the protocol, flip and re-ranking settings.

    Args:
        reports: One method's reports, their files, or patterns such as ``"runs/*/report.json"``.
            For several methods, ``{name: reports}``.
        columns: Any of ``rank1``, ``rank5``, ``rank10``, ``rank20``, ``mean_ap`` and
            ``mean_inp``, or their titles, such as ``Rank-1`` and ``mAP``.
        decimals: Digits after the point, in Markdown and LaTeX.
        baseline: A method's name. The others' gains over it are added, with 95% intervals.
        bold: Set each column's best score in bold.
        label: For LaTeX's ``label`` command.
        notes: False leaves the notes out, except those that explain † and ‡.

    Example:
        >>> from vireid.metrics import Scores
        >>> old, new = (Report(Scores([ap] * 20, ap, ap, 5, 0), None, {}) for ap in (0.7, 0.8))
        >>> results_table({"Old": old, "New": new}, baseline="Old").save("results.tex")
    """
    check_count("decimals", decimals, 0)
    keys = {name: key for key, title in COLUMNS.items() for name in (key, title)}
    if not (names := [columns] if isinstance(columns, str) else list(columns)):
        raise ValueError("columns must name at least one figure, got none")
    for name in names:
        check_choice("each of columns", name, keys)
    runs: dict[tuple[str, tuple[str, ...]], list[Report]] = {}
    methods = reports if isinstance(reports, Mapping) else {"": reports}
    if not methods or len(set(map(str, methods))) < len(methods):
        raise ValueError(f"reports must name one or more different methods, got {list(methods)}")
    check_choice("baseline", baseline, [None, *filter(None, map(str, methods))])
    if label is not None and not re.fullmatch(r"[\w:./-]+", label):
        raise ValueError(f"label must be letters, digits and any of _:./-, got {label!r}")
    for method, sources in methods.items():
        for report in _reports_in(sources):
            runs.setdefault((str(method), _protocol(report)), []).append(report)
    protocols, summaries = {protocol for _, protocol in runs}, {}
    for (method, protocol), own in runs.items():
        setting = _heading(protocol, protocols)
        try:
            summaries[method, setting] = summarize(own)
        except ValueError as error:
            raise ValueError(f"{method or 'the runs'} on {setting}: {error}") from None
    shown = tuple(dict.fromkeys(keys[name] for name in names))
    return ResultsTable(summaries, shown, decimals, baseline, bold, label, notes)


def _protocol(report: Report) -> tuple[str, ...]:
    """The dataset's title, and then each of the protocol's other settings in words."""
    phrases = (f"{name}={report.settings.get(name)}" for name in PROTOCOL if name != "dataset")
    title = look_up(report.settings.get("dataset"))[1].title
    return title, *(HEADINGS.get(phrase, phrase) for phrase in phrases)


def _heading(protocol: tuple[str, ...], protocols: Collection[tuple[str, ...]]) -> str:
    """Only the words that tell ``protocol`` from the others; the notes give the rest."""
    words = []
    for index, word in enumerate(protocol):
        alike = [other for other in protocols if other[index] == word]
        if len(alike) < len(protocols):
            words.append(word)
        protocols = alike
    return ", ".join(words) or protocol[0]


def _reports_in(sources: Sources) -> list[Report]:
    """The reports given, and those in the files that the paths and patterns name."""
    is_one = isinstance(sources, str) or not isinstance(sources, Iterable)
    given: Any = [sources] if is_one else sources
    found: list[Any] = []
    for source in given:
        if not isinstance(source, Report | str | os.PathLike):
            raise TypeError(f"reports must hold reports or files, got {type(source).__name__}")
        if not (matches := [source] if isinstance(source, Report) else matching_files(source)):
            raise FileNotFoundError(f"expected a report's file, found none at {source}")
        found += matches
    if not found:
        raise ValueError("reports must hold at least one report, got none")
    if twice := [one for one, count in Counter(found).items() if count > 1]:
        name = twice[0] if isinstance(twice[0], Path) else "a report"
        raise ValueError(f"{name} is given twice, and would count as two runs")
    opened = (load_reports(one) if isinstance(one, Path) else [one] for one in found)
    return [report for reports in opened for report in reports]


def matching_files(pattern: StrPath) -> list[Path]:
    text = os.path.expanduser(pattern)  # noqa: PTH111 (Path would turn "" into ".")
    for wanted in (glob.escape(text), text):  # A real name such as "run[1]" is no pattern.
        if found := glob.glob(wanted, recursive=True):  # noqa: PTH207 (it may be absolute)
            return sorted(Path(name).resolve() for name in found)
    return []


def _warnings(summary: Summary) -> dict[str, str]:
    """Why these figures cannot be compared with published ones, by the mark that they get."""
    partial = summary.partial and f"PARTIAL: {summary.partial}"
    found = {"†": partial, "‡": trained_warning(summary.settings)}
    return {mark: warning for mark, warning in found.items() if warning}


def _protocol_phrases(summary: Summary) -> list[str]:
    """The settings that all runs share. A flip that nobody recorded is not left to be guessed."""
    flip = summary.settings.get("flip")
    return setting_phrases({**summary.settings, "flip": "unrecorded" if flip is None else flip})


def _notes(summaries: Mapping[Place, Summary], in_full: bool) -> list[str]:
    """Sentences that give each fact once, with the methods or settings that it holds for."""
    holders: dict[tuple[str, str], list[Place]] = defaultdict(list)
    for place, summary in summaries.items():
        facts = [("warning", f"{mark} {text}") for mark, text in _warnings(summary).items()]
        facts += [("setting", one) for one in (f"runs={summary.runs}", *_protocol_phrases(summary))]
        facts += [("rerank", f"Re-ranker {a}: {b}") for a, b in reranker_phrases(summary).items()]
        for fact in facts:
            holders[fact].append(place)
    by_scope: dict[str, list[str]] = {"Throughout": []}
    sentences: dict[str, list[str]] = {"warning": [], "rerank": []}
    for (kind, text), places in holders.items():
        scope = _scope(places, summaries)
        if kind == "setting":
            by_scope.setdefault(f"For {scope}" if scope else "Throughout", []).append(text)
        else:
            sentences[kind].append(f"{text} ({scope})." if scope else f"{text}.")
    shared = [f"{scope}: {', '.join(phrases)}." for scope, phrases in by_scope.items() if phrases]
    details = [*shared, *(sentences["rerank"] or ["No re-ranking."])]
    return sentences["warning"] + (details if in_full else [])


def _scope(places: list[Place], every: Collection[Place]) -> str:
    """The shortest name for ``places``: nothing, whole settings, whole methods, or each pair."""
    if len(places) == len(every):
        return ""
    for part in (1, 0):
        names = dict.fromkeys(place[part] for place in places)
        if sum(place[part] in names for place in every) == len(places):
            return "; ".join(names)
    return "; ".join(f"{method} on {setting}" for method, setting in places)
