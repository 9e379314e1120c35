"""How the default method starts: each set in the main directions, centred, with its neighbours."""

from functools import cached_property

import torch
from torch import Tensor

from vireid._cosine import spans
from vireid.rerank._core.blocks import block_size, normalize_
from vireid.rerank._core.edges import Edges
from vireid.rerank._core.linear import Groups, breadth, main_directions, project
from vireid.rerank._core.search import search_across, search_within, tiles_across

NEIGHBOURS = 32  # Each item has this many edges within its own set, and as many to the other.
# `centre` removes a share of each group's mean, and that share is the sigmoid of a sum of terms.
SET_PRIOR = 4.6  # The constant term for a whole set: with no other, 99% of its mean is removed.
CAMERA_PRIOR = 0.9  # The same for one camera's images: 71%.
BREADTH = 4.8  # The weight of log(this set's breadth / the other's); more breadth, more people.
FIT = 42.0  # The weight of log(the factor by which removing the mean improves the matches).
ENOUGH_IMAGES = 20.0  # The number of a camera's images at which its share is halved.


class Side:
    """The queries or the gallery, with all that does not depend on the other."""

    def __init__(self, whole: Tensor, directions: Tensor | None, centre: bool) -> None:
        self.whole, self.rows = whole, project(whole, directions)
        self.is_centred = centre
        self.mean = self.rows.mean(dim=0, keepdim=True)
        centred = self.rows - self.mean if centre else self.rows
        self.lengths = torch.linalg.vector_norm(centred, dim=1, keepdim=True)
        self.centred = centred / self.lengths.clamp_min(1e-12)
        self.breadth = breadth(self.centred)
        self.neighbours = search_within(self.centred, NEIGHBOURS + 1).indices[:, 1:]


class Sides:
    """Pairs the queries with one gallery after another."""

    def __init__(self, query: Tensor, centre: bool) -> None:
        self.query, self.centre = query, centre

    def with_gallery(self, gallery: Tensor) -> tuple[Side, Side]:
        # Many queries settle the main directions whatever a far smaller gallery holds.
        many = len(self.query) >= max(1024, 4 * len(gallery))
        directions, query = self._queries_alone if many else self._queries_with(gallery)
        return query, Side(gallery, directions, self.centre)

    @cached_property
    def _queries_alone(self) -> tuple[Tensor | None, Side]:
        return self._queries_with()

    def _queries_with(self, *gallery: Tensor) -> tuple[Tensor | None, Side]:
        directions = main_directions(self.query, *gallery)
        return directions, Side(self.query, directions, self.centre)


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
            groups = Groups(cameras[span], camera_count)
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
