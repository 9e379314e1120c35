"""HHCR adapted to the data: the steps that go beyond the paper."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vireid._cosine import dot
from vireid.rerank._centring import FEW_PEOPLE, concentration
from vireid.rerank._graph import Matrix, Sparse
from vireid.rerank._nuisance import MOST_DIRECTIONS, Nuisance, fit_nuisance, rescore
from vireid.rerank._result import blend
from vireid.rerank._search import Lists, Tile, search_across
from vireid.rerank._settings import HHCRSettings
from vireid.rerank._side import Side, closeness, without_hubs
from vireid.rerank._sizes import DEPTH, find_drop, identity_size
from vireid.rerank._stages import (
    View,
    filter_,
    filtered_graph,
    pool_graphs,
    side_filters,
    symmetrised,
)

CROSS_CAMERA_WEIGHT = 3.0
GAP_CLOSED = 0.3
ROUNDS = 2
# With fewer images per identity on both sides, neighbours are strangers and the graph is left out.
FEWEST_IMAGES = 1.5
# Beyond this many columns, measuring the rows of an unevaluated graph exactly is too slow.
EXACT_LENGTH_LIMIT = 2**15
SKETCH_WIDTH = 2**12


def adapted(
    query: Side, gallery: Side, settings: HHCRSettings
) -> tuple[Iterator[Tile], HHCRSettings]:
    """The same two stages on corrected lists, with every k of 0 chosen from the data."""
    depths = _depth(gallery, settings.k1, settings.k2), _depth(query, settings.k4, settings.k5)
    forward, backward, whole = search_across(query.features, gallery.features, *depths)
    query_size = _images_per_identity(query, gallery, forward, backward)
    gallery_size = _images_per_identity(gallery, query, backward, forward)
    nuisance, (query_lost, _), forward, backward = _refine(
        query, gallery, forward, backward, query_size, gallery_size
    )
    settings = replace(
        _choose_k(settings, query_size, gallery_size),
        images_per_identity=(round(query_size, 1), round(gallery_size, 1)),
        damped_directions=len(nuisance.directions) if nuisance else 0,
    )
    views = _corrected_views((query, gallery), (forward, backward), (query_size, gallery_size))
    links, spreads = pool_graphs(views, settings)
    cameras = torch.cat([query.cameras, -1 - gallery.cameras])
    crossing = cameras[links.rows] != cameras[links.columns]
    links = links.with_values(links.values.masked_fill(crossing, CROSS_CAMERA_WEIGHT))
    unit_links = symmetrised(links, settings).with_unit_lengths()
    filters = side_filters(views, settings)
    left, right = (
        filtered_graph(spread.with_unit_sums() @ unit_links, steps)
        for spread, steps in zip(spreads, filters, strict=True)
    )
    # A query's length scales its whole row, so only the gallery's lengths are worth their cost.
    graph = left @ _with_near_unit_lengths(right).T
    plain = _feature_term(query.features, gallery.features, whole, filters, nuisance, query_lost)
    return blend(graph, plain, settings.lam), settings


def _depth(side: Side, *ks: int) -> int:
    """How far to look into ``side``: not far, if its identities are clearly small."""
    clear = side.drop.height > 0.5
    return max(min(12 + math.ceil(3 * side.drop.rank), DEPTH) if clear else DEPTH, *ks)


def _images_per_identity(side: Side, other: Side, outward: Lists, inward: Lists) -> float:
    size = identity_size(
        side.drop, find_drop(inward.scores, other.probes, side.probes, len(side), 0)
    )
    # A side of very few people has too few strangers to show a drop. Its images agree with one
    # another, and so do their best matches.
    matches = other.features[outward.indices[side.probe_rows, 0]]
    share = min(concentration(rows, other.mean) for rows in (side.probes, matches))
    return max(size, min(1 + share * (len(side) - 1), DEPTH)) if share >= FEW_PEOPLE else size


def _choose_k(settings: HHCRSettings, query_size: float, gallery_size: float) -> HHCRSettings:
    k2 = settings.k2 or math.ceil(0.7 * query_size)
    k5 = settings.k5 or math.ceil(0.7 * gallery_size)
    lone = max(query_size, gallery_size) < FEWEST_IMAGES
    edges = 1 if lone else round(query_size + gallery_size)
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
) -> tuple[Nuisance | None, list[Tensor], Lists, Lists]:
    """Learn the nuisance from the likely matches, and rank the cross lists again without it.

    Also returns what each side loses to it.
    """
    # Learn from the side with fewer people, who are likelier to have matches, or else fewer rows.
    people = len(query) / query_size, len(gallery) / gallery_size
    similar = max(people) < 1.5 * min(people)
    if len(query) < len(gallery) if similar else people[0] < people[1]:
        nuisance, lost, backward, forward = _refine(
            gallery, query, backward, forward, gallery_size, query_size
        )
        return nuisance, lost[::-1], forward, backward
    count = int(min(MOST_DIRECTIONS, gallery.features.shape[1] / 4, min(people) / 3))
    if count < 1 or max(query_size, gallery_size) < FEWEST_IMAGES:
        return None, [query.features[:, :0], gallery.features[:, :0]], forward, backward
    lists = backward
    for _ in range(ROUNDS):
        matches = lists.indices[:, : math.ceil(0.7 * query_size)]
        nuisance = fit_nuisance(gallery.features, query.features, matches, count)
        lost = [nuisance.lost(query.features), nuisance.lost(gallery.features)]
        lists = backward.reordered(rescore(backward, *lost[::-1]))
    return nuisance, lost, forward.reordered(rescore(forward, *lost)), lists


def _corrected_views(
    sides: tuple[Side, Side], across: tuple[Lists, Lists], sizes: tuple[float, float]
) -> list[View]:
    """Mark hubs down, and narrow the modality gap so that the pool's lists reach across it."""
    close = [closeness(lists, size) for lists, size in zip(across, sizes[::-1], strict=True)]
    # A side full of distractors is far from the other for a different reason.
    gap = torch.minimum(*(side.closeness.mean() - close[i].mean() for i, side in enumerate(sides)))
    views = []
    for side, lists, candidates in zip(sides, across, close[::-1], strict=True):
        scores, indices = without_hubs(lists, candidates)
        views.append(View(side.lists, Lists(scores + GAP_CLOSED * gap.clamp_min(0), indices)))
    return views


def _feature_term(
    query: Tensor,
    gallery: Tensor,
    similarities: Tensor | None,
    filters: list[list[Sparse]],
    nuisance: Nuisance | None,
    query_lost: Tensor,
) -> Tensor | tuple[Tensor, Tensor]:
    """The products of the filtered, damped features. It overwrites the gallery's."""
    filtered = filter_(gallery, filters[1])
    lost = nuisance.lost(filtered) if nuisance else filtered[:, :0]
    squares = [torch.linalg.vector_norm(part, dim=1).square() for part in (filtered, lost)]
    scales = (squares[0] - squares[1]).clamp_min(1e-12).rsqrt()
    if similarities is None:
        if nuisance:
            nuisance.damp_(filtered, lost)
        return filter_(query.clone(), filters[0]), filtered.mul_(scales[:, None])
    # Filters are linear, so they can act on the search's similarities and save a product.
    filter_(similarities.T, filters[1])
    if nuisance:
        similarities -= dot(query_lost, lost)
    return filter_(similarities.mul_(scales), filters[0])


def _with_near_unit_lengths(graph: Matrix) -> Matrix:
    """Very wide rows are measured through a count sketch, which errs by about 1%."""
    width = graph.shape[1]
    if width <= EXACT_LENGTH_LIMIT or isinstance(graph, Sparse):
        return graph.with_unit_lengths()
    generator = torch.Generator().manual_seed(0)
    draws = torch.randint(2 * SKETCH_WIDTH, (width, 1), generator=generator, device="cpu")
    draws = draws.to(graph.device)
    sketch = Sparse.from_lists(draws // 2, SKETCH_WIDTH, (draws % 2 * 2 - 1).float())
    return graph.scaled((graph @ sketch).squared_lengths().rsqrt())
