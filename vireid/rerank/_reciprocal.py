"""k-reciprocal re-ranking."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vireid._arrays import Array, same_kind
from vireid._checks import check_choice
from vireid._cosine import dot, spans
from vireid.rerank._blocks import block_size, pair_dots, row_spans
from vireid.rerank._graph import Sparse
from vireid.rerank._inputs import check_counts, check_number, unit_pool
from vireid.rerank._result import distances
from vireid.rerank._search import Best, Tile, tiles_within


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
        query: ``(Q, D)`` features.
        gallery: ``(G, D)`` features.
        k1: Neighbours that may be reciprocal, besides the item itself.
        k2: Rows averaged, the item's own among them.
        lam: :math:`\lambda`, from 0 to 1.
        query_only: Draw every list from the queries alone, as MPANet does.

    Returns:
        ``(Q, G)`` float32 distances, of the same kind as ``query``.

    Example:
        >>> from vireid.rerank import k_reciprocal
        >>> k_reciprocal([[1.0, 0.1]], [[0.0, 1.0], [1.0, 0.0]], k1=1, k2=1).argmin(axis=1)
        array([1])
    """
    check_counts(k1=k1, k2=k2)
    check_number("lam", lam, 0, 1)
    check_choice("query_only", query_only, (True, False))
    pool, count = unit_pool(query, gallery)
    lists, farthest = _search(pool, count if query_only else len(pool), max(k1 + 1, k2))
    rows, columns = _expanded_sets(lists, k1)
    squared = 2 - 2 * pair_dots(pool, rows, pool, columns)
    weights = (-squared / farthest[rows]).exp()
    sets = Sparse.from_entries(rows, columns, weights, (len(pool), len(pool))).with_unit_sums()
    if k2 > 1:
        means = Sparse.from_lists(lists[:, :k2], len(pool)).with_unit_sums()
        sets = Sparse.stack(list(means.product_rows(sets)))
    queries, items = pool[:count], pool[count:]

    def similarities() -> Iterator[Tile]:
        for tile in _overlaps(sets[:count], sets[count:]):
            plain = dot(queries[tile.rows], items).sub_(1).mul_(2 / farthest[tile.rows, None])
            tile.values.div_(2 - tile.values).sub_(1).lerp_(plain, float(lam))
            yield tile

    return same_kind(distances(similarities(), queries, items, origin=0), query)


def _search(pool: Tensor, candidates: int, k: int) -> tuple[Tensor, Tensor]:
    """Lists drawn from the first ``candidates`` items, and each row's largest squared distance."""
    best, lowest = Best(k), pool.new_ones(len(pool))
    for rows, columns, values in tiles_within(pool):
        lowest[rows] = lowest[rows].minimum(values.amin(dim=1))
        if columns.start < candidates:
            best.add(Tile(rows, columns, values[:, : candidates - columns.start]))
    return best.lists().indices, (2 - 2 * lowest).clamp_min(1e-6)


def _reciprocal(lists: Tensor) -> Tensor:
    """``lists``, with -1 for each neighbour that does not list its item in return."""
    items = torch.arange(len(lists), device=lists.device)[:, None]
    edges = (items * len(lists) + lists.sort(dim=1).values).flatten()
    returns = lists * len(lists) + items
    places = torch.searchsorted(edges, returns).clamp_max(len(edges) - 1)
    return lists.where(edges[places] == returns, -1)


def _expanded_sets(lists: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The pairs (i, j) with j reciprocal to i, or in a half-size set that mostly is."""
    full, half = _reciprocal(lists[:, : k + 1]), _reciprocal(lists[:, : round(k / 2) + 1])
    keys = []
    for span in row_spans(len(full), full.shape[1] * half.shape[1], full.device):
        own = full[span].sort(dim=1).values
        offered = half[own].masked_fill_(own[:, :, None] < 0, -1)
        places = torch.searchsorted(own, offered.flatten(1)).clamp_max(own.shape[1] - 1)
        known = (own.gather(1, places).view_as(offered) == offered) & (offered >= 0)
        accepted = 3 * known.sum(dim=2) > 2 * (offered >= 0).sum(dim=2)
        added = offered.where(accepted[:, :, None] & ~known, -1)
        members = torch.cat([own, added.flatten(1)], dim=1)
        rows, places = (members >= 0).nonzero(as_tuple=True)
        keys.append(((rows + span.start) * len(full) + members[rows, places]).unique())
    pairs = torch.cat(keys)
    return pairs // len(full), pairs % len(full)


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
