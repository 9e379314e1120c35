"""GNN re-ranking, GCR, ECN, AIM and alpha query expansion."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vireid._utils import check_number
from vireid._utils.arrays import Array, as_matrix, normalize_, same_kind
from vireid.rerank._arguments import check_counts, pool_cameras, unit_pair, unit_pool
from vireid.rerank.graph import as_distances, blend, graph_tiles, tile_cosines
from vireid.rerank.graph.search import (
    Best,
    Lists,
    Tile,
    best_of,
    search_within,
    tiles_across,
    tiles_within,
)
from vireid.rerank.graph.sparse import Matrix, Sparse


def gnn(query: Array, gallery: Array, *, k1: int = 26, k2: int = 7, lam: float = 0.3) -> Any:
    r"""Re-rank by message passing on the neighbour graph (Zhang et al., 2020).

    :math:`A` links each item to its top ``k1`` and :math:`P` holds the squared similarities of its
    top ``k2``. Twice, :math:`A \leftarrow P (A + A^\top)` with rows scaled to unit length. Then

    .. math:: d = 1 - (1 - \lambda) A_q A_g^\top - \lambda s.

    As in the original, ``k2=1`` skips both rounds, scaling included.

    Args:
        k1: Graph edges of an item, its own among them.
        k2: Rows summed, the item's own among them.
        lam: :math:`\lambda`, from 0 to 1.

    Example:
        >>> gnn([[1.0, 0.1]], [[0.0, 1.0], [1.0, 0.0]], k1=2, k2=2).argmin(axis=1)
        array([1])
    """
    check_counts(k1=k1, k2=k2)
    check_number("lam", lam, 0, 1)
    pool, count = unit_pool(query, gallery)
    links, spread = _message_graphs(pool, k1, k2)
    graph: Matrix = links
    for _ in range(2 if k2 > 1 else 0):
        graph = (spread @ (graph + graph.T)).with_unit_lengths()
    sides = pool[:count], pool[count:]
    return same_kind(as_distances(blend(_across(graph, count), sides, float(lam)), *sides), query)


def camera_gnn(
    query: Array,
    gallery: Array,
    *,
    query_cameras: Any,
    gallery_cameras: Any,
    k1: int = 28,
    k2: int = 7,
    same_camera_weight: float = 0.5,
) -> Any:
    r"""GNN re-ranking that trusts edges between cameras more (from CEIL).

    An edge of :math:`A` weighs :math:`a` within a camera and :math:`1/a` between cameras. Three
    times, the rows of :math:`A + A^\top` are scaled to sum to 1 and multiplied by the :math:`P` of
    :func:`gnn`. Then

    .. math:: d = -A_q A_g^\top.

    Unconnected pairs tie at 0. The defaults are CEIL's for SYSU-MM01. It uses (21, 10, 0.4) on
    RegDB and (19, 5, 0.7) on LLCM.

    Args:
        k1: Graph edges of an item, its own among them.
        k2: Rows summed, the item's own among them.
        same_camera_weight: :math:`a`.

    Example:
        >>> query, gallery = [[1.0, 0.1], [0.1, 1.0]], [[0.0, 1.0], [1.0, 0.0]]
        >>> cameras = {"query_cameras": [3, 6], "gallery_cameras": [1, 1]}
        >>> camera_gnn(query, gallery, **cameras, k1=2, k2=2).argmin(axis=1)
        array([1, 0])
    """
    check_counts(k1=k1, k2=k2)
    check_number("same_camera_weight", same_camera_weight, 1e-6, 1e6)
    pool, count = unit_pool(query, gallery)
    sides = pool[:count], pool[count:]
    cameras = pool_cameras(query_cameras, gallery_cameras, *sides)
    links, spread = _message_graphs(pool, k1, k2)
    same, weight = cameras[links.rows] == cameras[links.columns], float(same_camera_weight)
    graph: Matrix = links.with_values((links.values / weight).masked_fill_(same, weight))
    for _ in range(3):
        graph = spread @ (graph + graph.T).with_unit_sums()
    return same_kind(as_distances(graph_tiles(_across(graph, count)), *sides, origin=0), query)


def gcr(
    query: Array,
    gallery: Array,
    *,
    query_cameras: Any,
    gallery_cameras: Any,
    k1: int = 15,
    k2: int = 3,
    beta: float = 0.2,
    alpha: float = 0.3,
    rounds: int = 3,
) -> Any:
    r"""Graph convolution re-ranking (Zhang et al., 2022), without its step for video.

    :math:`W` holds :math:`e^{s / \beta}` for each item's top ``k1``, and :math:`C` for its top
    ``k2`` among itself and the items of other cameras. Each entry of both is divided by the square
    roots of its row sum and its column sum. In each round,

    .. math:: X \leftarrow (1 - \alpha) W X + \alpha C X,

    with rows scaled to unit length. The result is the cosine distance of the last features.

    Args:
        k1: Neighbours from any camera, the item itself among them.
        k2: Neighbours from other cameras, the item itself among them.
        beta: :math:`\beta`, at least 0.03.
        alpha: :math:`\alpha`, from 0 to 1.
        rounds: How often to search and average.

    Example:
        >>> query, gallery = [[1.0, 0.1], [0.1, 1.0]], [[0.0, 1.0], [1.0, 0.0]]
        >>> gcr(query, gallery, query_cameras=[3, 6], gallery_cameras=[1, 1]).argmin(axis=1)
        array([1, 0])
    """
    check_counts(k1=k1, k2=k2, rounds=rounds)
    check_number("beta", beta, 0.03, torch.inf)  # Below that, weights leave float32's range.
    check_number("alpha", alpha, 0, 1)
    pool, count = unit_pool(query, gallery)
    cameras = pool_cameras(query_cameras, gallery_cameras, pool[:count], pool[count:])

    def graph(lists: Lists, share: float) -> Sparse:
        # The item itself scores infinity, and a candidate that does not exist minus infinity.
        weights = (lists.scores.clamp_max(1) / float(beta)).exp()
        sums = pool.new_zeros(len(pool)).index_add_(0, lists.indices.flatten(), weights.flatten())
        weights = weights * weights.sum(dim=1, keepdim=True).rsqrt() * sums.rsqrt()[lists.indices]
        return Sparse.from_lists(lists.indices, len(pool), share * weights)

    for _ in range(rounds):
        anywhere, elsewhere = Best(k1), Best(k2)
        for tile in tiles_within(pool):
            anywhere.add(tile)
            hidden = (cameras[tile.rows, None] == cameras[tile.columns]) & tile.values.isfinite()
            elsewhere.add(tile._replace(values=tile.values.masked_fill(hidden, -torch.inf)))
        both = graph(anywhere.lists(), 1 - float(alpha)) + graph(elsewhere.lists(), float(alpha))
        pool = normalize_(both.apply(pool))
    sides = pool[:count], pool[count:]
    return same_kind(as_distances(tiles_across(*sides), *sides), query)


def ecn(query: Array, gallery: Array, *, k: int = 25, t: int = 3, u: int = 8) -> Any:
    r"""Re-rank by the expanded cross neighbourhood distance (Sarfraz et al., 2018).

    :math:`W_{ij}` is ``k`` minus the position of :math:`j` in the list of :math:`i`, or 0, and
    :math:`r = -W W^\top`. :math:`E(i)` holds the ``t`` neighbours of :math:`i` and the ``u``
    neighbours of each, :math:`M` items with repeats.

    .. math:: d = \frac{1}{2M} \Big(\sum_{n \in E(q)} r_{ng} + \sum_{n \in E(g)} r_{nq}\Big),

    or the cosine distance where that is zero.

    Args:
        k: Length of the lists compared, the item itself included.
        t: First-hop neighbours, besides the item itself.
        u: Second-hop neighbours of each; the paper's q.

    Example:
        >>> query, gallery = [[1.0, 0.1], [0.1, 1.0]], [[0.0, 1.0], [1.0, 0.0]]
        >>> ecn(query, gallery, k=2, t=1, u=1).argmin(axis=1)
        array([1, 0])
    """
    check_counts(k=k, t=t, u=u)
    pool, count = unit_pool(query, gallery)
    lists = search_within(pool, max(k, t + 1, u + 1)).indices
    weights = k - torch.arange(min(k, len(pool)), dtype=torch.float32, device=pool.device)
    ranks = Sparse.from_lists(lists[:, :k], len(pool), weights.expand(len(pool), -1))
    first, second = (Sparse.from_lists(lists[:, 1 : hop + 1], len(pool)) for hop in (t, u))
    expanded = (first + first @ second).with_unit_sums() @ ranks
    halves = expanded[:count] @ ranks[count:].T + ranks[:count] @ expanded[count:].T
    sides = pool[:count], pool[count:]

    def similarity(tile: Tile) -> Tile:
        plain = tile_cosines(tile, *sides).sub_(1)
        return tile._replace(values=plain.where(tile.values == 0, tile.values / 2))

    return same_kind(as_distances(map(similarity, graph_tiles(halves)), *sides, origin=0), query)


def aim(query: Array, gallery: Array, *, k1: int = 8, k2: int = 2) -> Any:
    r"""Re-rank by affinity inference (Fang et al., 2023). Queries do not affect one another.

    :math:`U` and :math:`B` hold each query's and each gallery item's ``k1`` highest similarities
    to the gallery, and any that tie with the last. A row of :math:`B` is averaged over the item's
    ``k2`` nearest. With all rows scaled to unit length,

    .. math:: d = -U B^\top - s.

    The defaults are the authors' for RegDB. On SYSU-MM01 they use (4, 1) for all-search, (2, 2)
    indoors and (20, 6) for multi-shot.

    Args:
        k1: Similarities kept, a gallery item's own among them.
        k2: Rows averaged, the item's own among them; at most ``k1`` are.

    Example:
        >>> aim([[1.0, 0.1]], [[0.0, 1.0], [1.0, 0.0]]).argmin(axis=1)
        array([1])
    """
    check_counts(k1=k1, k2=k2)
    queries, items = unit_pair(query, gallery)
    within = _including_ties(partial(search_within, items), k1)
    across = _including_ties(lambda depth: best_of(tiles_across(queries, items), depth), k1)
    votes = Sparse.from_lists(across.indices, len(items), across.scores)
    affinities = Sparse.from_lists(within.indices, len(items), within.scores)
    means = Sparse.from_lists(within.indices[:, : min(k1, k2)], len(items))
    graph = votes.with_unit_lengths() @ (means @ affinities).with_unit_lengths().T
    result = as_distances(blend(graph, (queries, items), 0.5), queries, items, origin=0)
    return same_kind(result.mul_(2), query)


def alpha_qe(query: Array, gallery: Array, *, k: int = 5, alpha: float = 3.0) -> Any:
    r"""Alpha query expansion (Radenović et al., 2018) of both sides, over the whole pool.

    .. math:: y_i = \sum_{j \in T_k(i)} s_{ij}^\alpha f_j, \qquad d = 1 - \cos(y_q, y_g).

    As in FastReID, :math:`f` holds the features as given, so their lengths count. A negative
    similarity weighs 0 if :math:`\alpha` is fractional, where the original gives NaN.

    Args:
        k: Features summed, the item's own among them.
        alpha: :math:`\alpha`, at least 0.

    Example:
        >>> alpha_qe([[1.0, 0.1]], [[0.0, 1.0], [1.0, 0.0]]).argmin(axis=1)
        array([1])
    """
    check_counts(k=k)
    check_number("alpha", alpha, 0, torch.inf)
    pool, count = unit_pool(query, gallery)
    lists = search_within(pool, k)
    given = [as_matrix("features", side).double().to(pool.device) for side in (query, gallery)]
    lengths = torch.cat([torch.linalg.vector_norm(side, dim=1) for side in given])[lists.indices]
    weights = lists.scores.clamp_max(1).pow(float(alpha)).nan_to_num(0)
    weights *= (lengths / lengths.amax(dim=1, keepdim=True)).float()
    expanded = normalize_(Sparse.from_lists(lists.indices, len(pool), weights).apply(pool))
    sides = expanded[:count], expanded[count:]
    return same_kind(as_distances(tiles_across(*sides), *sides), query)


def _message_graphs(pool: Tensor, k1: int, k2: int) -> tuple[Sparse, Sparse]:
    scores, indices = search_within(pool, max(k1, k2))
    squares = scores[:, :k2].clamp_max(1).square()
    links = Sparse.from_lists(indices[:, :k1], len(pool))
    return links, Sparse.from_lists(indices[:, :k2], len(pool), squares)


def _across(graph: Matrix, count: int) -> Matrix:
    """The products of the first ``count`` rows with the rest."""
    return graph[:count] @ graph[count:].T


def _including_ties(search: Callable[[int], Lists], k: int) -> Lists:
    """The best ``k`` of each list and all that tie with the last; further entries score 0."""
    depth = k + 4
    while True:
        scores, indices = search(depth)
        scores = scores.clamp_max(1)
        # Duplicates of an item tie with it, although rounding leaves their cosine short of 1.
        kept = scores >= scores[:, :k][:, -1:].clamp_max(1 - 1e-6)
        if scores.shape[1] < depth or not kept[:, -1].any():
            width = int(kept.sum(dim=1).max())
            return Lists(scores * kept, indices).first(width)
        depth *= 4
