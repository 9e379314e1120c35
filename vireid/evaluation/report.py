"""Scores with all that produced them: of one run, summarised over several, and in files."""

import json
import shutil
import statistics
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vireid._utils import StrPath
from vireid._utils.benchmarks import REGDB_SPLITS
from vireid._utils.files import check_version, write_json
from vireid.metrics import Scores

PROTOCOL = (
    *("dataset", "mode", "shots", "query", "variant", "convention"),
    *("rule", "use_cameras", "trials"),
)
MUST_AGREE = (*PROTOCOL, "flip", "parts", "frames", "rerank", "also_rerank", "trained_people")
# The training flags in which runs of one method may differ.
MAY_DIFFER = {"seed", "split", "root", "shapes", "same_people", "finished_epochs", "processes"}
MAY_DIFFER |= {"compile", "cache_gb", "precision"}
FORMAT_VERSION = 1
UNPRINTED = ("rerank", "also_rerank", "model", "training")
COLUMNS = {
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    "rank10": "Rank-10",
    "rank20": "Rank-20",
    "mean_ap": "mAP",
    "mean_inp": "mINP",
}


class Results:
    """What a report and a summary share: one row for cosine distance, and one per re-ranker."""

    plain: Any
    reranked: Any
    also_reranked: Any
    settings: dict[str, Any]

    @property
    def rows(self) -> dict[str, Any]:
        """Each row by name, ``"cosine"`` first. A name that comes again gets a number."""
        rows, names = {"cosine": self.plain}, ["cosine"]
        for one, row in zip(self._rerankers(), (self.reranked, *self.also_reranked), strict=False):
            names.append(name := one["name"])
            rows[f"{name} ({names.count(name)})" if name in rows else name] = row
        return {name: row for name, row in rows.items() if row is not None}

    def _rerankers(self) -> list[Any]:
        first = self.settings.get("rerank") or {"name": "re-ranked"}
        return [first, *self.settings.get("also_rerank", ())]

    def _stored(self, convert: Callable[[Any], Any]) -> dict[str, Any]:
        """The rows, under the keys of a file."""
        plain, *others = map(convert, self.rows.values())
        rows = {"plain": plain, "reranked": others[0] if others else None}
        return rows | {"also_reranked": others[1:]} if others[1:] else rows

    def _as_text(self, cells: Callable[[Any], list[str]]) -> str:
        """The settings, the cells of each row, and how each re-ranker ran."""
        rows = {"": list(COLUMNS.values())} | {name: cells(row) for name, row in self.rows.items()}
        left, width = max(map(len, rows)), 2 + max(len(c) for row in rows.values() for c in row)
        lines = [name.ljust(left) + "".join(c.rjust(width) for c in rows[name]) for name in rows]
        wrap = partial(textwrap.fill, width=100, subsequent_indent="  ", break_long_words=False)
        if warning := trained_warning(self.settings):
            lines.append(f"{warning}.")
        lines += [wrap(f"{name}: {how}") for name, how in reranker_phrases(self).items()]
        return "\n".join([wrap(", ".join(setting_phrases(self.settings))), *lines])


@dataclass(frozen=True, eq=False)
class Report(Results):
    """The result of :func:`score`. ``str(report)`` is a table in per cent.

    Attributes:
        plain: Scores of cosine distance, averaged over the trials, with the query counts summed.
        reranked: The same after re-ranking, or None if none was asked for.
        settings: The protocol, rule, trials, flip and re-rankers, as in :doc:`/formats`.
        also_reranked: The scores of each re-ranker after the first.
        rows: All the scores by name, ``"cosine"`` first and then each re-ranker's.

    Example:
        >>> from vireid.features import FeatureSet
        >>> features, is_query = [[1, 0], [1, 1], [0, 1]], [True, False, False]
        >>> report = score(FeatureSet(features, ["a", "a", "b"], is_query=is_query))
        >>> report.plain.mean_ap, report.reranked, report.settings["trials"]
        (1.0, None, 1)
    """

    plain: Scores
    reranked: Scores | None
    settings: dict[str, Any]
    also_reranked: tuple[Scores, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON types, with scores as fractions."""
        scores = self._stored(lambda one: asdict(one) | {"cmc": np.asarray(one.cmc).tolist()})
        return {"version": FORMAT_VERSION, **scores, "settings": as_json(self.settings)}

    def save(self, path: StrPath) -> None:
        """Write :meth:`to_dict` as JSON, atomically."""
        write_json(path, self.to_dict())

    def __str__(self) -> str:
        return self._as_text(lambda one: [f"{100 * value:.1f}" for value in _headline(one)])


class Spread(NamedTuple):
    """One figure over several runs, as fractions.

    Attributes:
        mean: The mean.
        deviation: The sample standard deviation, or None for a single run.
    """

    mean: float
    deviation: float | None

    def __format__(self, form: str = "") -> str:
        """``75.0 ± 7.1``, in per cent; or the mean alone for a single run."""
        return " ± ".join(format(100 * value, form or ".1f") for value in self if value is not None)

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Summary(Results):
    """The result of :func:`summarize`. ``str(summary)`` is a table in per cent.

    Attributes:
        plain: A :class:`Spread` for each of ``rank1``, ``rank5``, ``rank10``, ``rank20``,
            ``mean_ap`` and ``mean_inp``.
        reranked: The same after re-ranking, or None.
        runs: The number of reports.
        partial: What is missing from the full protocol, or None if nothing is.
        settings: The settings that all reports share.
        also_reranked: The same for each re-ranker after the first.
        rows: All the figures by name, ``"cosine"`` first and then each re-ranker's.
    """

    plain: dict[str, Spread]
    reranked: dict[str, Spread] | None
    runs: int
    partial: str | None
    settings: dict[str, Any]
    also_reranked: tuple[dict[str, Spread], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The summary in JSON types, as :doc:`/formats` describes it."""
        scores = self._stored(lambda part: {key: one._asdict() for key, one in part.items()})
        rest = {"runs": self.runs, "partial": self.partial, "settings": self.settings}
        return as_json({"version": FORMAT_VERSION, **scores, **rest})

    def __str__(self) -> str:
        title = "One run" if self.runs == 1 else f"Mean ± standard deviation of {self.runs} runs"
        title += f" (PARTIAL: {self.partial})" if self.partial else ""
        return f"{title}\n{self._as_text(lambda part: list(map(str, part.values())))}"


def summarize(reports: Iterable[Report]) -> Summary:
    """Mean and spread over one report for each of several models, such as RegDB's splits or seeds.

    Reports of different protocols, recipes, flips or re-rankers are refused, and so is one model
    scored on several splits. RegDB is labelled partial unless its ten splits occur equally often.

    Example:
        >>> from vireid.metrics import Scores
        >>> reports = [Report(Scores([1.0] * 20, ap, ap, 5, 0), None, {}) for ap in (0.7, 0.8)]
        >>> print(summarize(reports).plain["mean_ap"])
        75.0 ± 7.1
    """
    if not (reports := list(reports)):
        raise ValueError("reports must hold at least one report, got none")
    if not all(isinstance(report, Report) for report in reports):
        raise TypeError("reports must hold Report objects; load_report opens a saved one")
    settings, shared = [as_json(report.settings) for report in reports], {}
    for one in settings:  # What a re-ranker chose from the data may differ from run to run.
        for rerank in filter(None, [one.get("rerank"), *one.get("also_rerank", ())]):
            rerank["chosen"] = None
    for name in dict.fromkeys(name for one in settings for name in one):
        first, *others = (one.get(name) for one in settings)
        if not (different := [value for value in others if value != first]):
            shared[name] = first
        elif name in MUST_AGREE:
            raise ValueError(f"reports must agree on {name}, got {first!r} and {different[0]!r}")
    models = [one["model"] for one in settings if one.get("model")]
    if len(set(models)) < len(models):
        raise ValueError(
            "reports score one model twice, or on several splits, whose test sets hold people that "
            "it was trained on; train one model per seed and split"
        )
    recipes = [one["training"] for one in settings if "model" in (one.get("training") or {})]
    for name in sorted({name for recipe in recipes for name in recipe} - MAY_DIFFER):
        values = {str(recipe.get(name) or None) for recipe in recipes}
        # Each seed may be fine-tuned from a file of its own.
        if len(values) > 1 and not all(Path(value).is_absolute() for value in values):
            raise ValueError(f"reports must be runs of one method, got {name} {sorted(values)}")
    plain, *rest = map(_spreads, zip(*(one.rows.values() for one in reports), strict=True))
    reranked, missing = rest[0] if rest else None, _missing_splits(settings)
    return Summary(plain, reranked, len(reports), missing, shared, tuple(rest[1:]))


def _spreads(runs: Sequence[Scores]) -> dict[str, Spread]:
    columns = zip(*map(_headline, runs), strict=True)
    return {
        name: Spread(statistics.fmean(values), statistics.stdev(values) if runs[1:] else None)
        for name, values in zip(COLUMNS, columns, strict=True)
    }


def _missing_splits(settings: list[dict[str, Any]]) -> str | None:
    if settings[0].get("dataset") == "regdb":
        counts = [sum(one.get("split") == split for one in settings) for split in REGDB_SPLITS]
        if not all(counts):
            return f"{sum(map(bool, counts))} of RegDB's {len(REGDB_SPLITS)} splits"
        if len(set(counts)) > 1:
            return "some of RegDB's splits have fewer runs than others"
    return None


def _headline(scores: Scores) -> list[float]:
    """The figures of :data:`COLUMNS`."""
    ranks = (float(scores.cmc[rank - 1]) for rank in (1, 5, 10, 20))
    return [*ranks, scores.mean_ap, scores.mean_inp]


def as_json(value: Any) -> Any:
    """A copy in JSON types. Anything else, such as a user's model, is named and not dumped."""

    def convert(item: Any) -> Any:
        is_number = isinstance(item, np.generic) and item.dtype.kind in "biuf"
        return item.item() if is_number else f"<{type(item).__name__}>"

    return json.loads(json.dumps(value, default=convert, skipkeys=True), parse_constant=str)


def trained_warning(settings: Mapping[str, Any]) -> str | None:
    """What must stand beside a score of people whom the model trained on."""
    trained = settings.get("trained_people")
    return f"NOT A TEST SCORE: the model trained on {trained} of these people" if trained else None


def setting_phrases(settings: Mapping[str, Any]) -> list[str]:
    """``name=value`` for each setting that a reader of the scores needs, re-rankers aside."""
    shown = ((name, value) for name, value in settings.items() if name not in UNPRINTED)
    return [f"{name}={_brief(value)}" for name, value in shown if value is not None]


def reranker_phrases(result: Results) -> dict[str, str]:
    """How each re-ranker ran, by the name of its row."""
    phrases = {}
    for label, rerank in zip(list(result.rows)[1:], result._rerankers(), strict=False):
        if "cameras" in rerank:
            trials = rerank.get("chosen") or [{}]
            chosen = {name: [trial.get(name) for trial in trials] for name in trials[0]}
            used = {"cameras": rerank["cameras"], **rerank["options"], **chosen}
            phrases[label] = ", ".join(setting_phrases(used))
    return phrases


def _brief(value: Any) -> str:
    """A per-trial list as its one value, or as its range."""
    if not isinstance(value, list) or not value:
        return f"{value:.3g}" if isinstance(value, float) else str(value)
    if all(type(item) in (int, float) for item in value):
        return "..".join(dict.fromkeys(map(_brief, (min(value), max(value)))))
    return "/".join(dict.fromkeys(map(_brief, value)))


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
        raise ValueError(f"{path} is not a whole report ({error!r})") from error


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
    content = {"version": FORMAT_VERSION, "reports": [report.to_dict() for report in reports]}
    content["summaries"] = [summary.to_dict() for summary in summaries]
    if not replace and (file := Path(path)).exists():
        with suppress(ValueError):
            if _scores_in(reports) <= _scores_in(load_reports(file)):
                return
        names = (file.with_stem(f"{file.stem}.{number}") for number in count(1))
        shutil.copy2(file, next(name for name in names if not name.exists()))
    write_json(path, content if summaries or len(reports) != 1 else reports[0].to_dict())


def _from_dict(content: dict[str, Any]) -> Report:
    plain, reranked, *others = (
        part and Scores(**{**part, "cmc": np.array(part["cmc"])})
        for part in (content["plain"], content["reranked"], *content.get("also_reranked", ()))
    )
    return Report(plain, reranked, content["settings"], tuple(others))


def _scores_in(reports: Sequence[Report]) -> set[tuple[str, str, float]]:
    """Each row's mAP, with its model and protocol."""
    names = ("model", "split", "queries", "gallery", "flip", "parts", "trained_people", *PROTOCOL)
    return {
        (str([report.settings.get(name) for name in names]), row, round(scores.mean_ap, 4))
        for report in reports
        for row, scores in report.rows.items()
    }
