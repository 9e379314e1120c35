"""Files of reports."""

import json
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from vireid._files import StrPath, check_version, write_json
from vireid.evaluation._report import FORMAT_VERSION, Report
from vireid.evaluation._summary import MUST_AGREE, Summary
from vireid.metrics import Scores

__all__ = ["load_report", "load_reports", "save_reports"]


def load_reports(path: StrPath) -> list[Report]:
    """Every report in a file from :meth:`Report.save` or :func:`save_reports`, or in a run.

    Example:
        >>> from vireid.metrics import Scores
        >>> Report(Scores([1.0] * 20, 1.0, 1.0, 5, 0), None, {"split": 3}).save("report.json")
        >>> [report.settings for report in load_reports("report.json")]
        [{'split': 3}]
    """
    path = Path(path, "report.json") if Path(path).is_dir() else path
    try:
        content = json.loads(Path(path).read_bytes())
        check_version(path, content["version"], FORMAT_VERSION)
        return list(map(_from_dict, content.get("reports", [content])))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a whole report ({type(error).__name__}: {error})"
        ) from error


def load_report(path: StrPath) -> Any:
    """The :class:`Report` in a file, or a list if the file holds several.

    Example:
        >>> from vireid.metrics import Scores
        >>> Report(Scores([1.0] * 20, 1.0, 1.0, 5, 0), None, {"split": 3}).save("report.json")
        >>> load_report("report.json").settings
        {'split': 3}
    """
    reports = load_reports(path)
    return reports[0] if len(reports) == 1 else reports


def save_reports(
    path: StrPath,
    reports: Sequence[Report],
    summaries: Sequence[Summary] = (),
    *,
    replace: bool = True,
) -> None:
    """Write one JSON file, atomically: a lone report as itself, or else lists of both kinds.

    Args:
        path: The file.
        reports: From :func:`score`.
        summaries: From :func:`summarize`.
        replace: If false, no earlier score is lost. A file that has all these scores already stays
            as it is, and any other is first copied, as ``report.1.json``.

    Example:
        >>> from vireid.metrics import Scores
        >>> reports = [Report(Scores([1.0] * 20, ap, ap, 5, 0), None, {}) for ap in (0.7, 0.8)]
        >>> save_reports("seeds.json", reports, [summarize(reports)])
    """
    file = Path(path)
    if not replace and file.exists():
        if _holds(file, reports):
            return
        names = (file.with_stem(f"{file.stem}.{number}") for number in count(1))
        shutil.copy2(file, next(name for name in names if not name.exists()))
    if len(reports) == 1 and not summaries:
        return reports[0].save(path)
    lists = {
        "reports": [report.to_dict() for report in reports],
        "summaries": [summary.to_dict() for summary in summaries],
    }
    write_json(path, {"version": FORMAT_VERSION, **lists})


def _from_dict(content: dict[str, Any]) -> Report:
    plain, reranked, *others = (
        part and Scores(**{**part, "cmc": np.array(part["cmc"])})
        for part in (content["plain"], content["reranked"], *content.get("also_reranked", ()))
    )
    return Report(plain, reranked, content["settings"], tuple(others))


def _holds(file: Path, reports: Sequence[Report]) -> bool:
    """Whether the file has each row of each report, for the same model and protocol."""
    names = {"model", "split", "queries", "gallery", *MUST_AGREE} - {"rerank", "also_rerank"}

    def rows(some: Sequence[Report]) -> set[tuple[str, str, float]]:
        return {
            (str([report.settings.get(name) for name in names]), row, round(scores.mean_ap, 4))
            for report in some
            for row, scores in report.rows.items()
        }

    try:
        return rows(reports) <= rows(load_reports(file))
    except ValueError:
        return False
