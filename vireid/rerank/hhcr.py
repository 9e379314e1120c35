"""Heterogeneous and homogeneous consistency re-ranking (HHCR): the calls that users make."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from vireid._utils import check_count
from vireid._utils.arrays import Array, as_matrix, same_kind, unit_rows
from vireid._utils.memory import check_fits
from vireid.rerank._arguments import HHCRSettings, check_result_fits, matching_rows, shows_settings
from vireid.rerank.adaptive import Adaptive
from vireid.rerank.graph import as_distances
from vireid.rerank.graph.search import TopK, best_of
from vireid.rerank.published import Published


class HHCRTrial(NamedTuple):
    """One gallery's ``(Q, G)`` ``distances``, and the ``settings`` that were given or chosen."""

    distances: Any
    settings: HHCRSettings


@shows_settings
def hhcr(
    query: Array,
    gallery: Array,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    **options: Any,
) -> Any:
    """Re-rank with heterogeneous and homogeneous consistency.

    **The default is this library's own method**, so do not report its scores as the paper's.
    :func:`hhcr_published` runs the paper's equations. :doc:`/reranking` gives both.

    Both are transductive: a query's row depends on the other queries. For independent answers, use
    :class:`PreparedGallery`. If the result would not fit in memory, use :func:`hhcr_topk`.

    Args:
        query: ``(Q, D)`` features of any length, as an array or a tensor.
        gallery: ``(G, D)`` features.
        query_cameras: ``(Q,)`` numbers or strings, for the default method. Give the cameras of
            both sets or neither.
        gallery_cameras: ``(G,)`` labels of the same kind. Equal labels mean the same camera.
        **options: The other keywords, which :class:`HHCRSettings` describes.

    Returns:
        ``(Q, G)`` float32 distances, smaller is closer. A tensor on the device of ``query``
        if that is a tensor, and a NumPy array if not.

    Example:
        >>> query, gallery = [[1.0, 0.1], [0.1, 1.0]], [[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]]
        >>> hhcr(query, gallery).argmin(axis=1)
        array([2, 0])
    """
    cameras = None if gallery_cameras is None else [gallery_cameras]
    options |= {"query_cameras": query_cameras, "gallery_cameras": cameras}
    return next(hhcr_trials(query, [gallery], **options)).distances


@partial(shows_settings, published=True)
def hhcr_published(query: Array, gallery: Array, **options: Any) -> Any:
    """The paper's equations (arXiv:2603.16165) alone: :func:`hhcr` with ``published=True``.

    :class:`HHCRSettings` describes the keywords. A k that is left out is chosen from the features.

    >>> hhcr_published([[1.0, 0.1]], [[0.0, 1.0], [1.0, 0.0]], k1=2, k2=1).shape
    (1, 2)
    """
    return hhcr(query, gallery, published=True, **options)


@shows_settings
def hhcr_topk(
    query: Array,
    gallery: Array,
    k: int,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    **options: Any,
) -> TopK:
    """The ``k`` smallest distances in each row of :func:`hhcr`, without the whole matrix.

    It takes the same cameras and options. At most G matches are returned.

    Example:
        >>> hhcr_topk([[1.0, 0.1]], [[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]], 2).indices
        array([[2, 0]])
    """
    check_count("k", k)
    method = _method(query, query_cameras, gallery_cameras, HHCRSettings(**options))
    items = matching_rows("gallery", gallery, "query", method.query)
    check_fits(f"the top {k:,}", 24 * len(method.query) * min(k, len(items)), items.device)
    return best_of(method.similarities(items, gallery_cameras)[0], int(k)).as_top_k(query)


@shows_settings
def hhcr_trials(
    query: Array,
    galleries: Iterable[Array],
    *,
    query_cameras: Any = None,
    gallery_cameras: Iterable[Any] | None = None,
    **options: Any,
) -> Iterator[HHCRTrial]:
    """:func:`hhcr` of the same queries against several galleries, and what it chose for each.

    Where the galleries are small, most of the work is the search among the queries. It runs once.
    ``galleries`` and ``gallery_cameras`` hold one array for each trial, of any length. The options
    are those of :func:`hhcr`. The result is an iterator that computes one trial at a time.

    Example:
        >>> galleries = [[[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]]]
        >>> [int(trial.distances.argmin()) for trial in hhcr_trials([[1.0, 0.1]], galleries)]
        [1, 0]
    """
    method = _method(query, query_cameras, gallery_cameras, HHCRSettings(**options))

    def trial(gallery: Array, cameras: Any = None) -> HHCRTrial:
        check_result_fits(method.query, len(as_matrix("gallery", gallery)))
        items = matching_rows("gallery", gallery, "query", method.query)
        tiles, settings = method.similarities(items, cameras)
        return HHCRTrial(same_kind(as_distances(tiles, method.query, items), query), settings)

    if gallery_cameras is None:
        return map(trial, galleries)
    galleries, cameras = list(galleries), [one for one in gallery_cameras if one is not None]
    if len(cameras) != len(galleries):
        raise ValueError(
            f"gallery_cameras must hold one array per gallery, {len(galleries)}, got {len(cameras)}"
        )
    return map(trial, galleries, cameras)


def _method(query: Array, cameras: Any, gallery_cameras: Any, settings: HHCRSettings) -> Any:
    """The method that the settings select, ready with the checked queries."""
    if (cameras is None) != (gallery_cameras is None):
        given = "gallery_cameras" if cameras is None else "query_cameras"
        raise ValueError(f"give both query_cameras and gallery_cameras or neither; got {given}")
    if settings.published and cameras is not None:
        raise ValueError(
            "the paper's method, which published=True or the six k select, cannot use cameras; "
            "leave out the cameras, or else those options"
        )
    rows = unit_rows("query", query)
    return Published(rows, settings) if settings.published else Adaptive(rows, cameras, settings)
