"""What the default method measures, without labels, to decide how far each step may go."""

from typing import NamedTuple

import torch
from torch import Tensor

from vireid.rerank._core.edges import Edges
from vireid.rerank._core.linear import LEAST_VARIANCE, occurrences, structure
from vireid.rerank._sides import Side

CHANCE = 0.05  # Added to both shares in `consistency`, since a small set may leave one at zero.
USUAL_TRUST = 0.125  # Scales trust; at a trust of 1, smoothed and plain features count alike.
ENOUGH_PEOPLE = 60.0  # The number of people queried at which `evidence` is one half.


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
    match = across.best(s_across.sub(across.at_ends(best), alpha=0.5))
    closest, nearest = s_own.max(dim=1, keepdim=True)
    Q, (G, D) = len(query.rows), gallery.rows.shape
    measures = (
        consistency(match, own.ends.gather(1, nearest)),
        occurrences(match[:Q, 0], len(match)).square().sum(dtype=torch.float32),
        torch.linalg.vector_norm(P[:Q].mean(dim=0)),
        query.breadth,
        gallery.breadth,
        (closest.clamp_min(-1) - best).mean(),
        torch.linalg.vector_norm(X),
    )
    # One wait for the device.
    trust, pairs, common, b_q, b_g, gap, length = torch.stack(measures).tolist()
    n = people(pairs / Q**2, common * query.is_centred, b_q / b_g)
    evidence, coverage = n / (n + ENOUGH_PEOPLE), min(1, 2 * n / G)
    variance = max(length**2 / len(X), LEAST_VARIANCE)
    return Measures(trust, evidence, coverage, gap, structure(b_g, G, D), variance)


def consistency(match: Tensor, nearest: Tensor) -> Tensor:
    """trust = (a + CHANCE)² / (m + CHANCE) / USUAL_TRUST: are neighbours the same person?

    a is the share of items that have the same match as their nearest neighbour, as two images of a
    person do. m is the share that are their own match's match, as lone images are.
    """
    items = torch.arange(len(match), device=match.device)[:, None]
    tests = torch.cat([match == match.take(nearest), items == match.take(match)], dim=1)
    a, m = tests.mean(dim=0, dtype=torch.float32).add_(CHANCE)
    return a.square() / (USUAL_TRUST * m)


def people(collisions: float, common: float, relative_breadth: float) -> float:
    """n = 1 / (the chance that two queries show one person).

    That chance is seen in how often their matches collide, and in the length of the mean that
    centring left them in common. Frames of a video split one match into many, so the first is
    raised by as much as the queries are narrower than the gallery.
    """
    return 1 / (collisions / min(1, relative_breadth) + common**2)
