"""Heterogeneous and homogeneous consistency re-ranking (HHCR)."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from vireid._arrays import Array, as_matrix, same_kind, unit_rows
from vireid._checks import check_choice
from vireid.rerank._adapted import adapted
from vireid.rerank._centring import Groups, centre_, choose_offsets
from vireid.rerank._inputs import (
    camera_codes,
    check_counts,
    check_number,
    check_result_fits,
    matching_rows,
)
from vireid.rerank._result import distances
from vireid.rerank._search import Tile, TopK, best_of
from vireid.rerank._settings import HHCRSettings
from vireid.rerank._side import Side
from vireid.rerank._sizes import DEPTH, sample
from vireid.rerank._stages import defined

__all__ = ["HHCRTrial", "hhcr", "hhcr_topk", "hhcr_trials"]


class HHCRTrial(NamedTuple):
    """One gallery's result from :func:`hhcr_trials`.

    Attributes:
        distances: ``(Q, G)`` float32, smaller is closer.
        settings: All that was given or chosen.
    """

    distances: Any
    settings: HHCRSettings


class Options(TypedDict, total=False):
    k1: int | None
    k2: int | None
    k3: int | None
    k4: int | None
    k5: int | None
    k6: int | None
    lam: float
    heterogeneous: bool
    homogeneous: bool
    symmetric: bool


def hhcr(
    query: Array,
    gallery: Array,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    k1: int | None = None,
    k2: int | None = None,
    k3: int | None = None,
    k4: int | None = None,
    k5: int | None = None,
    k6: int | None = None,
    lam: float = 0.3,
    heterogeneous: bool = True,
    homogeneous: bool = True,
    symmetric: bool = True,
) -> Any:
    r"""Re-rank with heterogeneous and homogeneous consistency (arXiv:2603.16165).

    Over the pool of queries and gallery, :math:`A` links each item to its top ``k1`` (gallery:
    ``k4``) and :math:`P` holds the similarities of its top ``k2`` (``k5``). Within one side,
    :math:`B` links the top ``k2`` (``k5``) and :math:`V` holds the similarities of the top ``k3``
    (``k6``). With :math:`\nu` scaling rows to unit length and :math:`X` the unit features,

    .. math::

        H = \nu(P (A + A^\top)), \quad \tilde H = \nu(V B H), \quad \tilde X = \nu(V B X),

        d = 1 - (1 - \lambda) \tilde H_q \tilde H_g^\top - \lambda \tilde X_q \tilde X_g^\top.

    Every list starts with the item itself, and a k beyond the number of items means all of
    them. With all six k and no cameras, the result is exactly the above. Otherwise the missing k
    are chosen from the features, and the steps that :doc:`/reranking` marks as beyond the paper
    run too; :func:`hhcr_trials` reports what was chosen.

    The method is transductive: a query's row depends on the other queries. For independent
    answers, use :class:`PreparedGallery`.

    Args:
        query: ``(Q, D)`` features of any length, as an array or a tensor.
        gallery: ``(G, D)`` features.
        query_cameras: ``(Q,)`` numbers or strings. Give the cameras of both sides or neither.
        gallery_cameras: ``(G,)`` numbers or strings.
        k1: Graph edges of a query.
        k2: Propagation and filter width of a query.
        k3: Filter expansion of a query.
        k4: Graph edges of a gallery item.
        k5: Propagation and filter width of a gallery item.
        k6: Filter expansion of a gallery item.
        lam: :math:`\lambda`, from 0 to 1.
        heterogeneous: False drops the graph term, and with it ``k1``, ``k4``, ``lam`` and
            ``symmetric``: :math:`\lambda = 1` (the paper's Table 6).
        homogeneous: False drops the filter, and with it ``k3`` and ``k6``: :math:`VB = I`.
        symmetric: False uses :math:`A` in place of :math:`A + A^\top`.

    Returns:
        ``(Q, G)`` float32 distances, smaller is closer: a tensor on the device of ``query`` if
        that is a tensor, and a NumPy array if not.

    Raises:
        MemoryError: If the result would not fit in memory. Use :func:`hhcr_topk` then.

    Example:
        >>> from vireid.rerank import hhcr
        >>> hhcr([[1.0, 0.1], [0.1, 1.0]], [[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]]).argmin(axis=1)
        array([2, 0])
    """
    settings = _settings(
        query_cameras,
        gallery_cameras,
        k1,
        k2,
        k3,
        k4,
        k5,
        k6,
        lam,
        heterogeneous,
        homogeneous,
        symmetric,
    )
    return _Queries(query, query_cameras, settings).trial(gallery, gallery_cameras).distances


def hhcr_topk(
    query: Array,
    gallery: Array,
    k: int,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    **options: Unpack[Options],
) -> TopK:
    """The ``k`` smallest distances in each row of :func:`hhcr`, without the whole matrix.

    Args:
        query: ``(Q, D)`` features.
        gallery: ``(G, D)`` features.
        k: How many matches to return for each query; at most G are.
        query_cameras: ``(Q,)`` numbers or strings.
        gallery_cameras: ``(G,)`` numbers or strings.
        **options: The other keywords of :func:`hhcr`.

    Returns:
        ``(Q, k)`` distances and gallery indices, closest first.

    Example:
        >>> from vireid.rerank import hhcr_topk
        >>> hhcr_topk([[1.0, 0.1]], [[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]], 2).indices
        array([[2, 0]])
    """
    check_counts(k=k)
    queries = _Queries(query, query_cameras, _settings(query_cameras, gallery_cameras, **options))
    return best_of(queries.similarities(gallery, gallery_cameras)[0], int(k)).as_top_k(query)


def hhcr_trials(
    query: Array,
    galleries: Iterable[Array],
    *,
    query_cameras: Any = None,
    gallery_cameras: Iterable[Any] | None = None,
    **options: Unpack[Options],
) -> Iterator[HHCRTrial]:
    """:func:`hhcr` of the same queries against several galleries, and what it chose for each.

    The search among the queries, which is most of the work when galleries are small, runs once.

    Args:
        query: ``(Q, D)`` features.
        galleries: One ``(G, D)`` array for each trial. They may differ in length.
        query_cameras: ``(Q,)`` numbers or strings.
        gallery_cameras: One ``(G,)`` array for each gallery.
        **options: The other keywords of :func:`hhcr`.

    Returns:
        An iterator that computes one trial at a time.

    Example:
        >>> from vireid.rerank import hhcr_trials
        >>> galleries = [[[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]]]
        >>> [int(trial.distances.argmin()) for trial in hhcr_trials([[1.0, 0.1]], galleries)]
        [1, 0]
    """
    queries = _Queries(query, query_cameras, _settings(query_cameras, gallery_cameras, **options))
    if gallery_cameras is None:
        return map(queries.trial, galleries, repeat(None))
    return (queries.trial(*pair) for pair in _paired(galleries, list(gallery_cameras)))


def _paired(galleries: Iterable[Array], cameras: list[Any]) -> Iterator[tuple[Array, Any]]:
    count = 0
    for count, gallery in enumerate(galleries, 1):
        if count > len(cameras) or cameras[count - 1] is None:
            raise ValueError(f"gallery_cameras must hold one array per gallery; {count} has none")
        yield gallery, cameras[count - 1]
    if count < len(cameras):
        raise ValueError(
            f"gallery_cameras must hold one array per gallery, {count}, got {len(cameras)}"
        )


def _settings(
    query_cameras: Any,
    gallery_cameras: Any,
    k1: int | None = None,
    k2: int | None = None,
    k3: int | None = None,
    k4: int | None = None,
    k5: int | None = None,
    k6: int | None = None,
    lam: float = 0.3,
    heterogeneous: bool = True,
    homogeneous: bool = True,
    symmetric: bool = True,
) -> HHCRSettings:
    """The checked arguments, with 0 for each k that is still to be chosen."""
    ks = {"k1": k1, "k2": k2, "k3": k3, "k4": k4, "k5": k5, "k6": k6}
    switches = {"heterogeneous": heterogeneous, "homogeneous": homogeneous, "symmetric": symmetric}
    check_counts(**{name: k for name, k in ks.items() if k is not None})
    check_number("lam", lam, 0, 1)
    for name, switch in switches.items():
        check_choice(name, switch, (True, False))
    if not heterogeneous and lam not in (0.3, 1):
        raise ValueError(f"lam is 1 without the heterogeneous stage, so it cannot be {lam}")
    cameras = query_cameras is not None
    if cameras != (gallery_cameras is not None):
        given = "query_cameras" if cameras else "gallery_cameras"
        raise ValueError(
            f"give both query_cameras and gallery_cameras or neither; got {given} only"
        )
    fields: dict[str, Any] = {name: int(k or 0) for name, k in ks.items()}
    fields |= {name: bool(switch) for name, switch in switches.items()}
    return HHCRSettings(
        **fields,
        lam=float(lam) if heterogeneous else 1.0,
        cameras=cameras,
        adapted=cameras or None in ks.values(),
    )


class _Queries:
    """The queries, keeping their own search for as long as it stays valid."""

    def __init__(self, query: Array, cameras: Any, settings: HHCRSettings) -> None:
        self.given, self.settings = query, settings
        features = unit_rows("query", query)
        ks = settings.k1, settings.k2, settings.k3, settings.k4, settings.k5, settings.k6
        depth = max(*ks, DEPTH if settings.adapted else 1)
        self.side = Side(features, camera_codes("query_cameras", cameras, features), depth)
        if settings.adapted:  # Taken now, before centring changes the features.
            self.groups = Groups.of(features, self.side.cameras)
            self.probes = features[sample(features)]
        self.offsets: Tensor | None = None

    def trial(self, gallery: Array, cameras: Any) -> HHCRTrial:
        items = as_matrix("gallery", gallery)
        check_result_fits(len(self.side), len(items), self.side.features.device)
        tiles, settings = self.similarities(gallery, cameras)
        return HHCRTrial(
            same_kind(distances(tiles, self.side.features, items), self.given), settings
        )

    def similarities(self, gallery: Array, cameras: Any) -> tuple[Iterator[Tile], HHCRSettings]:
        features = matching_rows("gallery", gallery, "query", self.side.features)
        side = Side(features, camera_codes("gallery_cameras", cameras, features), self.side.depth)
        if not self.settings.adapted:
            return defined(self.side, side, self.settings), self.settings
        groups = Groups.of(features, side.cameras)
        (query_centre, query_offsets), (gallery_centre, gallery_offsets) = choose_offsets(
            self.groups, self.probes, groups, features
        )
        self._centre(query_offsets)
        centre_(features, gallery_offsets, side.cameras)
        settings = replace(self.settings, centring=(query_centre, gallery_centre))
        return adapted(self.side, side, settings)

    def _centre(self, offsets: Tensor) -> None:
        if self.offsets is not None:
            if torch.equal(offsets, self.offsets):
                return
            self.side = replace(self.side, features=unit_rows("query", self.given))
        centre_(self.side.features, offsets, self.side.cameras)
        self.offsets = offsets
