"""How the default method starts: each set in the main directions, centred, with its neighbours."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from vireid._cosine import spans
from vireid.rerank._core.blocks import block_size, normalize_
from vireid.rerank._core.edges import Edges
from vireid.rerank._core.linear import breadth, group_means, main_directions, project
from vireid.rerank._core.search import search_across, search_within

NEIGHBOURS = 32  # Within an item's set, and again in the other.
# Log-odds that a mean is an offset and not a person: of a set, and of a camera.
SET_PRIOR, CAMERA_PRIOR = 4.6, 0.9
# What those odds gain from a set's relative breadth, and from a better fit.
BREADTH, FIT = 4.8, 42.0


class Side:
    """The queries or the gallery, with all that does not depend on the other."""

    def __init__(self, whole: Tensor, directions: Tensor | None, centre: bool) -> None:
        self.whole, self.rows = whole, project(whole, directions)
        self.mean = self.rows.mean(dim=0, keepdim=True)
        self.centred = normalize_(self.rows - self.mean if centre else self.rows.clone())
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
    lead = BREADTH * (query.breadth / gallery.breadth).log()
    for side, other, prior, span in (
        (query, gallery, SET_PRIOR + lead, slice(Q)),
        (gallery, query, SET_PRIOR - lead, slice(Q, None)),
    ):
        c, _ = _toward_own_mean(side, other, other.mean, prior, partial(torch.mean, dim=0))
        if cameras is not None:
            average = partial(group_means, groups=cameras[span])
            c, share = _toward_own_mean(side, other, c, CAMERA_PRIOR, average)
            shares.append(share)
        rows.append(side.rows - c)
    return torch.cat(rows), torch.cat(shares) if shares else 1.0


def _toward_own_mean(
    side: Side,
    other: Side,
    broader: Tensor,
    prior: Tensor | float,
    average: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """c = broader + ρ · (own − broader), and ρ = σ(prior + FIT · log(fit(own) / fit(broader))).

    A mean's fit is the group's average cosine with its best matches, once that mean is removed.
    """
    means = torch.stack(torch.broadcast_tensors(average(side.rows), broader))
    both = normalize_((side.rows - means).flatten(0, 1))
    blocks = spans(len(both), block_size(both.device) // (4 * len(other.rows)))
    best = torch.cat([(both[block] @ other.centred.T).amax(dim=1) for block in blocks])
    gain = average(best.view(2, -1).T).clamp_min(1e-6).log().diff().mul(-FIT)
    share = gain.add(prior).sigmoid()
    return means[1].lerp(means[0], share), share


def find_edges(query: Side, gallery: Side, P: Tensor) -> tuple[Edges, Edges]:
    """From each item to its nearest in its own set, and to its nearest in the other."""
    Q, length = len(query.rows), min(NEIGHBOURS, len(P) - 1)
    forward, backward = search_across(P[:Q], P[Q:], NEIGHBOURS)
    return (
        Edges.of([query.neighbours, gallery.neighbours + Q], [Q, 0], length),
        Edges.of([forward.indices + Q, backward.indices], [0, Q], length),
    )
