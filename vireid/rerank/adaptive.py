"""The default method: HHCR's two ideas with soft weights in place of k, and the steps around them.

:func:`rerank` is the whole method, and its steps follow it in the order in which they run. The
rows of every matrix are the queries followed by the gallery. P holds the plain features and Z the
smoothed ones, both of unit length.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vireid._utils.arrays import normalize_
from vireid._utils.memory import block_size, spans
from vireid._utils.precision import autocast_off, dot, full_float32
from vireid.rerank._arguments import HHCRSettings, pool_cameras
from vireid.rerank.graph import linear
from vireid.rerank.graph.edges import Edges
from vireid.rerank.graph.search import Tile, search_across, search_within, tiles_across

# Centring removes a share of each group's mean, and that share is the sigmoid of a sum of terms.
SET_PRIOR = 4.6  # The constant term for a whole set: with no other, 99% of its mean is removed.
CAMERA_PRIOR = 0.9  # The same for one camera's images: 71%.
BREADTH = 4.8  # The weight of log(this set's breadth / the other's); more breadth, more people.
FIT = 42.0  # The weight of log(the factor by which removing the mean improves the matches).
ENOUGH_IMAGES = 20.0  # The number of a camera's images at which its share is halved.

# Edges.
NEIGHBOURS = 32  # Each item has this many edges within its own set, and as many to the other.
SAME_CAMERA = 0.15  # The cosine taken from an edge within a camera, relative to one between two.

# What is measured from the data.
CHANCE = 0.05  # Added to both shares in `consistency`, since a small set may leave one at zero.
USUAL_TRUST = 0.125  # Scales trust; at a trust of 1, smoothed and plain features count alike.
ENOUGH_PEOPLE = 60.0  # The number of people queried at which `evidence` is one half.

ROUNDS = 4  # How often the edges are weighed and each item is moved toward its neighbours.
WHITENED_ROUNDS = 3  # How many of those, from the first, also whiten the features.
# Each round is bolder than the last. These two go evenly from their first value to their second.
LOG_ODDS = -6.7, -3.3  # An edge whose cosine just reaches its bar weighs the sigmoid of this.
LOG_STEP = -1.3, 1.7  # The log of how far an item moves toward its matches in the other set.
SHARPNESS = 25.0  # How much an edge's log-odds rise for each unit of cosine above its bar.
MOST_TRUST = 6.0  # The most by which trust multiplies an edge's odds; more would merge people.
WHITENING = 80.0  # The base strength with which directions that vary between matches are shrunk.
GAP = 3.1  # That strength is multiplied by exp(GAP · the gap in cosine between the two sets).
TOTAL_SHARE = 0.23  # The weight in whitening of all variance; that between matches weighs 1.
UNMATCHED = 0.003  # An item whose edges weigh less than this in all counts little in whitening.
HUB_SOFTNESS = 0.18  # The temperature of the soft maximum that finds items close to many queries.
ANCHOR = 0.01  # The weight of plain cosine in the score; it grows when few people are queried.


class Side:
    """The queries or the gallery, with all that does not depend on the other."""

    def __init__(self, whole: Tensor, directions: Tensor | None, centre: bool) -> None:
        self.whole, self.rows = whole, linear.project(whole, directions)
        self.is_centred = centre
        self.mean = self.rows.mean(dim=0, keepdim=True)
        centred = self.rows - self.mean if centre else self.rows
        self.lengths = torch.linalg.vector_norm(centred, dim=1, keepdim=True)
        self.centred = centred / self.lengths.clamp_min(1e-12)
        self.breadth = linear.breadth(self.centred)
        self.neighbours = search_within(self.centred, NEIGHBOURS + 1).indices[:, 1:]


class Adaptive:
    """The queries, prepared once for any number of small galleries."""

    def __init__(self, query: Tensor, cameras: Any, settings: HHCRSettings) -> None:
        self.query, self.cameras, self.settings = query, cameras, settings

    def similarities(self, gallery: Tensor, cameras: Any) -> tuple[Iterator[Tile], HHCRSettings]:
        """The result, and the settings with λ filled in."""
        if cameras is not None:
            cameras = pool_cameras(self.cameras, cameras, self.query, gallery)
        with autocast_off(gallery), full_float32():
            # Many queries settle the main directions whatever a far smaller gallery holds.
            many = len(self.query) >= max(1024, 4 * len(gallery))
            directions, query = self._queries_alone if many else self._queries_with(gallery)
            items = Side(gallery, directions, self.settings.centre)
            return rerank(query, items, cameras, self.settings)

    @cached_property
    def _queries_alone(self) -> tuple[Tensor | None, Side]:
        return self._queries_with()

    def _queries_with(self, *gallery: Tensor) -> tuple[Tensor | None, Side]:
        directions = linear.main_directions(self.query, *gallery)
        return directions, Side(self.query, directions, self.settings.centre)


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
        margin = SAME_CAMERA * camera_share
        own, across = (edges.discounting_same_camera(cameras, margin) for edges in (own, across))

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


def centre(
    query: Side, gallery: Side, cameras: Tensor | None, on: bool
) -> tuple[Tensor, Tensor | float]:
    """x − c for all items, and the share ρ of its camera's mean that each c holds.

    A group's mean is an offset only if the group shows many people. The mean of a few people is who
    they are, and must stay. So c lies between a broader mean and the group's own: first between
    the other set's and the set's, then between that and the camera's.
    """
    if not on:
        return torch.cat([query.rows, gallery.rows]), 1.0
    Q, rows, shares = len(query.rows), [], []
    camera_count = 0 if cameras is None else int(cameras.max()) + 1
    lead = BREADTH * (query.breadth / gallery.breadth).log()
    priors, members = (SET_PRIOR + lead, SET_PRIOR - lead), (slice(Q), slice(Q, None))
    pairs = (query, gallery), (gallery, query)
    for (side, other), fits, prior, span in zip(
        pairs, _set_fits(query, gallery), priors, members, strict=True
    ):
        c = other.mean.lerp(side.mean, _share(fits.mean(dim=0), prior))
        if cameras is not None:
            groups = linear.Groups(cameras[span], camera_count)
            means = groups.means(side.rows)
            fits = torch.stack([_fit(side.rows - mean, other) for mean in (means, c)], dim=1)
            share = _share(groups.means(fits), CAMERA_PRIOR)
            shares.append(share / (1 + (ENOUGH_IMAGES / groups.sizes.float()) ** 2))
            c = c.lerp(means, shares[-1])
        rows.append(side.rows - c)
    return torch.cat(rows), torch.cat(shares) if shares else 1.0


def _share(fits: Tensor, prior: Tensor | float) -> Tensor:
    """ρ = σ(prior + FIT · log(fit with the own mean removed / fit with the broader one)).

    A group's fit is its average cosine with its best matches in the other set.
    """
    return (prior - FIT * fits.clamp_min(1e-6).log().diff()).sigmoid()


def _fit(rows: Tensor, other: Side) -> Tensor:
    blocks = spans(len(rows), block_size(rows.device) // len(other.rows))
    return torch.cat([(normalize_(rows[block]) @ other.centred.T).amax(dim=1) for block in blocks])


def _set_fits(query: Side, gallery: Side) -> list[Tensor]:
    """Each set's :func:`_fit` less its own mean and less the other's, all four from one product."""
    fits = [side.rows.new_full((len(side.rows), 2), -torch.inf) for side in (query, gallery)]
    offset = query.mean - gallery.mean
    shifts = offset @ gallery.centred.T, -offset @ query.centred.T
    for tile in tiles_across(query.centred, gallery.centred):
        views = zip((query, gallery), (tile, tile.T), shifts, fits, strict=True)
        for side, (rows, columns, cosines), shift, fit in views:
            shifted = (cosines * side.lengths[rows]).add_(shift[:, columns])
            fit[rows].clamp_min_(torch.stack([cosines.amax(dim=1), shifted.amax(dim=1)], dim=1))
    for side, other, fit in zip((query, gallery), (gallery, query), fits, strict=True):
        fit[:, 1].div_(torch.linalg.vector_norm(side.rows - other.mean, dim=1).clamp_min_(1e-12))
    return fits


def find_edges(query: Side, gallery: Side, P: Tensor) -> tuple[Edges, Edges]:
    """From each item to its nearest in its own set, and to its nearest in the other."""
    Q, length = len(query.rows), min(NEIGHBOURS, len(P) - 1)
    forward, backward = search_across(P[:Q], P[Q:], NEIGHBOURS)
    return (
        Edges.of([query.neighbours, gallery.neighbours + Q], [Q, 0], length),
        Edges.of([forward.indices + Q, backward.indices], [0, Q], length),
    )


class Measures(NamedTuple):
    trust: float  # How surely nearest neighbours show one person; about 1 when in doubt.
    evidence: float  # From 0 to 1, by the number of people queried.
    coverage: float  # From 0 to 1, by the share of the gallery that they match.
    gap: float  # How much closer an item's own set comes than the other, in cosine.
    structure: float  # From 0 to 1, by how safe it is to whiten the gallery.
    variance: float  # Of the centred features.


def measure(
    query: Side,
    gallery: Side,
    X: Tensor,
    P: Tensor,
    own: Edges,
    s_own: Tensor,
    across: Edges,
    s_across: Tensor,
    best: Tensor,
) -> Measures:
    """Take every measure, from the similarities s along the edges and each item's best one.

    An item's match is the j in the other set with the highest s_ij − best_j / 2. The second term
    marks down hubs: items that are close to everything.
    """
    marked_down = s_across.sub(across.at_ends(best), alpha=0.5)
    match = across.ends.gather(1, marked_down.argmax(dim=1, keepdim=True))
    closest, nearest = s_own.max(dim=1, keepdim=True)
    Q, (G, D) = len(query.rows), gallery.rows.shape
    measures = (
        consistency(match, own.ends.gather(1, nearest)),
        linear.occurrences(match[:Q, 0], len(match)).square().sum(dtype=torch.float32),
        torch.linalg.vector_norm(P[:Q].mean(dim=0)),
        query.breadth,
        gallery.breadth,
        (closest.clamp_min(-1) - best).mean(),
        torch.linalg.vector_norm(X),
    )
    # One wait for the device.
    trust, pairs, common, b_q, b_g, gap, length = torch.stack(measures).tolist()
    n = people_queried(pairs / Q**2, common * query.is_centred, b_q / b_g)
    evidence, coverage = n / (n + ENOUGH_PEOPLE), min(1, 2 * n / G)
    variance = max(length**2 / len(X), linear.LEAST_VARIANCE)
    return Measures(trust, evidence, coverage, gap, linear.structure(b_g, G, D), variance)


def consistency(match: Tensor, nearest: Tensor) -> Tensor:
    """trust = (a + CHANCE)² / (m + CHANCE) / USUAL_TRUST: are neighbours the same person?

    a is the share of items that have the same match as their nearest neighbour, as two images of a
    person do. m is the share that are their own match's match, as lone images are.
    """
    items = torch.arange(len(match), device=match.device)[:, None]
    tests = torch.cat([match == match.take(nearest), items == match.take(match)], dim=1)
    a, m = tests.mean(dim=0, dtype=torch.float32).add_(CHANCE)
    return a.square() / (USUAL_TRUST * m)


def people_queried(collisions: float, common: float, relative_breadth: float) -> float:
    """n = 1 / (the chance that two queries show one person).

    That chance is seen in how often their matches collide, and in the length of the mean that
    centring left them in common. Frames of a video split one match into many, so the first is
    raised by as much as the queries are narrower than the gallery.
    """
    return 1 / (collisions / min(1, relative_breadth) + common**2)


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
    return linear.damping(nuisance)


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
