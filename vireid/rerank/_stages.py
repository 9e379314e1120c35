"""HHCR's two stages, as defined and as adapted to the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vireid.rerank._centring import normalize_
from vireid.rerank._graph import Matrix, Sparse
from vireid.rerank._nuisance import MOST_DIRECTIONS, Nuisance, fit_nuisance, rescore
from vireid.rerank._result import blend
from vireid.rerank._search import Lists, Tile, merge, search_across, search_within
from vireid.rerank._settings import HHCRSettings
from vireid.rerank._sizes import Drop, find_drop, identity_size, sample

CROSS_CAMERA_WEIGHT = 3.0
HUB_PENALTY = 0.6
GAP_CLOSED = 0.3
ROUNDS = 2
EA, EB, EC, FR, IDR = 0.85, 0.6, 0.4, 0.5, 3
# Beyond this many columns, measuring the rows of an unevaluated graph exactly is too slow.
EXACT_LENGTH_LIMIT = 2**15
SKETCH_WIDTH = 2**12


@dataclass(frozen=True, eq=False)
class Side:
    """The queries or the gallery, with all that does not depend on the other side."""

    features: Tensor
    cameras: Tensor
    depth: int

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def lists(self) -> Lists:
        return search_within(self.features, self.depth)

    @cached_property
    def probes(self) -> Tensor:
        return self.features[sample(self.features, 128)]

    @cached_property
    def drop(self) -> Drop:
        return find_drop(self.lists.scores, self.probes, self.probes, len(self), own=1)

    @cached_property
    def filter_lists(self) -> Lists:
        """The side's own lists, with hubs marked down."""
        return _without_hubs(self.lists, _closeness(self.lists, self.drop.rank, own=1))


class View(NamedTuple):
    """One side's neighbours: on its own side, and on the other."""

    within: Lists
    across: Lists


def defined(query: Side, gallery: Side, settings: HHCRSettings) -> Iterator[Tile]:
    """The similarities of Eq. 19, with nothing added."""
    forward, backward = search_across(query.features, gallery.features, query.depth)
    views = View(query.lists, forward), View(gallery.lists, backward)
    links, spreads = _pool_graphs(*views, settings)
    links = _symmetrised(links, settings)
    graphs, features = [], []
    for side, spread, steps in zip(
        (query, gallery), spreads, _filters(*views, settings), strict=True
    ):
        graph, filtered = _filtered((spread @ links).with_unit_lengths(), side.features, steps)
        graphs.append(graph.with_unit_lengths() if steps else graph)
        features.append(normalize_(filtered))
    return blend(graphs[0] @ graphs[1].T, features[0], features[1], settings.lam)


def adapted(
    query: Side, gallery: Side, settings: HHCRSettings
) -> tuple[Iterator[Tile], HHCRSettings]:
    """The same two stages on corrected lists, with every k of 0 chosen from the data."""
    forward, backward = search_across(query.features, gallery.features, query.depth)
    query_size, gallery_size = (
        identity_size(side.drop, find_drop(into.scores, other.probes, side.probes, len(side), 0))
        for side, other, into in ((query, gallery, backward), (gallery, query, forward))
    )
    nuisance, forward, backward = _refine(
        query, gallery, forward, backward, query_size, gallery_size
    )
    settings = replace(
        _choose_k(settings, query_size, gallery_size),
        images_per_identity=(round(query_size, 1), round(gallery_size, 1)),
        damped_directions=len(nuisance.directions) if nuisance else 0,
    )
    closeness = _closeness(forward, gallery_size), _closeness(backward, query_size)
    views = (
        _view(query, _without_hubs(forward, closeness[1]), closeness[0]),
        _view(gallery, _without_hubs(backward, closeness[0]), closeness[1]),
    )
    links, spreads = _pool_graphs(*views, settings)
    cameras = torch.cat([query.cameras, -1 - gallery.cameras])
    crossing = cameras[links.rows] != cameras[links.columns]
    links = links.with_values(links.values.masked_fill(crossing, CROSS_CAMERA_WEIGHT))
    unit_links = _symmetrised(links, settings).with_unit_lengths()
    (query_graph, query_features), (gallery_graph, gallery_features) = (
        _filtered(spread.with_unit_sums() @ unit_links, side.features, steps)
        for side, spread, steps in zip(
            (query, gallery), spreads, _filters(*views, settings), strict=True
        )
    )
    # A query's length scales its whole row, so only the gallery's lengths are worth their cost.
    if nuisance:
        nuisance.damp_(normalize_(nuisance.damp_(gallery_features, 1)), 1)
    else:
        normalize_(gallery_features)
    graph = query_graph @ _with_near_unit_lengths(gallery_graph).T
    return blend(graph, query_features, gallery_features, settings.lam), settings


def _choose_k(settings: HHCRSettings, query_size: float, gallery_size: float) -> HHCRSettings:
    k2 = settings.k2 or math.ceil(0.7 * query_size)
    k5 = settings.k5 or math.ceil(0.7 * gallery_size)
    edges = round(query_size + gallery_size)
    return replace(
        settings,
        k1=settings.k1 or edges,
        k2=k2,
        k3=settings.k3 or math.ceil(0.3 * k2),
        k4=settings.k4 or edges,
        k5=k5,
        k6=settings.k6 or math.ceil(0.3 * k5),
    )


def _refine(
    query: Side,
    gallery: Side,
    forward: Lists,
    backward: Lists,
    query_size: float,
    gallery_size: float,
) -> tuple[Nuisance | None, Lists, Lists]:
    """Learn the nuisance from the likely matches, and rank the cross lists again without it."""
    if len(query) < len(gallery):  # The smaller side is the likelier to have its matches.
        nuisance, backward, forward = _refine(
            gallery, query, backward, forward, gallery_size, query_size
        )
        return nuisance, forward, backward
    identities = len(gallery) / gallery_size
    count = int(min(MOST_DIRECTIONS, gallery.features.shape[1] / 4, identities / 3))
    if count < 1 or max(query_size, gallery_size) < 1.5:
        return None, forward, backward
    lists = backward
    for _ in range(ROUNDS):
        matches = lists.indices[:, : math.ceil(0.7 * query_size)]
        nuisance = fit_nuisance(gallery.features, query.features, matches, count)
        query_lost, gallery_lost = nuisance.lost(query.features), nuisance.lost(gallery.features)
        lists = backward.reordered(rescore(backward, gallery_lost, query_lost))
    return nuisance, forward.reordered(rescore(forward, query_lost, gallery_lost)), lists


def _closeness(lists: Lists, size: float, own: int = 0) -> Tensor:
    """Each row's mean similarity to its likely matches."""
    return lists.scores[:, own : own + math.ceil(size)].mean(dim=1).nan_to_num()


def _without_hubs(lists: Lists, closeness: Tensor) -> Lists:
    """Mark down the candidates that are close to everything."""
    return lists.reordered(
        lists.scores - HUB_PENALTY * (closeness - closeness.mean())[lists.indices]
    )


def _view(side: Side, across: Lists, closeness: Tensor) -> View:
    """Narrow the modality gap, or the pool's lists would hardly reach the other side."""
    gap = _closeness(side.lists, side.drop.rank, own=1).mean() - closeness.mean()
    return View(side.filter_lists, Lists(across.scores + GAP_CLOSED * gap, across.indices))


def _pool_graphs(query: View, gallery: View, settings: HHCRSettings) -> tuple[Sparse, list[Sparse]]:
    """A, and the query and gallery rows of P."""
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
        spreads.append(weighted(pool.first(width), total))
    return Sparse.stack(links), spreads


def _symmetrised(links: Sparse, settings: HHCRSettings) -> Matrix:
    return links + links.T if settings.symmetric else links


def weighted(lists: Lists, width: int) -> Sparse:
    return Sparse.from_lists(lists.indices, width, lists.weights)


def _filters(query: View, gallery: View, settings: HHCRSettings) -> Iterator[list[Matrix]]:
    """For each side, the factors of its filter in the order in which they act: B, then V."""
    for lists, width, expansion in (
        (query.within, settings.k2, settings.k3),
        (gallery.within, settings.k5, settings.k6),
    ):
        count = len(lists.scores)
        first, second = (
            weighted(lists.first(width), count),
            weighted(lists.first(expansion), count),
        )
        if not settings.homogeneous:
            yield []
        elif settings.adapted:
            yield [first.with_unit_sums(), second.with_unit_sums()]
        else:
            yield [first.with_values(torch.ones_like(first.values)), second]


def _filtered(graph: Matrix, features: Tensor, steps: list[Matrix]) -> tuple[Matrix, Tensor]:
    for step in steps:
        graph, features = step @ graph, step.apply(features)
    return graph, features if steps else features.clone()


def _with_near_unit_lengths(graph: Matrix) -> Matrix:
    """Very wide rows are measured through a count sketch, which errs by about 1%."""
    width = graph.shape[1]
    if width <= EXACT_LENGTH_LIMIT or isinstance(graph, Sparse):
        return graph.with_unit_lengths()
    generator = torch.Generator().manual_seed(0)
    draws = torch.randint(2 * SKETCH_WIDTH, (width, 1), generator=generator).to(graph.device)
    sketch = Sparse.from_lists(draws // 2, SKETCH_WIDTH, (draws % 2 * 2 - 1).float())
    return graph.scaled((graph @ sketch).squared_lengths().rsqrt())
