"""Finding the reports that a table is made of."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from vireid._files import StrPath
from vireid.evaluation._report import Report
from vireid.evaluation._report_files import load_reports

Source = Report | StrPath
Sources = Source | Iterable[Source]


def reports_in(sources: Sources) -> list[Report]:
    """The reports given, and those in the files that the paths and patterns name."""
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        sources = [sources]
    reports: list[Report] = []
    opened = set()
    for source in sources:
        if isinstance(source, Report):
            if any(source is report for report in reports):
                raise ValueError("a report is given twice, and would count as two runs")
            reports.append(source)
            continue
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"reports must hold Report objects or their files, got {type(source).__name__}"
            )
        if not (files := _matching(source)):
            raise FileNotFoundError(f"expected a report's file, found none at {source}")
        for file in files:
            if file.resolve() in opened:
                raise ValueError(f"{file} is given twice, and would count as two runs")
            opened.add(file.resolve())
            reports += load_reports(file)
    if not reports:
        raise ValueError("reports must hold at least one report, got none")
    return reports


def named_files(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Command-line arguments, each ``FILE`` or ``NAME=FILE``, as the files of each name."""
    named: dict[str, list[str]] = {}
    for argument in arguments:
        name, pattern = _split(argument)
        named.setdefault(name, []).append(pattern)
    if "" in named and len(named) > 1:
        raise ValueError(f"expected NAME=FILE for every file or for none, got {named[''][0]}")
    return named


def _split(argument: str) -> tuple[str, str]:
    """Names and paths may both hold "=", so the files that exist decide where the name ends."""
    splits = [("", argument)]
    splits += [(argument[:i], argument[i + 1 :]) for i, one in enumerate(argument) if one == "="]
    if found := next((split for split in splits if _matching(split[1])), None):
        return found
    raise FileNotFoundError(f"expected a report's FILE or NAME=FILE, found none at {argument}")


def _matching(pattern: StrPath) -> list[Path]:
    text = os.path.expanduser(pattern)  # noqa: PTH111 (Path would turn "" into ".")
    for wanted in (glob.escape(text), text):  # A real name such as "run[1]" is no pattern.
        if found := glob.glob(wanted, recursive=True):  # noqa: PTH207 (it may be absolute)
            return sorted(map(Path, found))
    return []
