"""Scores together with everything that produced them."""

import json
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from vireid._files import StrPath, write_json
from vireid.metrics import Scores

__all__ = ["Report"]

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


@dataclass(frozen=True, eq=False)
class Report:
    """The result of :func:`score`. ``str(report)`` is a table in per cent.

    Attributes:
        plain: Scores of cosine distance, averaged over the trials, with the query counts summed.
        reranked: The same after re-ranking, or None if none was asked for.
        settings: The protocol, rule, trials, flip and re-rankers, as in :doc:`/formats`.
        also_reranked: The scores of each re-ranker after the first.

    Example:
        >>> from vireid.evaluation import score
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

    @property
    def rows(self) -> dict[str, Scores]:
        """All the scores by name, ``"cosine"`` first and then each re-ranker's."""
        return named_rows(self.settings, self.plain, self.reranked, *self.also_reranked)

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON types, with scores as fractions."""
        scores = stored_rows(
            self, lambda part: {**asdict(part), "cmc": np.asarray(part.cmc).tolist()}
        )
        return {"version": FORMAT_VERSION, **scores, "settings": as_json(self.settings)}

    def save(self, path: StrPath) -> None:
        """Write :meth:`to_dict` as JSON, atomically."""
        write_json(path, self.to_dict())

    def __str__(self) -> str:
        cells = {
            name: [f"{100 * value:.1f}" for value in headline(part).values()]
            for name, part in self.rows.items()
        }
        return table(self.settings, cells)


def headline(scores: Scores) -> dict[str, float]:
    """The figures of :data:`COLUMNS`."""
    ranks = {f"rank{rank}": float(scores.cmc[rank - 1]) for rank in (1, 5, 10, 20)}
    return {**ranks, "mean_ap": scores.mean_ap, "mean_inp": scores.mean_inp}


def as_json(value: Any) -> Any:
    """A copy in JSON types. Anything else, such as a user's model, is named and not dumped."""

    def convert(item: Any) -> Any:
        is_number = isinstance(item, np.generic) and item.dtype.kind in "biuf"
        return item.item() if is_number else f"<{type(item).__name__}>"

    return json.loads(json.dumps(value, default=convert, skipkeys=True), parse_constant=str)


def named_rows(settings: Mapping[str, Any], *rows: Any) -> dict[str, Any]:
    """``rows`` under their methods' names. A name that comes again gets a number."""
    names = ["cosine", *(rerank["name"] for rerank in _rerankers(settings))]
    numbered = (
        f"{name} ({names[:i].count(name) + 1})" if name in names[:i] else name
        for i, name in enumerate(names)
    )
    return {name: row for name, row in zip(numbered, rows, strict=False) if row is not None}


def stored_rows(result: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A report's or a summary's scores, under the keys of its file."""
    rows = {
        "plain": convert(result.plain),
        "reranked": result.reranked and convert(result.reranked),
    }
    others = list(map(convert, result.also_reranked))
    return rows | {"also_reranked": others} if others else rows


def table(settings: Mapping[str, Any], cells: Mapping[str, list[str]]) -> str:
    """The settings, a row of cells for each method, and how each re-ranker ran."""
    rows = [("", list(COLUMNS.values())), *cells.items()]
    left = max(len(name) for name, _ in rows)
    width = 2 + max(len(cell) for _, row in rows for cell in row)
    lines = [name.ljust(left) + "".join(cell.rjust(width) for cell in row) for name, row in rows]
    lines.insert(0, _wrapped(", ".join(setting_phrases(settings))))
    if warning := trained_warning(settings):
        lines.append(f"{warning}.")
    lines += [_wrapped(f"{name}: {how}") for name, how in reranker_phrases(settings).items()]
    return "\n".join(lines)


def trained_warning(settings: Mapping[str, Any]) -> str | None:
    """What must stand beside a score of people whom the model trained on."""
    trained = settings.get("trained_people")
    return f"NOT A TEST SCORE: the model trained on {trained} of these people" if trained else None


def setting_phrases(settings: Mapping[str, Any]) -> list[str]:
    """``name=value`` for each setting that a reader of the scores needs, re-rankers aside."""
    return _phrases({name: value for name, value in settings.items() if name not in UNPRINTED})


def reranker_phrases(settings: Mapping[str, Any]) -> dict[str, str]:
    """How each re-ranker ran, by the name of its row."""
    phrases = {}
    for label, rerank in named_rows(settings, None, *_rerankers(settings)).items():
        if "cameras" in rerank:
            trials = rerank.get("chosen") or [{}]
            chosen = {name: [trial.get(name) for trial in trials] for name in trials[0]}
            used = {"cameras": rerank["cameras"], **rerank["options"], **chosen}
            phrases[label] = ", ".join(_phrases(used))
    return phrases


def _rerankers(settings: Mapping[str, Any]) -> list[Any]:
    return [settings.get("rerank") or {"name": "re-ranked"}, *settings.get("also_rerank", ())]


def _phrases(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_brief(value)}" for name, value in settings.items() if value is not None]


def _wrapped(line: str) -> str:
    return textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False)


def _brief(value: Any) -> str:
    """A per-trial list as its one value, or as its range."""
    if not isinstance(value, list) or not value:
        return f"{value:.3g}" if isinstance(value, float) else str(value)
    if all(isinstance(item, list) for item in value):  # A (query, gallery) pair per trial.
        return "/".join(dict.fromkeys(_brief(list(side)) for side in zip(*value, strict=False)))
    distinct: Iterable[Any] = value
    separator = "/"
    if all(type(item) in (int, float) for item in value):
        distinct, separator = (min(value), max(value)), ".."
    return separator.join(dict.fromkeys(map(_brief, distinct)))
