"""Mean and spread over several runs."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vireid._utils.benchmarks import REGDB_SPLITS
from vireid.evaluation.report import FORMAT_VERSION, PROTOCOL, Report, Results, as_json, headline
from vireid.metrics import Scores

MUST_AGREE = (*PROTOCOL, "flip", "parts", "rerank", "also_rerank", "trained_people")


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
        """The summary in JSON types: a :doc:`report's keys </formats>`, ``runs`` and ``partial``.

        Its scores are fractions, with a ``mean`` and a ``deviation`` for ``rank1``, ``rank5``,
        ``rank10``, ``rank20``, ``mean_ap`` and ``mean_inp``.
        """
        scores = self._stored(lambda part: {key: one._asdict() for key, one in part.items()})
        rest = {"runs": self.runs, "partial": self.partial, "settings": self.settings}
        return as_json({"version": FORMAT_VERSION, **scores, **rest})

    def __str__(self) -> str:
        title = "One run" if self.runs == 1 else f"Mean ± standard deviation of {self.runs} runs"
        title += f" (PARTIAL: {self.partial})" if self.partial else ""
        return f"{title}\n{self._as_text(lambda part: list(map(str, part.values())))}"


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
    for name in ("model", "backbone", "ablation"):
        if len(values := {str(recipe.get(name)) for recipe in recipes}) > 1:
            raise ValueError(f"reports must be runs of one method, got {name} {sorted(values)}")
    plain, *rest = map(_spreads, zip(*(one.rows.values() for one in reports), strict=True))
    first_reranked, others_reranked = rest[0] if rest else None, tuple(rest[1:])
    return Summary(plain, first_reranked, len(reports), _missing(settings), shared, others_reranked)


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
