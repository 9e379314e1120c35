"""The protocol that a set of features calls for."""

from dataclasses import replace
from typing import Any

import numpy as np

from vireid._labels import SYSU_INFRARED_CAMERAS
from vireid.features._feature_set import FeatureSet, needed
from vireid.protocols import (
    SYSU_GALLERY_CAMERAS,
    Protocol,
    cross_modal_protocol,
    llcm_protocol,
    sysu_protocol,
)

__all__ = ["choose_protocol"]

SYSU_TEST_IDENTITIES = 96
OPTIONS = {"sysu": ("mode", "shots", "convention", "permutations"), "llcm": ("query", "variant")}


def choose_protocol(
    feature_set: FeatureSet, *, dataset: str | None = None, rule: str | None = None, **options: Any
) -> Protocol:
    """The protocol of the dataset that the features name; by default its headline setting.

    A set with ``is_query`` keeps that split, as one trial under its dataset's rule. Otherwise
    SYSU-MM01 and LLCM get their ten trials, and in any other dataset all of one modality
    searches all of the other: visible in RegDB, infrared elsewhere. A set that names no dataset
    but has SYSU-MM01's cameras is refused until ``dataset`` or ``rule`` says what it is.

    Args:
        feature_set: A whole test set.
        dataset: Replaces ``feature_set.dataset``.
        rule: Replaces the dataset's rule.
        **options: The keywords of :func:`~vireid.protocols.sysu_protocol` or
            :func:`~vireid.protocols.llcm_protocol`; for other datasets, ``query``.

    Example:
        >>> from vireid.features import FeatureSet
        >>> features = FeatureSet([[1.0], [1.0]], [6, 6], cameras=[1, 3], dataset="sysu")
        >>> choose_protocol(features, mode="indoor").settings
        {'dataset': 'sysu', 'mode': 'indoor', 'shots': 1, 'convention': 'seeded'}
    """
    needed(feature_set, "identities", "scoring")
    dataset = dataset or feature_set.dataset
    known = (name for name in ("sysu", "llcm", "regdb") if (dataset or "").lower().startswith(name))
    dataset = next(known, dataset)
    is_split = feature_set.is_query is not None
    allowed = () if is_split else OPTIONS.get(dataset or "", ("query",))
    if unused := [name for name in options if name not in allowed]:
        target = "that are already split" if is_split else f"of {dataset or 'no named dataset'}"
        raise ValueError(f"{', '.join(unused)} cannot be set for features {target}")
    if is_split:
        protocol = _given_split(feature_set.is_query, dataset)
    elif dataset in OPTIONS:
        protocol = _sampled(feature_set, dataset, options)
    else:
        modalities = needed(
            feature_set, "modalities", "a set without is_query or a benchmark's name"
        )
        options = {"query": "visible" if dataset == "regdb" else "infrared", **options}
        protocol = cross_modal_protocol(modalities, dataset=dataset, **options)
    if dataset is None and rule is None and _has_sysu_cameras(feature_set.cameras, protocol):
        raise ValueError(
            "these features name no dataset, but their cameras are those of SYSU-MM01, which has "
            "a rule of its own; set dataset to 'sysu', or else rule to 'standard'"
        )
    use_cameras = protocol.use_cameras and dataset not in ("regdb", "folder")
    return replace(protocol, rule=rule or protocol.rule, use_cameras=use_cameras)


def _given_split(is_query: np.ndarray, dataset: str | None) -> Protocol:
    if is_query.all() or not is_query.any():
        raise ValueError("is_query must leave at least one query and one gallery item")
    rule = dataset if dataset is not None and dataset in OPTIONS else "standard"
    settings = {"dataset": dataset, "convention": "as given"}
    return Protocol(rule, np.flatnonzero(is_query), (np.flatnonzero(~is_query),), settings)


def _sampled(feature_set: FeatureSet, dataset: str, options: dict[str, Any]) -> Protocol:
    paths = feature_set.paths
    # The draws are defined on file-name order, in which the rows need not be.
    order = np.arange(len(feature_set)) if paths is None else np.argsort(paths, kind="stable")
    identities = feature_set.identities[order]
    cameras = needed(feature_set, "cameras", f"the {dataset} protocol")[order]
    if dataset == "llcm":
        modalities = needed(feature_set, "modalities", "the llcm protocol")[order]
        protocol = llcm_protocol(identities, cameras, modalities, **options)
    elif (count := len(np.unique(identities))) > SYSU_TEST_IDENTITIES:
        raise ValueError(
            f"SYSU-MM01 tests {SYSU_TEST_IDENTITIES} identities, but these features have {count}; "
            "to leave out the training ones, load them with its exp/test_id.txt as the test ids"
        )
    else:
        protocol = sysu_protocol(identities, cameras, **options)
    galleries = tuple(order[rows] for rows in protocol.galleries)
    return replace(protocol, query=order[protocol.query], galleries=galleries)


def _has_sysu_cameras(cameras: np.ndarray | None, protocol: Protocol) -> bool:
    if cameras is None:
        return False
    query, gallery = (set(cameras[rows].tolist()) for rows in next(protocol.trials()))
    for first in (1, 0):  # Some code bases count cameras from zero.
        infrared, *visible = (
            {number - 1 + first for number in numbers}
            for numbers in (SYSU_INFRARED_CAMERAS, *SYSU_GALLERY_CAMERAS.values())
        )
        if query == infrared and gallery in visible:
            return True
    return False
