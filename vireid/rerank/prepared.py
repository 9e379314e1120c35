"""Re-ranking for queries that arrive one at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vireid._utils import check_choice, check_count
from vireid._utils.arrays import Array, as_labels, same_kind, unit_rows
from vireid._utils.memory import block_size, check_fits, row_spans, spans
from vireid._utils.precision import autocast_off, dot, full_float32
from vireid.rerank import adaptive
from vireid.rerank._arguments import HHCRSettings, check_result_fits, matching_rows
from vireid.rerank.adaptive import Side, frame, homogeneous, nuisance, variance, weigh
from vireid.rerank.graph import as_distances, linear
from vireid.rerank.graph.edges import Edges
from vireid.rerank.graph.search import Tile, TopK, along_rows, best_of

FEWEST_SAMPLED = 10  # A sample that matches fewer people would teach who they are, and little else.
NUISANCES = 64  # The most directions that are kept of a sample: one for every two of its people.
HUBS, MOST_HUBS = 5.0, 0.6  # The weight of an item's closeness to a sample, and its limit.
# With no sample: how far the directions between neighbours, and those of all variance, are shrunk.
BETWEEN_NEIGHBOURS, ALL_VARIANCE = 60.0, 20.0
ANCHOR = 0.7  # With no sample, the weight of plain cosine. It grows when the gallery is small.
ROUNDS = 2  # How often the edges are weighed and each item is moved toward its neighbours.
SHARPNESS = 13.0  # How much an edge's log-odds rise for each unit of cosine above its bar.
CLEAR = 20.0  # An edge that just reaches its bar has the odds (clarity / CLEAR)².
COMPANIONS = 0.3  # The most that an item's score gains for being a neighbour of the best match.


class Lesson(NamedTuple):
    """What earlier queries teach, as averages over them."""

    offset: Tensor  # (1, D): how the queries' modality lies from the gallery's.
    nuisances: Tensor  # Rows whose scatter says how matches differ.
    trust: Tensor  # From 0 to 1: how surely an item's neighbours show its person.
    hubs: Tensor  # (G,): what each item loses for being closer than most to the sample.


def learn(gallery: Tensor, sample: Array) -> Lesson | None:
    """Run the default method on the sample, and keep what would hold for any query, if anything."""
    earlier = matching_rows("sample_queries", sample, "the gallery", gallery)
    with autocast_off(gallery), full_float32():
        directions, radius = frame(earlier, gallery)
        queries, items = (Side(rows, directions, radius) for rows in (earlier, gallery))
        P, u = normalize(adaptive.centre(queries, items)[0]), torch.cat([queries.u, items.u])
        edges = adaptive.find_edges(queries, items, P, u)[:2]
        *_, whitenings, data = adaptive.smooth(P, u, edges, queries, items, HHCRSettings())
        if data.people < FEWEST_SAMPLED:
            return None
        W = whitenings[0] @ whitenings[1]  # The last round fits the sample's own people.
        P, Q, T = normalize(P @ W), len(earlier), 2 / adaptive.SHARPNESS
        hubs = T * along_rows(lambda s: (s / T + queries.u.T.log()).logsumexp(1), P[Q:], P[:Q])
        kept, axes = torch.linalg.eigh(W @ W.T)
        nuisances = (axes * (1 / kept - 1).relu().sqrt()).T[: min(NUISANCES, int(data.people / 2))]
        offset = adaptive.set_centre(queries, items) - items.mean
        if directions is not None:
            offset, nuisances = offset @ directions, nuisances @ directions
    # A few regular visitors would otherwise mark their own pictures down.
    hubs = min(MOST_HUBS, HUBS * data.coverage**2 * data.evidence) * (hubs - hubs.mean())
    return Lesson(offset, nuisances, hubs.new_tensor(min(1, data.trust)), hubs)


class PreparedGallery:
    r"""A gallery that is re-ranked once and then answers each query on its own.

    This is not in the paper. A query costs one product with the gallery, like a cosine search.

    Args:
        gallery: ``(G, D)`` features. They are copied, and stay on their device.
        sample_queries: Features of earlier, unlabelled queries, from the cameras that will ask.
            They are left unused if they match fewer than ten people.
        gallery_cameras: ``(G,)`` numbers or strings, if known. Neighbours from other cameras then
            count for more.
        centre: This and the keywords after it each switch one step off when False.

    Example:
        >>> prepared = PreparedGallery([[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]])
        >>> prepared.topk([[1.0, 0.1]], 2).indices
        array([[2, 0]])
    """

    def __init__(
        self,
        gallery: Array,
        *,
        sample_queries: Array | Lesson | None = None,
        gallery_cameras: Any = None,
        centre: bool = True,
        whiten: bool = True,
        homogeneous: bool = True,
        companions: bool = True,
        anchor: bool = True,
    ) -> None:
        steps = {"centre": centre, "whiten": whiten, "homogeneous": homogeneous}
        for name, switch in {**steps, "companions": companions, "anchor": anchor}.items():
            check_choice(name, switch, (True, False))
        whole = unit_rows("gallery", gallery)
        lesson = sample_queries
        if lesson is not None and not isinstance(lesson, Lesson):
            lesson = learn(whole, lesson)
        with autocast_off(whole), full_float32():
            directions, radius = frame(whole)
            side = Side(whole, directions, radius)
            edges = Edges.of([side.neighbours], [0], max(side.neighbours.shape[1], 1), side.u)
            if gallery_cameras is not None:
                labels = as_labels("gallery_cameras", gallery_cameras, len(whole))
                codes = torch.from_numpy(np.unique(labels, return_inverse=True)[1]).to(whole.device)
                edges = edges.discounting_same_camera(codes, adaptive.SAME_CAMERA)
            evidence = 1 / (1 + adaptive.ENOUGH_PEOPLE / side.count)
            if lesson:
                C = (taught := linear.project(lesson.nuisances, directions)).T @ taught
            else:
                C = evidence * side.structure * _own_nuisance(side, edges)
            X, W = side.rows - side.mean * centre, linear.damping(C, float(whiten))
            weight, trust = (
                (0, float(lesson.trust)) if lesson else (anchor * ANCHOR / evidence**2, 1)
            )
            Z, w = _smooth(normalize(X @ W), side, edges, trust, homogeneous)

            # The score, (q − c)·y + (anchor · (cos − 1) + the part of cos that y lacks) / v,
            # is linear in q. So all of it folds into one vector and one offset for each item.
            v = variance(X, side.u, side.count)
            Y = Z @ W.T / variance(X @ W, side.u, side.count) ** 0.5 - side.rows / v
            c = (side.shares @ whole + (lesson.offset if lesson else 0)) * centre
            self._offsets = dot(c, whole) * (weight / v) - weight / v
            self._features = whole.mul_((1 + weight) / v)
            for span in row_spans(len(whole), whole.shape[1], whole.device):
                whole[span] += Y[span] if directions is None else dot(Y[span], directions.T)
            self._offsets -= dot(c, whole) + (lesson.hubs if lesson else 0)
        items = torch.arange(len(whole), device=whole.device)[:, None]
        # A best match b lends COMPANIONS · w_bg to each neighbour g, and the most to itself.
        self._companions = torch.cat([items, edges.ends], dim=1)
        self._bonuses = torch.cat([w.amax(dim=1, keepdim=True), w], dim=1)
        self._bonuses *= COMPANIONS * bool(companions)

    def __len__(self) -> int:
        return len(self._features)

    def distances(self, query: Array) -> Any:
        """``(Q, G)`` float32 distances for ``(Q, D)`` queries, of the same kind as ``query``."""
        queries = matching_rows("query", query, "the gallery", self._features)
        check_result_fits(queries, len(self))
        return same_kind(as_distances(self._tiles(queries), queries, self._features), query)

    def topk(self, query: Array, k: int) -> TopK:
        """The ``k`` smallest of each query's :meth:`distances`, and their gallery rows."""
        check_count("k", k)
        queries = matching_rows("query", query, "the gallery", self._features)
        check_fits(f"the top {k:,}", 24 * len(queries) * min(k, len(self)), queries.device)
        return best_of(self._tiles(queries), int(k)).as_top_k(query)

    def _tiles(self, queries: Tensor) -> Iterator[Tile]:
        for rows in spans(len(queries), block_size(queries.device) // len(self)):
            scores = dot(queries[rows], self._features).add_(self._offsets)
            best = scores.max(dim=1).indices
            scores.scatter_add_(1, self._companions[best], self._bonuses[best])
            yield Tile(rows, slice(0, len(self)), scores)


def _own_nuisance(side: Side, edges: Edges) -> Tensor:
    """With no sample, an item's nearest neighbours stand in for its matches."""
    s, P = edges.similarities(side.centred), side.centred
    bars = edges.mean(s).lerp_(s.amax(dim=1, keepdim=True), 0.5)
    w = weigh(edges, s, bars, adaptive.FIRST_ODDS, adaptive.SHARPNESS)
    return BETWEEN_NEIGHBOURS * nuisance(P, side.u, edges, w) + ALL_VARIANCE * P.T * side.shares @ P


def _smooth(Z: Tensor, side: Side, edges: Edges, trust: float, on: bool) -> tuple[Tensor, Tensor]:
    """Z after the rounds, and the edges' last weights.

    clarity = breadth · mean_i (best_i − l_i) / (1 − l_i), for the lists' means l. It says how far
    nearest neighbours stand out. In few directions they do so by chance.
    """
    for index in range(ROUNDS):
        s = edges.similarities(Z)
        level = edges.mean(s)
        if index == 0:
            lead = side.shares @ ((s.amax(dim=1, keepdim=True) - level) / (1.001 - level))
            clarity = float(side.breadth * lead.clamp_min(0.01))
        w = weigh(edges, s, (level + 1) / 2, trust * (clarity / CLEAR) ** 2, SHARPNESS)
        Z = normalize(homogeneous(Z, edges, w)[0]) if on else Z
    return Z, w
