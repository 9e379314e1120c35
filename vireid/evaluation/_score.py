"""Running a protocol's trials."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import as_matrix, unit_rows
from vireid._cosine import cosines, row_blocks
from vireid.evaluation._choose import choose_protocol
from vireid.evaluation._report import Report, as_json
from vireid.evaluation._reranker import Reranker, rerankers
from vireid.features._feature_set import FeatureSet, needed
from vireid.metrics._evaluate import Scores, evaluate_rows
from vireid.protocols import Protocol

__all__ = ["score"]

BLOCK_ELEMENTS = 2**25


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
        >>> features = FeatureSet(
        ...     [[1.0, 0.1], [0.1, 1.0], [1.0, 0.0], [0.0, 1.0]],
        ...     identities=["ann", "bob", "ann", "bob"],
        ...     modalities=["infrared", "infrared", "visible", "visible"],
        ... )
        >>> report = score(features, rerank="hhcr")
        >>> report.plain.mean_ap, report.settings["rerank"]["name"]
        (1.0, 'hhcr')
        >>> list(score(features, rerank=["hhcr", "hhcr_published"]).rows)
        ['cosine', 'hhcr', 'hhcr_published']
    """
    needed(feature_set, "identities", "scoring")
    protocol = choose_protocol(feature_set) if protocol is None else protocol
    check_fit(feature_set, protocol)
    trained = trained_people(feature_set, protocol, allow_trained)
    chosen = rerankers(rerank, rerank_cameras)
    for reranker in chosen:
        if reranker.uses_cameras:
            needed(feature_set, "cameras", reranker.settings["name"])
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
    if feature_set.trained is None:
        return 0
    rows = np.concatenate([protocol.query, *protocol.galleries])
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
    if protocol.identities is not None and not _same_items(protocol, feature_set):
        raise ValueError(
            f"protocol was made for a test set of {len(protocol.identities)} items, and these "
            f"{len(identities)} features are other items or in another order"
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


def _same_items(chosen_for: Any, items: FeatureSet) -> bool:
    """Whether the rows have the same modalities and people, whatever those are called."""
    first, second = chosen_for.identities, items.identities
    kinds = [one.modalities for one in (chosen_for, items) if one.modalities is not None]
    if len(first) != len(second) or (kinds and (kinds[0] != kinds[-1]).any()):
        return False
    pairs = set(zip(first.tolist(), second.tolist(), strict=True))
    return len(pairs) == len(set(first.tolist())) == len(set(second.tolist()))


def _run_trials(
    feature_set: FeatureSet, protocol: Protocol, chosen: list[Reranker], device: Any
) -> tuple[list[Scores], list[list[Scores]]]:
    def cameras(rows: np.ndarray) -> np.ndarray | None:
        return None if feature_set.cameras is None else feature_set.cameras[rows]

    def scored(blocks: Iterable[Any], query: np.ndarray, gallery: np.ndarray) -> Scores:
        ids = feature_set.identities[query], feature_set.identities[gallery]
        seen_by = (cameras(query), cameras(gallery)) if protocol.use_cameras else (None, None)
        return evaluate_rows(blocks, (len(query), len(gallery)), ids, seen_by, protocol.rule)

    plain = []
    reranked: list[list[Scores]] = [[] for _ in chosen]
    shared = [(protocol.query, *protocol.galleries)]
    for rows in protocol.trials() if protocol.transposed else shared:
        query, *galleries = (unit_features(feature_set, part, device) for part in rows)
        for gallery, part in zip(galleries, rows[1:], strict=True):
            blocks = row_blocks(len(query), len(gallery), BLOCK_ELEMENTS)
            # Negating, unlike subtracting from 1, rounds no two similarities into a tie.
            plain.append(scored((cosines(query[b], gallery).neg_() for b in blocks), rows[0], part))
        for reranker, trials in zip(chosen, reranked, strict=True):
            results = reranker.distances(query, galleries, [cameras(part) for part in rows])
            trials += [
                scored([d], rows[0], part) for d, part in zip(results, rows[1:], strict=True)
            ]
    return plain, reranked


def unit_features(feature_set: FeatureSet, rows: np.ndarray, device: Any) -> Tensor:
    features = feature_set.features[rows]
    try:
        return unit_rows("features", as_matrix("features", features).to(device))
    except ValueError:
        # Name the row as the user numbers it, not as this trial does.
        bad = rows[~(np.isfinite(features).all(axis=1) & features.any(axis=1))]
        raise ValueError(
            f"features must be finite and non-zero, but row {bad[0]} is NaN, infinite or all zero"
        ) from None


def _mean(trials: list[Scores]) -> Scores:
    return Scores(
        np.mean([trial.cmc for trial in trials], axis=0),
        float(np.mean([trial.mean_ap for trial in trials])),
        float(np.mean([trial.mean_inp for trial in trials])),
        sum(trial.scored for trial in trials),
        sum(trial.skipped for trial in trials),
    )
