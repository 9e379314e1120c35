"""Running a protocol's trials with any re-rankers, and recording how they were called."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_shape
from vireid._utils.arrays import MAY_BE_TRAINED, SAME_PEOPLE_QUESTION, as_matrix, unit_rows
from vireid._utils.memory import row_blocks
from vireid._utils.precision import cosines
from vireid.evaluation.report import Report, as_json
from vireid.features import FeatureSet, required
from vireid.metrics import Scores
from vireid.metrics.scores import evaluate_rows
from vireid.protocols import Protocol, choose_protocol
from vireid.rerank import RERANKERS, HHCRSettings, hhcr, hhcr_published, hhcr_trials

CAMERA_ARGUMENTS = ("query_cameras", "gallery_cameras")
BLOCK_ELEMENTS = 2**25


class Reranker:
    """A named re-ranker or a user's callable. ``settings`` is what a report says of it."""

    def __init__(self, rerank: str | Callable[..., Any], cameras: bool) -> None:
        if isinstance(rerank, str):
            check_choice("rerank", rerank, RERANKERS)
            rerank = RERANKERS[rerank]
        if not callable(rerank):
            raise TypeError(f"rerank must be a re-ranker's name or a callable, got {rerank!r}")
        function: Any = rerank.func if type(rerank) is partial else rerank
        bound = rerank.keywords if type(rerank) is partial else {}
        if function is hhcr_published:
            function, bound = hhcr, bound | {"published": True}
        name = getattr(function, "__name__", type(function).__name__)
        if any(bound.get(argument) is not None for argument in CAMERA_ARGUMENTS):
            raise ValueError("each trial has its own cameras; set rerank_cameras, do not bind them")
        parameters: Any = {}
        with suppress(ValueError):  # Compiled functions have no signature.
            parameters = inspect.signature(rerank).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        camera = parameters.get("query_cameras")
        able = camera is not None or takes_any
        defaults = {k: one.default for k, one in parameters.items() if one.default is not one.empty}
        options = {k: v for k, v in {**defaults, **bound}.items() if k not in CAMERA_ARGUMENTS}
        if function is hhcr:
            options = HHCRSettings(**options).relevant()
            if options["published"]:
                name, able = "hhcr_published", False
        needs = camera is not None and camera.default is camera.empty
        self.uses_cameras = needs or (able and bool(cameras))
        self._rerank = rerank
        self._trials: Any = partial(hhcr_trials, **bound) if function is hhcr else None
        self.settings: dict[str, Any] = {
            "name": name,
            "cameras": self.uses_cameras,
            "options": options,
            "chosen": [] if self._trials else None,
        }

    def distances(
        self, query: Tensor, galleries: Sequence[Tensor], cameras: Sequence[Any]
    ) -> Iterator[Any]:
        """One (Q, G) matrix per gallery. ``cameras`` holds the query's, then each gallery's."""

        def given(*seen_by: Any) -> dict[str, Any]:
            return dict(zip(CAMERA_ARGUMENTS, seen_by, strict=True)) if self.uses_cameras else {}

        if self._trials:
            for trial in self._trials(query, galleries, **given(cameras[0], cameras[1:])):
                self.settings["chosen"].append(trial.settings.relevant())
                yield trial.distances
            return
        for gallery, seen_by in zip(galleries, cameras[1:], strict=True):
            # A callable that works in place must not spoil what the next one is given.
            result = self._rerank(query.clone(), gallery.clone(), **given(cameras[0], seen_by))
            name, shape = f"the result of {self.settings['name']}", (len(query), len(gallery))
            check_shape(name, distances := as_matrix(name, result), shape)
            yield distances


def rerankers(rerank: Any, cameras: bool) -> list[Reranker]:
    """None, one or a list of names and callables. A name that is repeated counts once."""
    given = [] if rerank is None else rerank if isinstance(rerank, list | tuple) else [rerank]
    chosen = [Reranker(one, cameras) for i, one in enumerate(given) if one not in given[:i]]
    if cameras and not chosen:
        raise ValueError("cameras were asked for in re-ranking, but no re-ranker was")
    if cameras and not any(one.uses_cameras for one in chosen):
        names = " and ".join(one.settings["name"] for one in chosen)
        raise ValueError(f"cameras were asked for, but {names} cannot use cameras")
    return chosen


def score(
    feature_set: FeatureSet,
    protocol: Protocol | None = None,
    *,
    rerank: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    rerank_cameras: bool = False,
    allow_trained: bool = False,
    device: torch.device | str | None = None,
) -> Report:
    """Score cosine distance, and re-rankers beside it, as the mean over a protocol's trials.

    Each trial is re-ranked whole, before its rule excludes anything. Re-rankers that look at the
    other queries, as :func:`~vireid.rerank.hhcr` does, make the score transductive. People
    whom the model trained on are refused, and so is a gallery of one person.

    Args:
        feature_set: The test set. Only the rows that the protocol uses are read.
        protocol: By default, that of :func:`choose_protocol`.
        rerank: A name in :data:`vireid.rerank.RERANKERS`, or any ``f(query, gallery)`` that
            takes float32 tensors of unit rows and gives (Q, G) distances. Set options with
            :func:`functools.partial`; the report lists them. A list gives one row for each.
        rerank_cameras: Also pass ``query_cameras`` and ``gallery_cameras`` to each re-ranker that
            can use them. One that needs them always gets them. The report says which did.
        allow_trained: Score people whom the model trained on too. The report counts them.
        device: Where to compute; by default the CPU.

    Example:
        >>> from vireid.features import FeatureSet
        >>> features = [[1.0, 0.1], [1.0, 0.0], [0.0, 1.0]]
        >>> people = FeatureSet(features, ["ann", "ann", "bob"], is_query=[True, False, False])
        >>> list(score(people, rerank=["hhcr", "hhcr_published"]).rows)
        ['cosine', 'hhcr', 'hhcr_published']
    """
    required(feature_set, "identities", "scoring")
    protocol = choose_protocol(feature_set) if protocol is None else protocol
    check_fit(feature_set, protocol)
    trained = trained_people(feature_set, protocol, allow_trained)
    chosen = rerankers(rerank, rerank_cameras)
    for reranker in chosen:
        if reranker.uses_cameras:
            required(feature_set, "cameras", reranker.settings["name"])
    plain, reranked = _run_trials(feature_set, protocol, chosen, device)
    settings = {
        "dataset": feature_set.dataset,
        **protocol.settings,
        "rule": protocol.rule,
        "use_cameras": protocol.use_cameras and feature_set.cameras is not None,
        "trials": len(plain),
        "queries": [len(query) for query, _ in protocol.trials()],
        "gallery": [len(gallery) for _, gallery in protocol.trials()],
        "skipped": [trial.skipped for trial in plain],
        "flip": protocol.settings.get("flip", feature_set.flip),
        "model": feature_set.model,
        "rerank": chosen[0].settings if chosen else None,
    }
    if trained:
        settings["trained_people"] = trained
    if chosen[1:]:
        settings["also_rerank"] = [reranker.settings for reranker in chosen[1:]]
    means = tuple(map(_mean, reranked))
    return Report(_mean(plain), means[0] if means else None, as_json(settings), means[1:])


def trained_people(feature_set: FeatureSet, protocol: Protocol, allowed: bool) -> int:
    """How many of the protocol's people the model trained on; an error unless ``allowed``."""
    rows = np.concatenate([protocol.query, *protocol.galleries])
    if (feature_set.settings or {}).get(MAY_BE_TRAINED):
        if not allowed:
            raise ValueError(f"the model may have trained on these people. {SAME_PEOPLE_QUESTION}")
        return len(np.unique(feature_set.identities[rows]))
    if feature_set.trained is None:
        return 0
    people = np.unique(feature_set.identities[rows[feature_set.trained[rows]]]).tolist()
    if people and not allowed:
        raise ValueError(
            f"the model trained on {len(people)} test identities, such as {people[0]!r}, as far "
            "as its record and the dataset's split tell; score other people, or set allow_trained "
            "(--allow-trained) for a report that is marked as no test score"
        )
    return len(people)


def check_fit(feature_set: FeatureSet, protocol: Protocol) -> None:
    """Refuse a protocol that is for other items, or that cannot give these a meaningful score."""
    last = max(rows.max() for rows in (protocol.query, *protocol.galleries))
    if last >= len(feature_set):
        raise ValueError(
            f"protocol refers to row {last}, but there are {len(feature_set)} features"
        )
    identities = feature_set.identities
    chosen_for = [(protocol.identities, identities), (protocol.modalities, feature_set.modalities)]
    pairs = ((a, b) for a, b in chosen_for if a is not None and b is not None)
    if not all(np.array_equal(_first_rows(a), _first_rows(b)) for a, b in pairs):
        raise ValueError(
            f"protocol was made for other items than these {len(identities)}, or for another order"
        )
    excludes = protocol.use_cameras and feature_set.cameras is not None
    for query, gallery in protocol.trials():
        if len(people := np.unique(identities[gallery])) < 2:
            raise ValueError(
                f"a gallery needs at least two people, got only {people.item()!r}: "
                "any ranking of it would score 100"
            )
        if not excludes and len(both := np.intersect1d(query, gallery)):
            raise ValueError(
                f"row {both[0]} is a query and a gallery item, so it would find itself"
            )


def _first_rows(labels: Any) -> np.ndarray:
    """The first row with each row's label, which is the same whatever the labels are called."""
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    return firsts[codes]


def _run_trials(
    feature_set: FeatureSet, protocol: Protocol, chosen: list[Reranker], device: Any
) -> tuple[list[Scores], list[list[Scores]]]:
    def cameras(rows: np.ndarray) -> np.ndarray | None:
        return None if feature_set.cameras is None else feature_set.cameras[rows]

    def scored(blocks: Iterable[Any], query: np.ndarray, gallery: np.ndarray) -> Scores:
        ids = feature_set.identities[query], feature_set.identities[gallery]
        seen_by = (cameras(query), cameras(gallery)) if protocol.use_cameras else (None, None)
        return evaluate_rows(blocks, (len(query), len(gallery)), ids, seen_by, protocol.rule)

    plain: list[Scores] = []
    reranked: list[list[Scores]] = [[] for _ in chosen]
    # Trials that share their queries are re-ranked together, which is quicker.
    shared = [(protocol.query, *protocol.galleries)]
    for rows in protocol.trials() if protocol.transposed else shared:
        sides = ((as_matrix("features", feature_set.features[at]).to(device), at) for at in rows)
        query, *galleries = (unit_rows("features", *side) for side in sides)
        for gallery, part in zip(galleries, rows[1:], strict=True):
            blocks = row_blocks(len(query), len(gallery), BLOCK_ELEMENTS)
            # Negating, unlike subtracting from 1, rounds no two similarities into a tie.
            plain.append(scored((cosines(query[b], gallery).neg_() for b in blocks), rows[0], part))
        for reranker, trials in zip(chosen, reranked, strict=True):
            results = reranker.distances(query, galleries, [cameras(part) for part in rows])
            for distances, part in zip(results, rows[1:], strict=True):
                trials.append(scored([distances], rows[0], part))
    return plain, reranked


def _mean(trials: list[Scores]) -> Scores:
    return Scores(
        np.mean([trial.cmc for trial in trials], axis=0),
        float(np.mean([trial.mean_ap for trial in trials])),
        float(np.mean([trial.mean_inp for trial in trials])),
        sum(trial.scored for trial in trials),
        sum(trial.skipped for trial in trials),
    )
