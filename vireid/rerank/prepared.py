"""Re-ranking for queries that arrive one at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vireid._utils import check_choice
from vireid._utils.arrays import Array, as_labels, same_kind, unit_rows
from vireid._utils.memory import block_size, row_spans, spans
from vireid._utils.precision import autocast_off, dot, full_float32
from vireid.rerank._arguments import check_counts, check_result_fits, matching_rows
from vireid.rerank.graph import as_distances, linear
from vireid.rerank.graph.edges import Edges
from vireid.rerank.graph.search import Best, Tile, TopK, best_of, tiles_within

NEIGHBOURS = 32  # The edges of each item.
ROUNDS = 3  # How often the edges are weighed and each item is moved toward its neighbours.
ENOUGH_ITEMS = 50.0  # The gallery size at which `evidence`, from 0 to 1, is one half.
WHITENING = 160.0  # The base strength with which the directions that vary most are shrunk.
SKEW = 1.6  # That strength is multiplied by exp(−SKEW · the skew of the gallery's cosines).
BAR = 0.38  # An item's bar lies this share of the way from its edges' mean cosine to 1.
SHARPNESS = 13.0  # How much an edge's log-odds rise for each unit of cosine above its bar.
# An edge that just reaches its bar has the odds (clarity / CLEAR) ** CLARITY; see `clarity`.
CLEAR, CLARITY = 75.0, 1.3
SAME_CAMERA = 0.15  # The cosine taken from an edge within a camera, relative to one between two.
COMPANIONS = 0.3  # The most that an item's score gains for being a neighbour of the best match.
ANCHOR = 0.37  # The weight of plain cosine in the score; it grows when the gallery is small.


class PreparedGallery:
    r"""A gallery that is re-ranked once and then answers each query on its own.

    This is not in the paper. Preparation runs the steps of the default :func:`hhcr` that need no
    queries, and :doc:`/reranking` describes them. A query then costs one product with the
    gallery, like a cosine search.

    Args:
        gallery: ``(G, D)`` features. They are copied, and stay on their device.
        gallery_cameras: ``(G,)`` numbers or strings, if known. Neighbours from other cameras then
            count for more.
        centre: This and the keywords after it each switch one step off when False.

    Example:
        >>> prepared = PreparedGallery([[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]])
        >>> prepared.topk([[1.0, 0.1]], 2).indices
        array([[2, 0]])
        >>> prepared.distances([[1.0, 0.1]]).shape
        (1, 3)
    """

    def __init__(
        self,
        gallery: Array,
        *,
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
        cameras = None
        if gallery_cameras is not None:
            labels = as_labels("gallery_cameras", gallery_cameras, len(whole))
            cameras = torch.from_numpy(np.unique(labels, return_inverse=True)[1]).to(whole.device)
        evidence = len(whole) / (len(whole) + ENOUGH_ITEMS)
        with autocast_off(whole), full_float32():
            directions = linear.main_directions(whole)
            rows = linear.project(whole, directions)
            mean = rows.mean(dim=0, keepdim=True) * bool(centre)
            X = rows - mean
            Y, edges, w = _prepare(X, cameras, evidence, whiten, homogeneous)

            # The score, (q − mean)·y + (anchor · (cos − 1) + the part of cos that y lacks) / v,
            # is linear in q. So all of it folds into one vector and one offset for each item.
            variance = max(float(X.square().sum(dim=1).mean()), linear.LEAST_VARIANCE)
            weight = ANCHOR * bool(anchor) / evidence**2
            self._offsets = -dot(mean, Y) - weight / variance
            Y -= rows / variance
            self._features = whole.mul_((1 + weight) / variance)
            for span in row_spans(len(whole), whole.shape[1], whole.device):
                whole[span] += Y[span] if directions is None else dot(Y[span], directions.T)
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
        check_counts(k=k)
        queries = matching_rows("query", query, "the gallery", self._features)
        return best_of(self._tiles(queries), int(k)).as_top_k(query)

    def _tiles(self, queries: Tensor) -> Iterator[Tile]:
        for rows in spans(len(queries), block_size(queries.device) // len(self)):
            scores = dot(queries[rows], self._features).add_(self._offsets)
            best = scores.max(dim=1).indices
            scores.scatter_add_(1, self._companions[best], self._bonuses[best])
            yield Tile(rows, slice(0, len(self)), scores)


def _prepare(
    X: Tensor, cameras: Tensor | None, evidence: float, whiten: bool, homogeneous: bool
) -> tuple[Tensor, Edges, Tensor]:
    """The vectors y that a centred query is multiplied by, the edges and their last weights."""
    P = normalize(X)
    edges, skew = _search(P)
    spread = linear.breadth(P)
    W = whitening(P, evidence * linear.structure(float(spread), *P.shape) * bool(whiten), skew)
    X = X @ W
    Z = normalize(X)
    if cameras is not None:
        edges = edges.discounting_same_camera(cameras, SAME_CAMERA)
    for index in range(ROUNDS):
        s = edges.similarities(Z)
        level = edges.mean(s)
        if index == 0:
            log_odds = CLARITY * (clarity(s, level, spread) / CLEAR).log()
        w = edges.weigh(s, level + BAR * (1 - level), SHARPNESS, log_odds)
        if homogeneous:
            Z = normalize(Z + edges.sum(w, Z))
    return Z @ W.T / X.square().sum(dim=1).mean().clamp_min(linear.LEAST_VARIANCE).sqrt(), edges, w


def _search(P: Tensor) -> tuple[Edges, Tensor]:
    """Each item's neighbours; and the skew of all the cosines, mean s³ / (mean s²)^1.5."""
    best, moments = Best(NEIGHBOURS + 1), P.new_zeros(2)
    for tile in tiles_within(P):
        best.add(tile)
        if tile.rows.start <= tile.columns.start:  # The tiles below the diagonal mirror these.
            s = tile.values.nan_to_num(posinf=0)
            squares = s.square()
            copies = 1 if tile.rows == tile.columns else 2
            moments += copies * torch.stack([squares.sum(), squares.mul_(s).sum()])
    second, third = moments / len(P) ** 2
    lists = best.lists().indices[:, 1:]
    return Edges.of([lists], [0], max(lists.shape[1], 1)), third / (second**1.5 + 1e-9)


def whitening(P: Tensor, support: float, skew: Tensor) -> Tensor:
    """(I + WHITENING · support · exp(−SKEW · skew) · PᵀP / G)^−½.

    Pose and light spread items evenly both ways along a direction. People with many images lie to
    one side, which skews the cosines, and their directions must not be damped.
    """
    strength = WHITENING * support * (-SKEW * skew.clamp_min(0)).exp()
    return linear.damping(P.T @ P * (strength / len(P)))


def clarity(s: Tensor, level: Tensor, spread: Tensor) -> Tensor:
    """spread · mean_i (best_i − l_i) / (1 − l_i), for the gallery's breadth and list means l.

    It says how far nearest neighbours stand out. In few directions they do so by chance.
    """
    lead = (s.amax(dim=1, keepdim=True) - level) / (1.001 - level)
    return spread * lead.mean().clamp_min(0.01)
