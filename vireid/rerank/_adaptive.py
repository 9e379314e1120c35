"""The default method: HHCR's two ideas with soft weights in place of k, and the steps around them.

The rows of every matrix are the queries followed by the gallery. P holds the plain features and Z
the smoothed ones, both of unit length.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vireid._autocast import autocast_off
from vireid._cosine import dot
from vireid._precision import full_float32
from vireid.rerank._core.blocks import normalize_
from vireid.rerank._core.edges import Edges
from vireid.rerank._core.linear import damping
from vireid.rerank._core.search import Tile, tiles_across
from vireid.rerank._measures import Measures, measure
from vireid.rerank._settings import HHCRSettings
from vireid.rerank._sides import Side, Sides, centre, find_edges

ROUNDS = 4  # How often the edges are weighed and each item is moved toward its neighbours.
WHITENED_ROUNDS = 3  # How many of those, from the first, also whiten the features.
# Each round is bolder than the last. These two go evenly from their first value to their second.
LOG_ODDS = -6.7, -3.3  # An edge whose cosine just reaches its bar weighs the sigmoid of this.
LOG_STEP = -1.3, 1.7  # The log of how far an item moves toward its matches in the other set.
SHARPNESS = 25.0  # How much an edge's log-odds rise for each unit of cosine above its bar.
SAME_CAMERA = 0.15  # The cosine taken from an edge within a camera, relative to one between two.
MOST_TRUST = 6.0  # The most by which trust multiplies an edge's odds; more would merge people.
WHITENING = 80.0  # The base strength with which directions that vary between matches are shrunk.
GAP = 3.1  # That strength is multiplied by exp(GAP · the gap in cosine between the two sets).
TOTAL_SHARE = 0.23  # The weight in whitening of all variance; that between matches weighs 1.
UNMATCHED = 0.003  # An item whose edges weigh less than this in all counts little in whitening.
HUB_SOFTNESS = 0.18  # The temperature of the soft maximum that finds items close to many queries.
ANCHOR = 0.01  # The weight of plain cosine in the score; it grows when few people are queried.


class Adaptive:
    """The queries, prepared once for any number of small galleries."""

    def __init__(self, query: Tensor, settings: HHCRSettings) -> None:
        self.sides, self.settings = Sides(query, settings.centre), settings

    def similarities(
        self, gallery: Tensor, cameras: Tensor | None
    ) -> tuple[Iterator[Tile], HHCRSettings]:
        """The result, and the settings with λ filled in."""
        with autocast_off(gallery), full_float32():
            return rerank(*self.sides.with_gallery(gallery), cameras, self.settings)


def rerank(
    query: Side, gallery: Side, cameras: Tensor | None, settings: HHCRSettings
) -> tuple[Iterator[Tile], HHCRSettings]:
    """The whole method."""
    X, camera_share = centre(query, gallery, cameras, settings.centre)
    Z = P = torch.nn.functional.normalize(X)
    own, across = find_edges(query, gallery, P)
    unbiased = across
    if cameras is not None:
        # A camera that kept its mean shows few people, so its edges are right and lose less.
        own, across = (e.past_cameras(cameras, SAME_CAMERA * camera_share) for e in (own, across))

    for index in range(ROUNDS):
        progress = index / (ROUNDS - 1)
        log_odds, log_step = (a + progress * (b - a) for a, b in (LOG_ODDS, LOG_STEP))
        s_own, s_across = own.similarities(Z), across.similarities(Z)
        best = s_across.amax(dim=1, keepdim=True)
        if index == 0:
            data = measure(query, gallery, X, P, own, s_own, across, s_across, best)
        w = weigh(across, s_across, best, 0.5, log_odds)
        if settings.homogeneous:
            own_odds = log_odds - math.log(1 / data.trust + 1 / MOST_TRUST)
            Z, images = homogeneous(Z, own, weigh(own, s_own, best, 1 - progress, own_odds))
            w /= across.at_ends(images)  # So a person with many images pulls no harder.
        mass = w.sum(dim=1, keepdim=True)
        if settings.heterogeneous:
            Z = heterogeneous(Z, across, w, mass, math.exp(log_step))
        if settings.whiten and index < WHITENED_ROUNDS:
            W = whitening(P, across, w, mass, data)
            Z, P = Z @ W, normalize_(P @ W)
        Z = normalize_(Z)

    lam = 1 / (1 + data.trust * data.evidence) if settings.lam is None else settings.lam
    hubs = hubness(P, unbiased) * (lam * data.coverage * settings.hubs)
    anchor = ANCHOR * settings.anchor / data.evidence
    return scores(query, gallery, Z, P, lam, hubs, anchor, data), replace(settings, lam=lam)


def weigh(edges: Edges, s: Tensor, best: Tensor, bar: float, log_odds: Tensor | float) -> Tensor:
    """w_ij = σ(log_odds + SHARPNESS · (s_ij − (θ_i + θ_j) / 2)).

    θ_i lies ``bar`` of the way from the mean of i's list, which is how close its look-alikes come,
    to its best similarity in the other set. So each item is judged on its own scale.
    """
    return edges.weigh(s, edges.mean(s).lerp_(best, bar), SHARPNESS, log_odds)


def homogeneous(Z: Tensor, own: Edges, w: Tensor) -> tuple[Tensor, Tensor]:
    """z_i ← (z_i + Σ_j w_ij z_j) / n_i within each set; and n_i = 1 + Σ_j w_ij, i's images."""
    images = w.sum(dim=1, keepdim=True).add_(1)
    return own.sum(w, Z).add_(Z).div_(images), images


def heterogeneous(Z: Tensor, across: Edges, w: Tensor, mass: Tensor, step: float) -> Tensor:
    """z_i ← z_i + step · Σ_j w_ij z_j / (1 + Σ_j w_ij), over the other set."""
    return Z.addcdiv(across.sum(w, Z), mass + 1, value=step)


def whitening(P: Tensor, across: Edges, w: Tensor, mass: Tensor, data: Measures) -> Tensor:
    """(I + strength · (RᵀR / tr RᵀR + TOTAL_SHARE · PᵀP / N))^−½.

    The residual r_i = Σ_j w_ij (p_j − p_i) / (UNMATCHED + Σ_j w_ij) is how an item differs from its
    matches: in pose, light and modality.
    """
    strength = WHITENING * data.evidence * data.coverage * data.structure
    strength *= math.exp(GAP * data.gap)
    R = across.sum(w, P).addcmul_(P, mass, value=-1).div_(mass + UNMATCHED)
    nuisance = R.T @ R
    nuisance /= nuisance.trace().clamp_min(1e-12)
    nuisance.addmm_(P.T, P, beta=strength, alpha=strength * TOTAL_SHARE / len(P))
    return damping(nuisance)


def hubness(P: Tensor, across: Edges) -> Tensor:
    """h_i = T log Σ_j exp(p_i · p_j / T) over i's edges to the other set, with T = HUB_SOFTNESS."""
    return (across.similarities(P) / HUB_SOFTNESS).logsumexp(dim=1) * HUB_SOFTNESS


def scores(
    query: Side,
    gallery: Side,
    Z: Tensor,
    P: Tensor,
    lam: float,
    hubs: Tensor,
    anchor: float,
    data: Measures,
) -> Iterator[Tile]:
    """(1 − λ) z_q · z_g + λ p_q · p_g − hubs_g + (rest + anchor · (cos − 1)) / variance.

    cos is that of the features as given, and rest is its part outside the main directions.
    """
    Q = len(query.rows)
    left = torch.cat([(1 - lam) * Z[:Q], lam * P[:Q], query.rows / -data.variance], dim=1)
    right = torch.cat([Z[Q:], P[Q:], gallery.rows], dim=1)
    penalty = hubs[Q:] + anchor / data.variance
    for tile in tiles_across(left, right):
        cosines = dot(query.whole[tile.rows], gallery.whole[tile.columns])
        tile.values.add_(cosines, alpha=(1 + anchor) / data.variance).sub_(penalty[tile.columns])
        yield tile
