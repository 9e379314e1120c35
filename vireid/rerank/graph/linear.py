"""Linear maps and group means that are fitted to features."""

import torch
from torch import Tensor

from vireid._utils.precision import dot
from vireid.rerank.graph.sparse import Sparse

# Features wider than WIDEST are worked on in their DIRECTIONS main directions.
WIDEST, DIRECTIONS = 256, 160
FEW_DIRECTIONS = 11.0  # The breadth at which `structure` is halved for being too narrow.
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
    first, *others = (dot(part.T, rows.T) for part, rows in parts)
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
    return rows if directions is None else dot(rows, directions)


def breadth(rows: Tensor) -> Tensor:
    """The number of directions in which ``rows`` spread: (tr C)² / tr C², with C = XᵀX."""
    scatter = rows.T @ rows
    return (scatter.trace() / torch.linalg.vector_norm(scatter)).nan_to_num(1).square()


def structure(breadth: float, count: int, width: int) -> float:
    """From 0 to 1: how safe it is to take the main directions of ``count`` rows for nuisance.

    It is not if they are as broad as even noise, which favours directions only by chance. Nor is it
    if they are so narrow that those directions may be a few people.
    """
    return max(0, 1 - breadth * (1 / count + 1 / width)) / (1 + (FEW_DIRECTIONS / breadth) ** 4)


def damping(covariance: Tensor) -> Tensor:
    """W with W Wᵀ = (I + covariance)⁻¹: it shrinks each direction by how much varies along it."""
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    # The unchecked form does not wait for the device, and this matrix is always positive.
    factor = torch.linalg.cholesky_ex(identity + covariance).L
    return torch.linalg.solve_triangular(factor.T, identity, upper=True)


def occurrences(codes: Tensor, count: int) -> Tensor:
    """How often each of ``range(count)`` occurs. ``bincount`` would wait for the device."""
    return codes.new_zeros(count).index_add_(0, codes, codes.new_ones(1).expand_as(codes))


class Groups:
    """Items that are grouped by their codes, which are below ``count``."""

    def __init__(self, codes: Tensor, count: int) -> None:
        self.codes, self.sizes = codes, occurrences(codes, count)[codes, None]
        self._averages = Sparse.from_lists(codes[:, None], count).T.with_unit_sums()

    def means(self, values: Tensor) -> Tensor:
        """For each row of ``values``, the mean over the rows of its group."""
        return self._averages.apply(values.contiguous())[self.codes]
