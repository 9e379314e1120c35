"""Damping the directions in which the two sides' images of one person differ."""

from typing import NamedTuple

import torch
from torch import Tensor

from vireid._cosine import dot
from vireid.rerank._blocks import row_spans
from vireid.rerank._graph import Sparse
from vireid.rerank._search import Lists
from vireid.rerank._sizes import sample

MOST_DIRECTIONS = 32
MOST_RESIDUALS = 4096


class Nuisance(NamedTuple):
    """Orthonormal ``directions`` (R, D), and the share of squared length that each loses."""

    directions: Tensor
    losses: Tensor

    def lost(self, features: Tensor) -> Tensor:
        """Coordinates whose products are what damping takes from a similarity."""
        return dot(features, self.directions) * self.losses.sqrt()

    def damp_(self, features: Tensor, lost: Tensor) -> None:
        """Change one side in place, so that plain products with the other side are damped ones."""
        removed = self.directions.T * self.losses.sqrt()
        for span in row_spans(len(features), features.shape[1], features.device):
            features[span] -= dot(lost[span], removed)


def fit_nuisance(items: Tensor, others: Tensor, matches: Tensor, count: int) -> Nuisance:
    """Whiten the ``count`` main directions of each item minus the mean of its ``matches``."""
    if len(items) > MOST_RESIDUALS:
        chosen = sample(items, MOST_RESIDUALS)
        items, matches = items[chosen], matches[chosen]
    means = Sparse.from_lists(matches, len(others)).with_unit_sums().apply(others)
    residuals = means.sub_(items)
    basis = residuals[sample(residuals, count + 8)]
    for _ in range(2):  # Subspace iteration: a full decomposition would cost more than the search.
        basis = torch.linalg.qr(dot(dot(basis, residuals), residuals.T).T).Q.T
    projected = dot(basis, residuals)
    variances, rotation = torch.linalg.eigh(dot(projected, projected))
    variances = variances[-count - 1 :].clamp_min(1e-4 * variances[-1]) + 1e-6
    return Nuisance(dot(rotation[:, -count:].T, basis.T), 1 - variances[0] / variances[1:])


def rescore(lists: Lists, rows_lost: Tensor, candidates_lost: Tensor) -> Tensor:
    """The cosines in ``lists`` after damping, without another search."""
    scores = lists.scores - lists.products(rows_lost, candidates_lost)
    row_scales, scales = (
        (1 - lost.square().sum(dim=1)).clamp_min(1e-6).rsqrt()
        for lost in (rows_lost, candidates_lost)
    )
    return scores * row_scales[:, None] * scales[lists.indices]
