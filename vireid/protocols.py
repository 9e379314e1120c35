"""Which items query which, in each benchmark's trials. Only labels are needed."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vireid._utils import StrPath, check_choice
from vireid._utils.arrays import as_modalities, as_sysu_cameras, as_whole_numbers
from vireid._utils.benchmarks import (
    BENCHMARKS,
    MODALITIES,
    OPTIONS,
    RULES,
    SYSU_GALLERY_CAMERAS,
    SYSU_INFRARED_CAMERAS,
    Benchmark,
    look_up,
    refuse_benchmark_cameras,
)
from vireid._utils.matlab import read_mat
from vireid.features import FeatureSet, required

__all__ = [
    "BENCHMARKS",
    "Benchmark",
    "Protocol",
    "cross_modal_protocol",
    "llcm_protocol",
    "sysu_protocol",
]

TRIALS = 10
SYSU_TEST_IDENTITIES = 96

Folders = dict[tuple[int, int], list[int]]


@dataclass(frozen=True, eq=False)
class Protocol:
    """The trials of one evaluation, as row numbers of a test set.

    Attributes:
        rule: ``"standard"``, ``"sysu"`` or ``"llcm"``; see :func:`vireid.metrics.evaluate`.
        query: The rows that every trial shares.
        galleries: The rows that they search, one array per trial.
        settings: What a report says about the protocol. JSON types only.
        use_cameras: If false, the rule excludes no gallery item.
        transposed: If true, each of ``galleries`` searches ``query`` instead. Only LLCM's
            ``"deen"`` variant does that.
        identities, modalities: Those of the set that it was chosen for. Other features are refused.

    Example:
        >>> protocol = Protocol("standard", [0], ([1, 2], [1, 3]))
        >>> list(protocol.trials())
        [(array([0]), array([1, 2])), (array([0]), array([1, 3]))]
    """

    rule: str
    query: np.ndarray
    galleries: tuple[np.ndarray, ...]
    settings: dict[str, Any] = field(default_factory=dict)
    use_cameras: bool = True
    transposed: bool = False
    identities: np.ndarray | None = field(default=None, init=False, repr=False)
    modalities: np.ndarray | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, RULES)
        if len(self.galleries) == 0:
            raise ValueError("galleries must hold one array of rows per trial, got none")
        galleries = tuple(_as_rows("each of galleries", rows) for rows in self.galleries)
        object.__setattr__(self, "query", _as_rows("query", self.query))
        object.__setattr__(self, "galleries", galleries)

    def trials(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each trial's query rows and gallery rows."""
        for gallery in self.galleries:
            yield (gallery, self.query) if self.transposed else (self.query, gallery)


def sysu_protocol(
    identities: Any,
    cameras: Any,
    *,
    mode: str = "all",
    shots: int = 1,
    convention: str | None = None,
    permutations: StrPath | None = None,
) -> Protocol:
    """SYSU-MM01: every image of cameras 3 and 6 searches ten sampled visible galleries.

    Args:
        identities: (N,) identity numbers of the test images. The images of one identity and
            camera must come in file-name order.
        cameras: (N,) camera numbers, 1 to 6.
        mode: ``"all"`` searches cameras 1, 2, 4 and 5; ``"indoor"`` cameras 1 and 2.
        shots: 1 or 10 gallery images per identity and camera.
        convention: The way of drawing, ``"seeded"`` or ``"official"``; see :doc:`/datasets`.
        permutations: The path of ``rand_perm_cam.mat``. Only the official convention opens it.

    Example:
        >>> protocol = sysu_protocol([6, 6, 6, 6], [1, 1, 4, 3])
        >>> protocol.query, protocol.galleries[0], len(protocol.galleries)
        (array([3]), array([1, 2]), 10)
    """
    convention = convention or ("seeded" if shots == 1 else "official")
    for name, value in ("mode", mode), ("shots", shots), ("convention", convention):
        check_choice(name, value, OPTIONS[name][0])
    shots = int(shots)
    if convention == "seeded" and shots != 1:
        raise ValueError("the seeded convention has no multi-shot gallery; use 'official'")
    folders = _folders(identities, as_sysu_cameras("cameras", cameras))
    searched = SYSU_GALLERY_CAMERAS[mode]
    query, pool = (
        {key: rows for key, rows in folders.items() if key[1] in side}
        for side in (SYSU_INFRARED_CAMERAS, searched)
    )
    if not (query and pool):
        absent = searched if query else SYSU_INFRARED_CAMERAS
        raise ValueError(f"this SYSU-MM01 protocol needs images from cameras {absent}, got none")
    if convention == "seeded":
        galleries = _seeded_galleries(pool)
    else:
        galleries = _official_galleries(folders, searched, shots, permutations)
    settings = {"dataset": "sysu", "mode": mode, "shots": shots, "convention": convention}
    return Protocol("sysu", np.concatenate(list(query.values())), galleries, settings)


def llcm_protocol(
    identities: Any,
    cameras: Any,
    modalities: Any,
    *,
    query: str = "infrared",
    variant: str = "original",
) -> Protocol:
    """LLCM, in any of the three forms that circulate.

    Args:
        identities: (N,) identity numbers of the test images. The images of one identity, camera
            and modality must come in file-name order.
        cameras: (N,) camera numbers.
        modalities: (N,) ``"visible"`` or ``"infrared"``.
        query: The modality that searches.
        variant: ``"original"``, ``"deen"`` or ``"idkl"``; see :doc:`/datasets`.

    Example:
        >>> protocol = llcm_protocol([1, 1, 1], [1, 2, 2], ["infrared", "visible", "visible"])
        >>> protocol.query, protocol.galleries[0]
        (array([0]), array([2]))
    """
    check_choice("variant", variant, OPTIONS["variant"][0])
    whole = cross_modal_protocol(modalities, query=query, dataset="llcm", variant=variant)
    (others,) = whole.galleries
    pool = _folders(identities, cameras, others, len(whole.query) + len(others))
    if variant == "idkl":
        return Protocol("llcm", whole.query, whole.galleries, whole.settings, use_cameras=False)
    transposed = variant == "deen" and query == "visible"
    galleries = _seeded_galleries(pool)
    settings = {**whole.settings, "convention": "seeded"}
    return Protocol("llcm", whole.query, galleries, settings, transposed=transposed)


def cross_modal_protocol(
    modalities: Any, *, query: str = "infrared", use_cameras: bool = True, **settings: Any
) -> Protocol:
    """All of one modality searches all of the other, once, under the standard rule.

    Args:
        modalities: (N,) ``"visible"`` or ``"infrared"``.
        query: The modality that searches.
        use_cameras: Exclude gallery items of the query's own identity and camera.
        **settings: Anything else that the report should say, such as ``dataset`` or ``split``.

    Example:
        >>> protocol = cross_modal_protocol(["visible", "infrared", "visible"], dataset="mine")
        >>> protocol.query, protocol.galleries, protocol.settings
        (array([1]), (array([0, 2]),), {'dataset': 'mine', 'query': 'infrared'})
    """
    check_choice("query", query, MODALITIES)
    is_query = as_modalities(modalities, len(modalities)) == query
    if is_query.all() or not is_query.any():
        raise ValueError(
            f"modalities must include both visible and infrared items; "
            f"{is_query.sum()} of {len(is_query)} are {query}"
        )
    rows, others = np.flatnonzero(is_query), np.flatnonzero(~is_query)
    return Protocol("standard", rows, (others,), {**settings, "query": query}, use_cameras)


def _as_rows(name: str, values: Any) -> np.ndarray:
    rows = np.asarray(values)
    if rows.ndim != 1 or rows.size == 0 or rows.dtype.kind not in "iu" or rows.min() < 0:
        raise ValueError(f"{name} must be a non-empty 1-D array of row numbers, got {rows!r}")
    return rows.astype(np.int64)


def _folders(
    identities: Any, cameras: Any, rows: np.ndarray | None = None, length: int | None = None
) -> Folders:
    """The rows of each (identity, camera), in ascending order of both."""
    identities = as_whole_numbers("identities", identities, length).tolist()
    cameras = as_whole_numbers("cameras", cameras, len(identities)).tolist()
    folders = defaultdict(list)
    for row in range(len(identities)) if rows is None else rows.tolist():
        folders[identities[row], cameras[row]].append(row)
    return dict(sorted(folders.items()))


def _seeded_galleries(folders: Folders) -> tuple[np.ndarray, ...]:
    # Published figures depend on Python's own generator and on the order of these draws.
    generators = map(random.Random, range(TRIALS))
    return tuple(np.array([draw.choice(rows) for rows in folders.values()]) for draw in generators)


def _official_galleries(
    folders: Folders, cameras: tuple[int, ...], shots: int, path: StrPath | None
) -> tuple[np.ndarray, ...]:
    if path is None or not Path(path).is_file():
        raise FileNotFoundError(
            "the official SYSU-MM01 galleries need rand_perm_cam.mat, from "
            "https://github.com/wuancong/SYSU-MM01; "
            + ("no path to it was given" if path is None else f"{path} does not exist")
        )
    table = read_mat(path, "rand_perm_cam")["rand_perm_cam"].ravel()
    if table.dtype != object or len(table) != 6:
        raise ValueError(f"{path}: rand_perm_cam must be a cell array of six cameras")
    identities = sorted({identity for identity, _ in folders})
    columns = []
    for camera in cameras:
        by_identity = dict(enumerate(table[camera - 1].ravel(), start=1))
        for identity in identities:
            rows = folders.get((identity, camera), [])
            orders = by_identity.get(identity, np.empty(0))
            if orders.size != TRIALS * len(rows):
                raise ValueError(
                    f"{path} permutes {orders.size // TRIALS} images of identity {identity} in "
                    f"camera {camera}, but there are {len(rows)}; the official galleries need "
                    "the complete test set, under its own identity numbers"
                )
            if rows:
                columns.append(np.array(rows)[orders[:, :shots].astype(np.int64) - 1])
    return tuple(np.concatenate(columns, axis=1))


def choose_protocol(
    feature_set: FeatureSet,
    *,
    dataset: str | None = None,
    rule: str | None = None,
    use_cameras: bool | None = None,
    **options: Any,
) -> Protocol:
    """The protocol of the dataset that the features name; by default its main setting.

    A set with ``is_query`` keeps that split, as one trial. A set that names no dataset, but has
    SYSU-MM01's or LLCM's cameras, is refused until ``dataset`` or ``rule`` says what it is.

    Args:
        feature_set: A whole test set.
        dataset: Replaces ``feature_set.dataset``.
        rule: Replaces the dataset's rule. One that is named uses the cameras, if there are any.
        use_cameras: Replaces the dataset's choice of whether cameras exclude gallery items.
        **options: The keywords of :func:`~vireid.protocols.sysu_protocol` or
            :func:`~vireid.protocols.llcm_protocol`; for other datasets, ``query``.

    Example:
        >>> from vireid.features import FeatureSet
        >>> features = FeatureSet([[1.0], [1.0]], [6, 6], cameras=[1, 3], dataset="sysu")
        >>> choose_protocol(features, mode="indoor").settings
        {'dataset': 'sysu', 'mode': 'indoor', 'shots': 1, 'convention': 'seeded'}
    """
    identities = required(feature_set, "identities", "scoring")
    name, benchmark = look_up(dataset or feature_set.dataset)
    is_split = feature_set.is_query is not None
    if unused := [option for option in options if is_split or option not in benchmark.options]:
        target = "a set with its own queries and gallery" if is_split else benchmark.title
        raise ValueError(f"{', '.join(unused)} cannot be set for {target}")
    kept = dict(feature_set.settings or {})
    kept = {} if "thresholds_for" in kept else kept  # A gallery's own settings are private.
    options = {option: kept.pop(option) for option in benchmark.options if option in kept} | options
    if not is_split:
        protocol = _from_labels(feature_set, benchmark, options)
    elif (is_query := feature_set.is_query).all() or not is_query.any():
        raise ValueError("is_query must leave at least one query and one gallery item")
    else:
        query, gallery = np.flatnonzero(is_query), np.flatnonzero(~is_query)
        protocol = Protocol("standard", query, (gallery,), {"convention": "as given"})
    if use_cameras is None:
        use_cameras = protocol.use_cameras and (benchmark.use_cameras or rule is not None)
    if name is None and rule is None and feature_set.cameras is not None:
        asking, asked = (feature_set.cameras[rows].tolist() for rows in next(protocol.trials()))
        refuse_benchmark_cameras(asking, asked, "set dataset to {}, or else rule to 'standard'")
    how = {"dataset": name, **kept, **protocol.settings}
    protocol = replace(protocol, rule=rule or benchmark.rule, settings=how, use_cameras=use_cameras)
    object.__setattr__(protocol, "identities", identities)
    object.__setattr__(protocol, "modalities", feature_set.modalities)
    return protocol


def _from_labels(items: FeatureSet, benchmark: Benchmark, options: dict[str, Any]) -> Protocol:
    purpose = f"the protocol of {benchmark.title}"
    if "query" in benchmark.options:
        required(items, "modalities", purpose)
        options = {"query": benchmark.query, **options}
    if benchmark.rule == "standard":
        return cross_modal_protocol(items.modalities, **options)
    # The draws are defined on file-name order, in which the rows need not be.
    order = np.arange(len(items)) if items.paths is None else np.argsort(items.paths, kind="stable")
    identities, cameras = items.identities[order], required(items, "cameras", purpose)[order]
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
