"""k-reciprocal re-ranking, and its camera-aware form."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vireid._utils import check_choice, check_number
from vireid._utils.arrays import Array, same_kind
from vireid._utils.memory import block_size, row_spans, spans
from vireid._utils.precision import dot
from vireid.rerank._arguments import check_counts, pool_cameras, unit_pool
from vireid.rerank.graph import as_distances
from vireid.rerank.graph.search import Best, Tile, return_ranks, tiles_within
from vireid.rerank.graph.sparse import Sparse, pair_dots, pattern


def k_reciprocal(
    query: Array,
    gallery: Array,
    *,
    k1: int = 20,
    k2: int = 6,
    lam: float = 0.3,
    query_only: bool = False,
) -> Any:
    r"""Re-rank by the Jaccard distance of k-reciprocal neighbours (Zhong et al., 2017).

    :math:`d_{ij}` is the squared distance over the largest in its row. :math:`V_i` spreads weights
    :math:`e^{-d_{ij}}`, which sum to 1, over the expanded reciprocal set of :math:`i`, and is then
    averaged over the ``k2`` nearest items. With :math:`m = \sum_j \min(V_{qj}, V_{gj})`,

    .. math:: (1 - \lambda) \left(1 - \frac{m}{2 - m}\right) + \lambda d_{qg}.

    Args:
        k1: Neighbours that may be reciprocal, besides the item itself.
        k2: Rows averaged, the item's own among them.
        lam: :math:`\lambda`, from 0 to 1.
        query_only: Draw every list from the queries alone, as MPANet does.

    Example:
        >>> k_reciprocal([[1.0, 0.1]], [[0.0, 1.0], [1.0, 0.0]], k1=1, k2=1).argmin(axis=1)
        array([1])
    """
    check_counts(k1=k1, k2=k2)
    check_number("lam", lam, 0, 1)
    check_choice("query_only", query_only, (True, False))
    pool, count = unit_pool(query, gallery)
    candidates = count if query_only else len(pool)
    best, lowest = Best(max(k1 + 1, k2)), pool.new_ones(len(pool))
    for tile in tiles_within(pool):
        lowest[tile.rows].clamp_max_(tile.values.amin(dim=1))
        if tile.columns.start < candidates:
            best.add(tile._replace(values=tile.values[:, : candidates - tile.columns.start]))
    lists = best.lists().indices
    sets = _expanded_sets(lists, k1)
    averaged = lists[:, :k2] if k2 > 1 else None
    return same_kind(_jaccard(pool, count, sets, averaged, lowest, 1, float(lam)), query)


def ca_jaccard(
    query: Array,
    gallery: Array,
    *,
    query_cameras: Any,
    gallery_cameras: Any,
    k1_intra: int = 5,
    k1_inter: int = 20,
    k2_intra: int = 3,
    k2_inter: int = 3,
    lam: float = 0.3,
) -> Any:
    r"""Re-rank by the camera-aware Jaccard distance (Chen et al., 2024).

    Each item has two rankings: its own camera's items first ("intra"), and the other cameras'
    first ("inter"). This is :func:`k_reciprocal` on the union of its reciprocal sets in the two,
    with no expansion, averaged over the first ``k2`` of both. As in the authors' test script,
    :math:`d` is squared once more.

    Args:
        k1_intra: The first ``k1_intra + 1`` of the intra ranking may be reciprocal.
        k1_inter: Likewise for the inter ranking.
        k2_intra: Rows averaged from the intra ranking, the item's own among them.
        k2_inter: Rows averaged from the inter ranking.
        lam: :math:`\lambda`, from 0 to 1.

    Example:
        >>> query, gallery = [[1.0, 0.1], [0.1, 1.0]], [[0.0, 1.0], [1.0, 0.0]]
        >>> ca_jaccard(query, gallery, query_cameras=[3, 6], gallery_cameras=[1, 1]).argmin(axis=1)
        array([1, 0])
    """
    check_counts(k1_intra=k1_intra, k1_inter=k1_inter, k2_intra=k2_intra, k2_inter=k2_inter)
    check_number("lam", lam, 0, 1)
    pool, count = unit_pool(query, gallery)
    cameras = pool_cameras(query_cameras, gallery_cameras, pool[:count], pool[count:])
    searches = Best(max(k1_intra + 1, k2_intra)), Best(max(k1_inter + 1, k2_inter))
    lowest = pool.new_ones(len(pool))
    for tile in tiles_within(pool):
        lowest[tile.rows].clamp_max_(tile.values.amin(dim=1))
        same = cameras[tile.rows, None] == cameras[tile.columns]
        # Shifted below -1, these rank after every cosine, with the item itself first among them.
        later = tile.values.clamp_max(2) - 4
        searches[0].add(tile._replace(values=tile.values.where(same, later)))
        searches[1].add(tile._replace(values=later.where(same, tile.values)))
    intra, inter = (search.lists().indices for search in searches)
    members = [_reciprocal(intra[:, : k1_intra + 1]), _reciprocal(inter[:, : k1_inter + 1])]
    sets = _pairs(torch.cat(members, dim=1))
    averaged = torch.cat([intra[:, :k2_intra], inter[:, :k2_inter]], dim=1)
    return same_kind(_jaccard(pool, count, sets, averaged, lowest, 2, float(lam)), query)


def _jaccard(
    pool: Tensor,
    count: int,
    pairs: tuple[Tensor, Tensor],
    averaged: Tensor | None,
    lowest: Tensor,
    power: int,
    lam: float,
) -> Tensor:
    """The distances for sets given as ``pairs``, each averaged over its row of ``averaged``.

    ``lowest`` holds each item's lowest cosine in the pool.
    """
    farthest = (2 - 2 * lowest).clamp_min(1e-6)  # As a squared distance.
    sets = Sparse.from_entries(*pairs, pool.new_zeros(len(pairs[0])), (len(pool), len(pool)))
    squared = 2 - 2 * pair_dots(pattern(sets), pool)
    weights = (squared / farthest[sets.rows]).pow(power).neg().exp()
    sets = sets.with_values(weights).with_unit_sums()
    if averaged is not None:
        means = Sparse.from_lists(averaged, len(pool)).with_unit_sums()
        sets = Sparse.stack(list(means.product_rows(sets)))
    queries, items = pool[:count], pool[count:]

    def similarities() -> Iterator[Tile]:
        for tile in _overlaps(sets[:count], sets[count:]):
            plain = dot(queries[tile.rows], items).sub_(1).mul_(-2 / farthest[tile.rows, None])
            tile.values.div_(2 - tile.values).sub_(1).lerp_(plain.pow_(power).neg_(), lam)
            yield tile

    return as_distances(similarities(), queries, items, origin=0).clamp_min_(0)


def _reciprocal(lists: Tensor) -> Tensor:
    """``lists``, with -1 for each neighbour that does not list its item in return."""
    return lists.where(return_ranks(lists) < lists.shape[1], -1)


def _pairs(members: Tensor, first_row: int = 0) -> tuple[Tensor, Tensor]:
    """The row and the value of each entry that is not -1."""
    rows, places = (members >= 0).nonzero(as_tuple=True)
    return rows + first_row, members[rows, places]


def _expanded_sets(lists: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The pairs (i, j) with j reciprocal to i, or in a half-size set that mostly is."""
    full, half = _reciprocal(lists[:, : k + 1]), _reciprocal(lists[:, : round(k / 2) + 1])
    pairs = []
    for span in row_spans(len(full), full.shape[1] * half.shape[1], full.device):
        own = full[span].sort(dim=1).values
        offered = half[own].masked_fill_(own[:, :, None] < 0, -1)
        places = torch.searchsorted(own, offered.flatten(1)).clamp_max(own.shape[1] - 1)
        known = (own.gather(1, places).view_as(offered) == offered) & (offered >= 0)
        accepted = 3 * known.sum(dim=2) > 2 * (offered >= 0).sum(dim=2)
        added = offered.where(accepted[:, :, None] & ~known, -1)
        pairs.append(_pairs(torch.cat([own, added.flatten(1)], dim=1), span.start))
    rows, columns = map(torch.cat, zip(*pairs, strict=True))
    return rows, columns


def _overlaps(queries: Sparse, items: Sparse) -> Iterator[Tile]:
    """The sum of the element-wise minimum of every pair of rows."""
    width = items.shape[0]
    for block in spans(queries.shape[0], block_size(queries.device) // (4 * width)):
        part = queries[block]
        overlap = part.values.new_zeros(part.shape[0], width)
        for span in part.term_spans(items.T):
            rows, columns, left, right = part[span].terms(items.T)
            overlap[span].view(-1).index_add_(0, rows * width + columns, left.minimum(right))
        yield Tile(block, slice(0, width), overlap)
