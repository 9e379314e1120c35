"""What the default method measures, without labels, to decide how far each step may go."""

from typing import NamedTuple

import torch
from torch import Tensor

from vireid.rerank._core.edges import Edges
from vireid.rerank._sides import Side

CHANCE = 0.05  # Added to measured shares, which small sets may leave at zero.
USUAL_TRUST = 0.125  # Where smoothed and plain features count alike.
ENOUGH_PEOPLE = 60.0  # With this many people queried, evidence is one half.


class Measures(NamedTuple):
    trust: float  # That neighbours are one person; about 1 when in doubt.
    evidence: float  # From 0 to 1, by the number of people queried.
    coverage: float  # From 0 to 1, by the share of the gallery that they match.
    gap: float  # How much closer an item's own set comes than the other, in cosine.
    variance: float  # Of the centred features.


def measure(
    query: Side,
    gallery: Side,
    X: Tensor,
    own: Edges,
    s_own: Tensor,
    across: Edges,
    s_across: Tensor,
    best: Tensor,
) -> Measures:
    """An item's match is the j with the highest s_ij − best_j / 2, which passes over hubs."""
    match = across.best(s_across.sub(across.at_ends(best), alpha=0.5))
    closest, nearest = s_own.max(dim=1, keepdim=True)
    measures = (
        consistency(match, own.ends.gather(1, nearest)),
        people(match[: len(query.rows), 0], query, gallery),
        (closest.clamp_min(-1) - best).mean(),
        torch.linalg.vector_norm(X),
    )
    trust, n, gap, length = torch.stack(measures).tolist()  # One wait for the device.
    evidence, coverage = n / (n + ENOUGH_PEOPLE), min(1, 2 * n / len(gallery.rows))
    return Measures(trust, evidence, coverage, gap, max(length**2 / len(X), 1e-6))


def consistency(match: Tensor, nearest: Tensor) -> Tensor:
    """trust = (a + CHANCE)² / (m + CHANCE) / USUAL_TRUST: are neighbours the same person?

    a is the share of items that have the same match as their nearest neighbour, as two images of a
    person do. m is the share that are their own match's match, as lone images are.
    """
    items = torch.arange(len(match), device=match.device)[:, None]
    tests = torch.cat([match == match.take(nearest), items == match.take(match)], dim=1)
    a, m = tests.mean(dim=0, dtype=torch.float32).add_(CHANCE)
    return a.square() / (USUAL_TRUST * m)


def people(matches: Tensor, query: Side, gallery: Side) -> Tensor:
    """n = 1 / Σ_g (share of the queries that match g)²: the number of different matches.

    Frames of a video split one match into many, so n is cut by as much as the queries are narrower
    than the gallery.
    """
    narrowness = (query.breadth / gallery.breadth).clamp_max(1)
    return narrowness * len(matches) ** 2 / matches.bincount().square().sum()
