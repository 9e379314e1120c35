"""Neighbour lists that are searched once, and then rescored as the features change."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vireid.rerank.graph.sparse import Sparse, pair_dots, pattern

ABSENT = -1e4  # The bias of an edge that only fills up a list: far below any cosine.


@dataclass(frozen=True, eq=False)
class Edges:
    """K edges from each of N items to others among them. Some may only fill up a short list."""

    ends: Tensor  # (N, K), rising along each row.
    bias: Tensor  # Added to the similarities. A filler's keeps it out of every maximum.
    shares: Tensor | None = None  # Each edge's weight in a mean, if fillers must have none.

    @staticmethod
    def of(lists: list[Tensor], fillers: list[int], length: int) -> "Edges":
        """Stack ``lists``. One that is too short is filled with items from its filler upwards."""
        if all(part.shape[1] == length for part in lists):
            ends = torch.cat(lists).sort().values
            return Edges(ends, torch.zeros_like(ends, dtype=torch.float32))
        spare = torch.arange(length, device=lists[0].device)
        filled, masks = [], []
        for part, first in zip(lists, fillers, strict=True):
            filled.append(torch.cat([part, (first + spare).expand(len(part), -1)], 1)[:, :length])
            masks.append((spare < part.shape[1]).expand(len(part), -1))
        ends, order = torch.cat(filled).sort()
        real = torch.cat(masks).gather(1, order).float()
        return Edges(ends, ABSENT * (1 - real), real / real.sum(dim=1, keepdim=True).clamp_min(1))

    @cached_property
    def _pairs(self) -> Tensor:
        count, length = self.ends.shape
        offsets = torch.arange(0, count * length + 1, length, device=self.ends.device)
        return pattern(Sparse(offsets, self.ends.flatten(), self.bias.flatten(), count))

    def discounting_same_camera(self, cameras: Tensor, margin: Tensor | float) -> "Edges":
        """s_ij ← s_ij − margin · (m_ij − mean_j m_ij), with m_ij = 1 within a camera.

        A near-duplicate from the same camera teaches less than a likeness from another.
        """
        same = (cameras[:, None] == cameras[self.ends]).float()
        return replace(self, bias=self.bias - margin * (same - self.mean(same)))

    def similarities(self, features: Tensor) -> Tensor:
        """``(N, K)`` products of each edge's two ends, plus its bias."""
        return pair_dots(self._pairs, features).view(self.ends.shape)

    def mean(self, values: Tensor) -> Tensor:
        """``(N, 1)`` means of ``(N, K)`` values."""
        if self.shares is None:
            return values.mean(dim=1, keepdim=True)
        return (values * self.shares).sum(dim=1, keepdim=True)

    def at_ends(self, values: Tensor) -> Tensor:
        """``(N, 1)`` values of the items, as ``(N, K)`` values of each edge's far end."""
        return values.take(self.ends)

    def weigh(self, s: Tensor, bars: Tensor, sharpness: float, log_odds: Tensor | float) -> Tensor:
        """w_ij = σ(log_odds + sharpness · (s_ij − (θ_i + θ_j) / 2)), for ``(N, 1)`` bars θ."""
        lead = s.sub(self.at_ends(bars).add_(bars), alpha=0.5)
        return lead.mul_(sharpness).add_(log_odds).sigmoid_()

    def sum(self, weights: Tensor, features: Tensor) -> Tensor:
        """``(N, D)`` weighted sums of the far ends' features."""
        offsets = self._pairs.crow_indices()
        graph = Sparse(offsets, self.ends.flatten(), weights.flatten(), len(features))
        return graph.apply(features)
