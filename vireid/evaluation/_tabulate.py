"""Sorting reports into a table's methods and settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vireid._benchmarks import look_up
from vireid._checks import check_choice, check_count
from vireid.evaluation._report import COLUMNS, Report
from vireid.evaluation._sources import Sources, reports_in
from vireid.evaluation._summary import PROTOCOL, summarize
from vireid.evaluation._table import ResultsTable

__all__ = ["results_table"]

HEADINGS = {
    "mode=all": "all-search",
    "mode=indoor": "indoor",
    "shots=1": "single-shot",
    "shots=10": "multi-shot",
    "query=infrared": "infrared to visible",
    "query=visible": "visible to infrared",
}


def results_table(
    reports: Sources | Mapping[str, Sources],
    *,
    columns: Sequence[str] = ("rank1", "mean_ap"),
    decimals: int = 1,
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

    Example:
        >>> from vireid.metrics import Scores
        >>> reports = [
        ...     Report(Scores([ap] * 20, ap, ap, 5, 0), None, {"mode": mode, "flip": False})
        ...     for mode, ap in (("all", 0.7), ("all", 0.8), ("indoor", 0.9))
        ... ]
        >>> print(results_table({"Mine": reports}, columns=["mAP"]))
        Scores in per cent, as mean ± sample standard deviation over runs.
        <BLANKLINE>
        | Method | all-search: mAP | indoor: mAP |
        | ------ | --------------: | ----------: |
        | Mine   |      75.0 ± 7.1 |        90.0 |
        <BLANKLINE>
        - Throughout: flip=False.
        - For all-search: runs=2, mode=all.
        - For indoor: runs=1, mode=indoor.
        - No re-ranking.
    """
    check_count("decimals", decimals, 0)
    keys = _column_keys(columns)
    runs: dict[tuple[str, tuple[str, ...]], list[Report]] = {}
    for method, sources in _methods(reports).items():
        for report in reports_in(sources):
            runs.setdefault((method, _protocol(report)), []).append(report)
    protocols, summaries = {protocol for _, protocol in runs}, {}
    for (method, protocol), own in runs.items():
        setting = _heading(protocol, protocols)
        try:
            summaries[method, setting] = summarize(own)
        except ValueError as error:
            raise ValueError(f"{method or 'the runs'} on {setting}: {error}") from None
    return ResultsTable(summaries, keys, decimals)


def _methods(reports: Any) -> dict[str, Any]:
    if not isinstance(reports, Mapping):
        return {"": reports}
    methods = {str(name): sources for name, sources in reports.items()}
    if not methods or len(methods) < len(reports):
        raise ValueError(f"reports must name one or more different methods, got {list(reports)}")
    return methods


def _column_keys(columns: Sequence[str]) -> tuple[str, ...]:
    keys = {name: key for key, title in COLUMNS.items() for name in (key, title)}
    names = [columns] if isinstance(columns, str) else list(columns)
    if not names:
        raise ValueError("columns must name at least one figure, got none")
    for name in names:
        check_choice("each of columns", name, keys)
    return tuple(dict.fromkeys(keys[name] for name in names))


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
