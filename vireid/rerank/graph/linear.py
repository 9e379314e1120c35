"""Linear maps and group means that are fitted to features."""

import torch
from torch import Tensor

from vireid.rerank.graph.sparse import Sparse

# Features wider than WIDEST are worked on in their DIRECTIONS main directions.
WIDEST, DIRECTIONS = 256, 160
# The floor on the variance of unit features. Dividing by less would only magnify rounding.
LEAST_VARIANCE = 1e-4


def main_directions(*sets: Tensor) -> Tensor | None:
    """Orthonormal rows that span the mean and most of the variance; None for narrow features.

    It is one step of subspace iteration, from sums of columns. A full decomposition would cost
    more than all of the re-ranking.
    """
    if sets[0].shape[1] <= WIDEST:
        return None
    sums = torch.cat([_column_sums(rows, DIRECTIONS - 1) for rows in sets])
    weights = torch.nn.functional.pad(sums - sums.mean(dim=0), (1, 0), value=1.0)
    parts = zip(weights.split([len(rows) for rows in sets]), sets, strict=True)
    first, *others = (part.T @ rows for part, rows in parts)
    spanning = sum(others, first)
    # If the features span fewer directions than are kept, this picks the rest, and not rounding.
    spanning.diagonal().add_(1e-5 * len(sums))
    return torch.linalg.qr(spanning.T).Q.T


def _column_sums(rows: Tensor, count: int) -> Tensor:
    """Column j is added into sum j modulo ``count``."""
    whole = rows.shape[1] // count * count
    sums = rows[:, :whole].unflatten(1, (-1, count)).sum(dim=1)
    sums[:, : rows.shape[1] - whole].add_(rows[:, whole:])
    return sums


def project(rows: Tensor, directions: Tensor | None) -> Tensor:
    return rows if directions is None else rows @ directions.T


def damping(covariance: Tensor, strength: float) -> Tensor:
    """W with W Wᵀ = (I + strength · covariance)⁻¹: it shrinks each direction by its variance."""
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    # The unchecked form does not wait for the device, and this matrix is always positive.
    factor = torch.linalg.cholesky_ex(identity.add(covariance, alpha=strength)).L
    return torch.linalg.solve_triangular(factor.T, identity, upper=True)


def group_means(values: Tensor, codes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the weighted mean over the rows with its code, and their total weight."""
    members = Sparse.from_lists(codes[:, None], int(codes.max()) + 1, weights).T
    sizes = members.apply(torch.ones_like(weights))[codes]
    return members.apply(values.contiguous())[codes] / sizes, sizes
