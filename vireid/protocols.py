"""Which items query which, in each benchmark's trials. Only labels are needed."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vireid._benchmarks import (
    BENCHMARKS,
    MODALITIES,
    OPTIONS,
    RULES,
    SYSU_GALLERY_CAMERAS,
    SYSU_INFRARED_CAMERAS,
    Benchmark,
)
from vireid._checks import check_choice
from vireid._files import StrPath
from vireid._labels import as_modalities, as_sysu_cameras, as_whole_numbers
from vireid._matlab import read_mat

__all__ = [
    "BENCHMARKS",
    "Benchmark",
    "Protocol",
    "cross_modal_protocol",
    "llcm_protocol",
    "sysu_protocol",
]

TRIALS = 10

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
        identities: Those of the set that it was chosen for, by which other features are refused.
        modalities: Likewise.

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
        convention: ``"seeded"`` repeats the draws of AGW, CAJ and DEEN, which are single-shot
            only; ``"official"`` takes the dataset authors' permutations. The default is seeded
            for one shot and official for ten.
        permutations: The path of ``rand_perm_cam.mat``. Only the official convention opens it.

    Example:
        >>> protocol = sysu_protocol([6, 6, 6, 6], [1, 1, 4, 3])
        >>> protocol.query, protocol.galleries[0], len(protocol.galleries)
        (array([3]), array([1, 2]), 10)
    """
    _check_options(mode=mode, shots=shots, convention=convention or "seeded")
    shots = int(shots)
    convention = convention or ("seeded" if shots == 1 else "official")
    if convention == "seeded" and shots != 1:
        raise ValueError("the seeded convention has no multi-shot gallery; use 'official'")
    folders = _folders(identities, as_sysu_cameras("cameras", cameras))
    searched = SYSU_GALLERY_CAMERAS[mode]
    query, pool = _of_cameras(folders, SYSU_INFRARED_CAMERAS), _of_cameras(folders, searched)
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
        variant: ``"original"``: all of one modality searches ten seeded galleries of the other.
            ``"deen"``: DEEN's script since June 2023. Its "visible to infrared" is transposed, so
            the sampled infrared images really search all visible ones; its other direction is the
            original. ``"idkl"``: all against all, once, with nothing excluded.

    Example:
        >>> protocol = llcm_protocol([1, 1, 1], [1, 2, 2], ["infrared", "visible", "visible"])
        >>> protocol.query, protocol.galleries[0]
        (array([0]), array([2]))
    """
    _check_options(variant=variant)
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


def _check_options(**options: Any) -> None:
    for name, value in options.items():
        check_choice(name, value, OPTIONS[name][0])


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


def _of_cameras(folders: Folders, cameras: tuple[int, ...]) -> Folders:
    chosen = {key: rows for key, rows in folders.items() if key[1] in cameras}
    if not chosen:
        raise ValueError(f"this SYSU-MM01 protocol needs images from cameras {cameras}, got none")
    return chosen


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
