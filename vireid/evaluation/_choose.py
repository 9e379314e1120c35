"""The protocol that a set of features calls for. Datasets get theirs here too."""

from dataclasses import replace
from typing import Any

import numpy as np

from vireid._benchmarks import BENCHMARKS, Benchmark, benchmark_with_cameras, look_up
from vireid.features._feature_set import FeatureSet, needed
from vireid.protocols import Protocol, cross_modal_protocol, llcm_protocol, sysu_protocol

__all__ = ["choose_protocol"]

SYSU_TEST_IDENTITIES = 96


def choose_protocol(
    feature_set: FeatureSet,
    *,
    dataset: str | None = None,
    rule: str | None = None,
    use_cameras: bool | None = None,
    **options: Any,
) -> Protocol:
    """The protocol of the dataset that the features name; by default its main setting.

    A set with ``is_query`` keeps that split, as one trial under its dataset's rule. Otherwise
    SYSU-MM01 and LLCM get their ten trials, and in any other dataset all of one modality
    searches all of the other: visible in RegDB, infrared elsewhere. A set that names no dataset
    but has SYSU-MM01's or LLCM's cameras is refused until ``dataset`` or ``rule`` says what it is.

    Args:
        feature_set: A whole test set.
        dataset: Replaces ``feature_set.dataset``.
        rule: Replaces the dataset's rule.
        use_cameras: Replaces the dataset's choice of whether cameras exclude gallery items.
        **options: The keywords of :func:`~vireid.protocols.sysu_protocol` or
            :func:`~vireid.protocols.llcm_protocol`; for other datasets, ``query``.

    Example:
        >>> from vireid.features import FeatureSet
        >>> features = FeatureSet([[1.0], [1.0]], [6, 6], cameras=[1, 3], dataset="sysu")
        >>> choose_protocol(features, mode="indoor").settings
        {'dataset': 'sysu', 'mode': 'indoor', 'shots': 1, 'convention': 'seeded'}
    """
    identities = needed(feature_set, "identities", "scoring")
    name, benchmark = look_up(dataset or feature_set.dataset)
    is_split = feature_set.is_query is not None
    if unused := [option for option in options if is_split or option not in benchmark.options]:
        target = "a set with its own queries and gallery" if is_split else benchmark.title
        raise ValueError(f"{', '.join(unused)} cannot be set for {target}")
    kept = dict(feature_set.settings or {})
    options = {option: kept.pop(option) for option in benchmark.options if option in kept} | options
    if is_split:
        protocol = _given_split(feature_set.is_query)
    else:
        protocol = _from_labels(feature_set, benchmark, options)
    if use_cameras is None:
        use_cameras = protocol.use_cameras and benchmark.use_cameras
    if name is None and rule is None and feature_set.cameras is not None:
        sides = (feature_set.cameras[rows].tolist() for rows in next(protocol.trials()))
        if alike := benchmark_with_cameras(*sides):
            raise ValueError(
                "these features name no dataset, but their cameras are those of "
                f"{BENCHMARKS[alike].title}, which has a rule of its own; "
                f"set dataset to {alike!r}, or else rule to 'standard'"
            )
    protocol = replace(
        protocol,
        rule=rule or benchmark.rule,
        settings={"dataset": name, **kept, **protocol.settings},
        use_cameras=use_cameras,
    )
    object.__setattr__(protocol, "identities", identities)
    object.__setattr__(protocol, "modalities", feature_set.modalities)
    return protocol


def _given_split(is_query: np.ndarray) -> Protocol:
    if is_query.all() or not is_query.any():
        raise ValueError("is_query must leave at least one query and one gallery item")
    query, gallery = np.flatnonzero(is_query), np.flatnonzero(~is_query)
    return Protocol("standard", query, (gallery,), {"convention": "as given"})


def _from_labels(items: FeatureSet, benchmark: Benchmark, options: dict[str, Any]) -> Protocol:
    purpose = f"the protocol of {benchmark.title}"
    if "query" in benchmark.options:
        needed(items, "modalities", purpose)
        options = {"query": benchmark.query, **options}
    if benchmark.rule == "standard":
        return cross_modal_protocol(items.modalities, **options)
    # The draws are defined on file-name order, in which the rows need not be.
    order = np.arange(len(items)) if items.paths is None else np.argsort(items.paths, kind="stable")
    identities, cameras = items.identities[order], needed(items, "cameras", purpose)[order]
    if benchmark.rule == "llcm":
        protocol = llcm_protocol(identities, cameras, items.modalities[order], **options)
    elif (count := len(np.unique(identities))) > SYSU_TEST_IDENTITIES:
        raise ValueError(
            f"SYSU-MM01 tests {SYSU_TEST_IDENTITIES} identities, but these features have {count}; "
            "to leave out the training ones, load them with its exp/test_id.txt as the test ids"
        )
    else:
        protocol = sysu_protocol(identities, cameras, **options)
    is_drawn = len(protocol.galleries) > 1
    galleries = tuple(order[g] if is_drawn else np.sort(order[g]) for g in protocol.galleries)
    return replace(protocol, query=np.sort(order[protocol.query]), galleries=galleries)
