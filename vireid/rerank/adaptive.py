"""The default method: HHCR's two ideas with soft weights in place of k, and the steps around them.

:func:`rerank` is the whole method, and its steps follow it in the order in which they run. The
rows of every matrix are the queries followed by the gallery. P holds the plain features and Z the
smoothed ones, both of unit length. Every mean and sum counts an item as u_i = 1 / its copies.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vireid._utils.precision import autocast_off, dot, full_float32
from vireid.rerank._arguments import HHCRSettings, pool_cameras
from vireid.rerank.graph import linear
from vireid.rerank.graph.edges import Edges
from vireid.rerank.graph.search import Tile, along_rows, search_across, search_within, tiles_across

# benchmarks/rerank_constants.py fits these.
NEIGHBOURS = 32  # Each item has this many edges within its own set, and as many to the other.
ROUNDS = 4  # How often the edges are weighed and each item is moved toward its neighbours.
COPY = 0.06  # Near-copies, such as the frames of someone who stands still, are this close.
# The log-odds that a group's mean is an offset: a prior, and the weights of two kinds of evidence.
PRIOR, FIT, CROWD = 11.5, 36.0, 9.0
SAME_CAMERA = 0.15  # The cosine taken from an edge within a camera, relative to one between two.
TRUST = 13.0  # The most trust. At a trust of 1, smoothed and plain features count alike.
ENOUGH_PEOPLE = 60.0  # The number of people queried at which `evidence` is one half.
FIRST_ODDS = 7.5e-4  # The odds of an edge whose cosine just reaches its bar, in the first round.
BOLDER = 3.2  # Each round multiplies those odds by this.
SHARPNESS = 25.0  # How much an edge's log-odds rise for each unit of cosine above its bar.
STEP = 245.0  # How far an item moves toward its matches in the other set, for each unit of odds.
WHITENING = 150.0  # The most by which directions that vary between matches are shrunk.
FEW_PEOPLE = 2.2  # The number of people queried at which plain cosine counts as much as the rest.


class Side:
    """The queries or the gallery, with all that does not depend on the other."""

    def __init__(self, whole: Tensor, directions: Tensor | None, radius: float) -> None:
        self.whole, self.rows, self.radius = whole, linear.project(whole, directions), radius
        self.unit = normalize(self.rows)
        scores, neighbours = search_within(self.unit, NEIGHBOURS + 1)
        self.neighbours, copies = neighbours[:, 1:], self.copies(scores)
        if len(crowded := (scores[:, -1] > 1 - radius).nonzero()[:, 0]):  # More than a list holds.
            copies[crowded] = along_rows(self.copies, self.unit[crowded], self.unit)
        self.u = copies.reciprocal_()
        self.shares = (self.u / (count := self.u.sum())).T
        self.mean = self.shares @ self.rows
        lengths = (X := self.rows - self.mean).norm(dim=1, keepdim=True)
        self.centred = X.div_(lengths.clamp_min(1e-12))
        C = (self.centred * self.u).T @ self.centred
        measures = torch.stack([count, (self.shares @ lengths**2)[0, 0], C.trace(), C.norm()])
        self.count, self.variance, trace, size = measures.tolist()
        # The number of directions in which it spreads, not counting the jitter among copies.
        self.breadth = min((trace / size) ** 2 if size else 1, self.count)
        # Even noise favours directions only by chance, so none of them is a nuisance.
        self.structure = max(0, 1 - self.breadth * (1 / self.count + 1 / len(C)))

    def likeness(self, cosines: Tensor) -> Tensor:
        """How far two items are copies: 1 if they are equal, falling evenly to 0 at the radius."""
        return torch.rsub(cosines, 1 - 1 / self.radius, alpha=-1 / self.radius).clamp_(0, 1)

    def copies(self, cosines: Tensor) -> Tensor:
        return self.likeness(cosines).sum(dim=1, keepdim=True)

    def extremes(self, rows: Tensor, *offsets: Tensor) -> Tensor:
        """Each row's lowest and highest product with this set's items, and again plus an offset."""
        shifts = [offset @ self.centred.T for offset in offsets]

        def ends(s: Tensor) -> Tensor:
            every = s, *(s + shift for shift in shifts)
            return torch.stack([end for one in every for end in (one.amin(1), one.amax(1))], dim=1)

        return along_rows(ends, rows, self.centred)


def frame(*sets: Tensor) -> tuple[Tensor | None, float]:
    """The main directions; and the radius of a copy, COPY · √(the sets' mean cosine distance)."""
    spread = 1 - float(sets[0].mean(dim=0) @ sets[-1].mean(dim=0))
    return linear.main_directions(*sets), COPY * math.sqrt(max(spread, linear.LEAST_VARIANCE))


class Adaptive:
    """The queries, prepared once for any number of small galleries."""

    def __init__(self, query: Tensor, cameras: Any, settings: HHCRSettings) -> None:
        self.query, self.cameras, self.settings = query, cameras, settings

    def similarities(self, gallery: Tensor, cameras: Any) -> tuple[Iterator[Tile], HHCRSettings]:
        """The result, and the settings with λ filled in."""
        if cameras is not None:
            cameras = pool_cameras(self.cameras, cameras, self.query, gallery)
        with autocast_off(gallery), full_float32():
            # Many queries settle the frame whatever a far smaller gallery holds.
            many = len(self.query) >= max(1024, 4 * len(gallery))
            shared, query = self._queries_alone if many else self._queries_with(gallery)
            return rerank(query, Side(gallery, *shared), cameras, self.settings)

    @cached_property
    def _queries_alone(self) -> tuple[Any, Side]:
        return self._queries_with()

    def _queries_with(self, *gallery: Tensor) -> tuple[Any, Side]:
        shared = frame(self.query, *gallery)
        return shared, Side(self.query, *shared)


def rerank(
    query: Side, gallery: Side, cameras: Tensor | None, settings: HHCRSettings
) -> tuple[Iterator[Tile], HHCRSettings]:
    """The whole method."""
    Q, u = len(query.rows), torch.cat([query.u, gallery.u])
    X, camera_share = centre(query, gallery, cameras, settings.centre)
    P = normalize(X)
    *edges, with_copies = find_edges(query, gallery, P, u)
    if cameras is not None:
        # A camera that kept its mean shows few people, so its edges are right and lose less.
        edges = [one.discounting_same_camera(cameras, SAME_CAMERA * camera_share) for one in edges]
    Z, P, _, data = smooth(P, u, edges, query, gallery, settings)

    lam = 1 / (1 + data.trust * data.evidence) if settings.lam is None else settings.lam
    F = torch.cat([math.sqrt(1 - lam) * Z, math.sqrt(lam) * P], dim=1)
    # Uncentred features are all close, so hubness would only count their copies.
    hubs = hubness(F, with_copies, lam * data.coverage * (settings.hubs and settings.centre))
    anchor = settings.anchor * (FEW_PEOPLE / data.people) ** 2
    v = variance(X, u, query.count + gallery.count)
    tiles = scores(query, gallery, F, hubs[Q:, 0], anchor, v)
    return tiles, replace(settings, lam=lam)


def centre(
    query: Side, gallery: Side, cameras: Tensor | None = None, on: bool = True
) -> tuple[Tensor, Tensor | float]:
    """x − c for all items, and the share ρ of its camera's mean that each c holds.

    A group's mean is an offset only if the group shows many people. The mean of a few people is who
    they are, and must stay. So c lies between a broader mean and the group's own: first between
    the other set's and the set's, then between that and the camera's.
    """
    if not on:
        return torch.cat([query.rows, gallery.rows]), 1.0
    Q, rows, shares = len(query.rows), [], []
    for side, other, span in (query, gallery, slice(Q)), (gallery, query, slice(Q, None)):
        c = set_centre(side, other)
        if cameras is not None:
            means, sizes = linear.group_means(side.rows, cameras[span], side.u)
            ends = torch.cat(
                [other.extremes(side.rows - mean) for mean in (means, side.mean)], dim=1
            )
            ends, _ = linear.group_means(ends, cameras[span], side.u)
            shares.append(offset_share(*ends.split(1, dim=1), crowd=-1))
            # Chance alone puts the mean of m items variance / m away.
            chance = (
                side.variance
                / sizes
                / (offsets := means - side.mean).square().sum(dim=1, keepdim=True)
            )
            c = c + offsets * shares[-1] * (1 - chance.nan_to_num(1).clamp(0, 1))
        rows.append(side.rows - c)
    return torch.cat(rows), torch.cat(shares) if shares else 1.0


def set_centre(side: Side, other: Side) -> Tensor:
    """A few people spread in fewer directions than the other set, and have less variance.

    The variance that they lack is then the squared distance between the two means. So crowd is
    log(breadth / the other's), less the share of that distance which the lack explains.
    """
    means = (side.shares @ other.extremes(side.rows - side.mean, side.mean - other.mean))[0]
    *ends, distance = torch.stack([*means, side.mean.dist(other.mean)]).tolist()
    explained = min(max(other.variance - side.variance, 0) / max(distance**2, 1e-12), 1)
    crowd = math.log(side.breadth / other.breadth) - explained
    return other.mean.lerp(side.mean, offset_share(*ends, crowd=crowd))


def offset_share(*ends: Any, crowd: float) -> Any:
    """ρ = σ(PRIOR + FIT · log(fit about the own mean / fit about the broader) + CROWD · crowd).

    A fit is the mean highest product over the size of the mean lowest. Only true matches raise it.
    """
    low, high, broader_low, broader_high = (abs(end) + 1e-3 for end in ends)
    return 1 / (
        1 + (broader_high / broader_low * low / high) ** FIT * math.exp(-PRIOR - CROWD * crowd)
    )


def find_edges(query: Side, gallery: Side, P: Tensor, u: Tensor) -> list[Edges]:
    """From each item to its nearest in its own set; to those in the other set; and those again.

    An item's copy in the other set, as when all search all, teaches nothing. Only the last keep it.
    """
    Q, length = len(query.rows), min(NEIGHBOURS, len(P) - 1)
    forward, backward = search_across(P[:Q], P[Q:], NEIGHBOURS)
    own = Edges.of([query.neighbours, gallery.neighbours + Q], [Q, 0], length, u)
    across = Edges.of([forward.indices + Q, backward.indices], [0, Q], length, u)
    copies = query.likeness(across.similarities(torch.cat([query.unit, gallery.unit])))
    return [own, replace(across, bias=across.bias - copies), across]


class Measures(NamedTuple):
    trust: float  # How surely nearest neighbours show one person; about 1 when in doubt.
    people: float  # How many are queried.
    evidence: float  # From 0 to 1, by that number.
    coverage: float  # From 0 to 1, by the share of the gallery that they match.


def smooth(
    P: Tensor, u: Tensor, edges: list[Edges], query: Side, gallery: Side, steps: HHCRSettings
) -> tuple[Tensor, Tensor, list[Tensor], Measures]:
    """The rounds. They give Z, the whitened P, each round's whitening, and the measures.

    An item's bar lies between the mean of its list, which is how close its look-alikes come, and
    its best similarity in the other set. So each item is judged on its own scale.
    """
    Z, (own, across), whitenings = P, edges, []
    for index in range(ROUNDS):
        odds = FIRST_ODDS * BOLDER**index
        s_own, s_across = own.similarities(Z), across.similarities(Z)
        best = s_across.amax(dim=1, keepdim=True)
        if index == 0:
            nearest, match = (
                own.best(s_own),
                across.best(s_across.sub(across.at_ends(best), alpha=0.5)),
            )
            data = measure(query, gallery, P, u, nearest, match, steps.centre)
        w = weigh(across, s_across, across.mean(s_across).lerp_(best, 0.5), odds, SHARPNESS)
        if steps.homogeneous:
            bars = best.lerp(own.mean(s_own), index / (ROUNDS - 1))
            Z, images = homogeneous(Z, own, weigh(own, s_own, bars, odds * data.trust, SHARPNESS))
            w /= across.at_ends(images)  # So a person with many images pulls no harder.
        if steps.heterogeneous:
            Z = heterogeneous(Z, across, w, STEP * odds)
        if steps.whiten and index < ROUNDS - 1:
            strength = WHITENING * data.evidence * data.coverage * gallery.structure
            whitenings.append(W := linear.damping(nuisance(P, u, across, w), strength))
            Z, P = Z @ W, P @ W
        Z = normalize(Z)
    return Z, normalize(P), whitenings, data


def measure(
    query: Side, gallery: Side, P: Tensor, u: Tensor, nearest: Tensor, match: Tensor, centred: bool
) -> Measures:
    """From each item's nearest neighbour in its own set, and its match in the other.

    trust = TRUST · a² / (a² + m). a is the share of items that have their neighbour's match, as
    two images of a person do. m is the share that are their match's match, as lone images are.

    people = 1 / the chance that two queries show one person. That is seen in how often their
    matches collide, and in the length of the mean that centring left them in common.
    """
    items, Q = torch.arange(len(P), device=P.device)[:, None], len(query.rows)
    tests = torch.cat([match == match.take(nearest), items == match.take(match)], dim=1)
    matched = P.new_zeros(len(P)).index_add_(0, match[:Q, 0], query.shares[0])
    lengths = matched.norm(), (query.shares @ P[:Q]).norm()
    *passed, collisions, common = torch.stack([*(tests * u).sum(dim=0), *lengths]).tolist()
    N = query.count + gallery.count
    a, m = (count / N + N**-0.5 for count in passed)  # Chance is added to both.
    n = min(1 / (collisions**2 + centred * common**2), query.count)
    coverage = min(1, 2 * n / gallery.count)  # Even lone matches collide once each by chance.
    return Measures(TRUST * a**2 / (a**2 + m), n, n / (n + ENOUGH_PEOPLE), coverage)


def weigh(edges: Edges, s: Tensor, bars: Tensor, odds: float, sharpness: float) -> Tensor:
    """w_ij = u_j σ(log odds + sharpness · (s_ij − (θ_i + θ_j) / 2)), for each item's bar θ."""
    half = torch.rsub(bars, math.log(odds) / 2, alpha=sharpness / 2)
    return edges.at_ends(half).add_(half).add_(s, alpha=sharpness).sigmoid_().mul_(edges.counts)


def homogeneous(Z: Tensor, own: Edges, w: Tensor) -> tuple[Tensor, Tensor]:
    """z_i ← (z_i + Σ_j w_ij z_j) / n_i within each set; and n_i = 1 + Σ_j w_ij, i's images."""
    images = w.sum(dim=1, keepdim=True).add_(1)
    return own.sum(w, Z).add_(Z).div_(images), images


def heterogeneous(Z: Tensor, across: Edges, w: Tensor, step: float) -> Tensor:
    """z_i ← z_i + step · Σ_j w_ij z_j / (1 + Σ_j w_ij), over the other set."""
    return Z.addcdiv(across.sum(w, Z), w.sum(dim=1, keepdim=True).add_(1), value=step)


def nuisance(P: Tensor, u: Tensor, edges: Edges, w: Tensor) -> Tensor:
    """The covariance of r_i = Σ_j w_ij p_j / Σ_j w_ij − p_i, scaled to a trace of 1.

    That is how an item differs from its matches: in pose, light and modality.
    """
    R = edges.sum(w / w.sum(dim=1, keepdim=True).clamp_min(1e-30), P).sub_(P)
    C = (R * u).T @ R
    return C / C.trace().clamp_min(1e-6)


def variance(X: Tensor, u: Tensor, count: float) -> float:
    return max(float((u.T @ X.square()).sum()) / count, linear.LEAST_VARIANCE)


def hubness(F: Tensor, across: Edges, strength: float) -> Tensor:
    """h_i ← strength · T log Σ_j u_j exp((f_i · f_j − h_j) / T), with T = 2 / SHARPNESS.

    These are Sinkhorn's steps. They mark down an item that is close to many in the other set.
    """
    scores = across.counts.log().add_(across.similarities(F), alpha=SHARPNESS / 2)
    h = scores.logsumexp(dim=1, keepdim=True)
    for _ in range(ROUNDS - 1):
        h = scores.sub(across.at_ends(h), alpha=strength).logsumexp(dim=1, keepdim=True)
    return h * (strength * 2 / SHARPNESS)


def scores(
    query: Side, gallery: Side, F: Tensor, hubs: Tensor, anchor: float, variance: float
) -> Iterator[Tile]:
    """(1 − λ) z_q · z_g + λ p_q · p_g − hubs_g + (rest + anchor · (cos − 1)) / variance.

    cos is that of the features as given, and rest is its part outside the main directions.
    """
    Q = len(query.rows)
    left = torch.cat([F[:Q], query.rows / -variance], dim=1)
    right, penalty = torch.cat([F[Q:], gallery.rows], dim=1), hubs + anchor / variance
    for tile in tiles_across(left, right):
        cosines = dot(query.whole[tile.rows], gallery.whole[tile.columns])
        tile.values.add_(cosines, alpha=(1 + anchor) / variance).sub_(penalty[tile.columns])
        yield tile
