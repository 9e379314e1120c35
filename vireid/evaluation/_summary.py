"""Mean and spread over several runs."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vireid._benchmarks import REGDB_SPLITS
from vireid.evaluation._report import (
    FORMAT_VERSION,
    Report,
    as_json,
    headline,
    named_rows,
    stored_rows,
    table,
)
from vireid.metrics import Scores

__all__ = ["Spread", "Summary", "summarize"]

PROTOCOL = (
    *("dataset", "mode", "shots", "query", "variant", "convention"),
    *("rule", "use_cameras", "trials"),
)
MUST_AGREE = (*PROTOCOL, "flip", "parts", "rerank", "also_rerank", "trained_people")


class Spread(NamedTuple):
    """One figure over several runs, as fractions.

    Attributes:
        mean: The mean.
        deviation: The sample standard deviation, or None for a single run.
    """

    mean: float
    deviation: float | None

    def __str__(self) -> str:
        return per_cent(self)


def per_cent(spread: Spread, decimals: int = 1) -> str:
    """``75.0 ± 7.1``, or the mean alone for a single run."""
    return " ± ".join(f"{100 * value:.{decimals}f}" for value in spread if value is not None)


@dataclass(frozen=True)
class Summary:
    """The result of :func:`summarize`. ``str(summary)`` is a table in per cent.

    Attributes:
        plain: A :class:`Spread` for each of ``rank1``, ``rank5``, ``rank10``, ``rank20``,
            ``mean_ap`` and ``mean_inp``.
        reranked: The same after re-ranking, or None.
        runs: The number of reports.
        partial: What is missing from the full protocol, or None if nothing is.
        settings: The settings that all reports share.
        also_reranked: The same for each re-ranker after the first.
    """

    plain: dict[str, Spread]
    reranked: dict[str, Spread] | None
    runs: int
    partial: str | None
    settings: dict[str, Any]
    also_reranked: tuple[dict[str, Spread], ...] = ()

    @property
    def rows(self) -> dict[str, dict[str, Spread]]:
        """All the figures by name, ``"cosine"`` first and then each re-ranker's."""
        return named_rows(self.settings, self.plain, self.reranked, *self.also_reranked)

    def to_dict(self) -> dict[str, Any]:
        """The summary in JSON types: a :doc:`report's keys </formats>`, ``runs`` and ``partial``.

        Its scores are fractions, with a ``mean`` and a ``deviation`` for ``rank1``, ``rank5``,
        ``rank10``, ``rank20``, ``mean_ap`` and ``mean_inp``.
        """
        scores = stored_rows(self, lambda part: {key: one._asdict() for key, one in part.items()})
        rest = {"runs": self.runs, "partial": self.partial, "settings": self.settings}
        return as_json({"version": FORMAT_VERSION, **scores, **rest})

    def __str__(self) -> str:
        title = "One run" if self.runs == 1 else f"Mean ± standard deviation of {self.runs} runs"
        cells = {name: list(map(str, part.values())) for name, part in self.rows.items()}
        title += f" (PARTIAL: {self.partial})" if self.partial else ""
        return f"{title}\n{table(self.settings, cells)}"


def summarize(reports: Iterable[Report]) -> Summary:
    """Mean and spread over the reports of several models, such as RegDB's splits or seeds.

    Reports of different protocols, flips or re-rankers are refused, and so is one model scored on
    several splits. RegDB is labelled partial unless each of its ten splits occurs equally often.

    Args:
        reports: One per trained model.

    Example:
        >>> from vireid.metrics import Scores
        >>> import numpy as np
        >>> reports = [
        ...     Report(Scores(np.ones(20), ap, ap, 5, 0), None, {"dataset": "regdb", "split": n})
        ...     for n, ap in ((1, 0.7), (2, 0.8))
        ... ]
        >>> summary = summarize(reports)
        >>> print(summary.plain["mean_ap"], summary.partial, sep="; ")
        75.0 ± 7.1; 2 of RegDB's 10 splits
    """
    reports = list(reports)
    if not reports:
        raise ValueError("reports must hold at least one report, got none")
    if not all(isinstance(report, Report) for report in reports):
        raise TypeError("reports must hold Report objects; load_report opens a saved one")
    settings = [_without_choices(report.settings) for report in reports]
    shared = {}
    for name in dict.fromkeys(name for one in settings for name in one):
        first, *others = (one.get(name) for one in settings)
        if not (different := [value for value in others if value != first]):
            shared[name] = first
        elif name in MUST_AGREE:
            raise ValueError(f"reports must agree on {name}, got {first!r} and {different[0]!r}")
    _check_models_differ(settings)
    _check_one_method(settings)
    reranked = [report.reranked for report in reports if report.reranked is not None]
    return Summary(
        _spreads([report.plain for report in reports]),
        _spreads(reranked) if reranked else None,
        len(reports),
        _missing(settings),
        shared,
        tuple(map(_spreads, zip(*(report.also_reranked for report in reports), strict=True))),
    )


def _without_choices(settings: dict[str, Any]) -> dict[str, Any]:
    """What a re-ranker chose from the data may differ from run to run."""
    rerank = settings.get("rerank")
    settings = {**settings, "rerank": rerank and {**rerank, "chosen": None}}
    if "also_rerank" in settings:
        settings["also_rerank"] = [{**one, "chosen": None} for one in settings["also_rerank"]]
    return settings


def _check_models_differ(settings: list[dict[str, Any]]) -> None:
    models = [one["model"] for one in settings if one.get("model")]
    if len(set(models)) < len(models):
        raise ValueError(
            "reports score one model twice, or on several splits, whose test sets hold people that "
            "it was trained on; train one model per seed and split"
        )


def _check_one_method(settings: list[dict[str, Any]]) -> None:
    recipes = [one["training"] for one in settings if "model" in (one.get("training") or {})]
    for name in ("model", "backbone", "ablation"):
        if len(values := {str(recipe.get(name)) for recipe in recipes}) > 1:
            raise ValueError(f"reports must be runs of one method, got {name} {sorted(values)}")


def _spreads(runs: Sequence[Scores]) -> dict[str, Spread]:
    figures = [headline(scores) for scores in runs]
    columns = {name: [run[name] for run in figures] for name in figures[0]}
    return {
        name: Spread(statistics.fmean(values), statistics.stdev(values) if runs[1:] else None)
        for name, values in columns.items()
    }


def _missing(settings: list[dict[str, Any]]) -> str | None:
    if settings[0].get("dataset") == "regdb":
        counts = [sum(one.get("split") == split for one in settings) for split in REGDB_SPLITS]
        if not all(counts):
            return f"{sum(map(bool, counts))} of RegDB's {len(REGDB_SPLITS)} splits"
        if len(set(counts)) > 1:
            return "some of RegDB's splits have fewer runs than others"
    return None
