"""HHCR's two stages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vireid.rerank._blocks import column_spans
from vireid.rerank._centring import normalize_
from vireid.rerank._graph import Matrix, Sparse
from vireid.rerank._result import blend
from vireid.rerank._search import Lists, Tile, merge, search_across
from vireid.rerank._settings import HHCRSettings
from vireid.rerank._side import Side


class View(NamedTuple):
    """One side's neighbours: on its own side, and on the other."""

    within: Lists
    across: Lists


def defined(query: Side, gallery: Side, settings: HHCRSettings) -> Iterator[Tile]:
    """The similarities of Eq. 19, with nothing added."""
    forward, backward, _ = search_across(
        query.features, gallery.features, query.depth, gallery.depth
    )
    views = View(query.exact_lists, forward), View(gallery.exact_lists, backward)
    links, spreads = pool_graphs(views, settings)
    both_ways = symmetrised(links, settings)
    filters = side_filters(views, settings)
    left, right = (
        filtered_graph((spread @ both_ways).with_unit_lengths(), steps)
        for spread, steps in zip(spreads, filters, strict=True)
    )
    if settings.homogeneous:
        left, right = left.with_unit_lengths(), right.with_unit_lengths()
    features = (
        normalize_(filter_(query.features.clone(), filters[0])),
        normalize_(filter_(gallery.features, filters[1])),
    )
    return blend(left @ right.T, features, settings.lam)


def pool_graphs(views: Sequence[View], settings: HHCRSettings) -> tuple[Sparse, list[Sparse]]:
    """A, and the query and gallery rows of P."""
    query, gallery = views
    offset = len(query.within.scores)
    total = offset + len(gallery.within.scores)
    links, spreads = [], []
    for queries, items, edges, width in (
        (query.within, query.across, settings.k1, settings.k2),
        (gallery.across, gallery.within, settings.k4, settings.k5),
    ):
        depth = max(edges, width)
        pool = merge(queries.first(depth), items.first(depth).shifted(offset), depth)
        links.append(Sparse.from_lists(pool.indices[:, :edges], total))
        spreads.append(_weighted(pool.first(width), total))
    return Sparse.stack(links), spreads


def symmetrised(links: Sparse, settings: HHCRSettings) -> Matrix:
    if not settings.symmetric:
        return links
    ends = links.rows, links.columns  # Listing each edge both ways spares sorting a transpose.
    return Sparse.from_entries(
        torch.cat(ends), torch.cat(ends[::-1]), links.values.repeat(2), links.shape
    )


def side_filters(views: Sequence[View], settings: HHCRSettings) -> list[list[Sparse]]:
    """For each side, the factors of its filter in the order in which they act: B, then V."""
    if not settings.homogeneous:
        return [[], []]
    query, gallery = views
    widths = (query.within, settings.k2, settings.k3), (gallery.within, settings.k5, settings.k6)
    if settings.adapted:
        return [averaging(lists, *ks) for lists, *ks in widths]
    return [
        [
            Sparse.from_lists(lists.indices[:, :width], len(lists.indices)),
            _weighted(lists.first(expansion), len(lists.indices)),
        ]
        for lists, width, expansion in widths
    ]


def averaging(lists: Lists, *widths: int) -> list[Sparse]:
    """A filter whose steps each take a similarity-weighted mean of the nearest items."""
    return [_weighted(lists.first(k), len(lists.indices)).with_unit_sums() for k in widths if k > 1]


def filtered_graph(graph: Matrix, steps: list[Sparse]) -> Matrix:
    for step in steps:
        graph = step @ graph
    return graph


def filter_(values: Tensor, steps: list[Sparse]) -> Tensor:
    """Apply a filter to the rows of ``values``, in place."""
    for span in column_spans(len(values), values.shape[1], values.device) if steps else ():
        block = values[:, span].contiguous()
        for step in steps:
            block = step.apply(block)
        values[:, span] = block
    return values


def _weighted(lists: Lists, width: int) -> Sparse:
    return Sparse.from_lists(lists.indices, width, lists.weights)
