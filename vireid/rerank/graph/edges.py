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
    counts: Tensor  # How much each far end counts. A filler does not.

    @staticmethod
    def of(lists: list[Tensor], fillers: list[int], length: int, counts: Tensor) -> "Edges":
        """Stack ``lists``. One that is too short is filled with items from its filler upwards."""
        if all(part.shape[1] == length for part in lists):
            ends = torch.cat(lists).sort().values
            return Edges(ends, counts.new_zeros(ends.shape), counts.take(ends))
        spare = torch.arange(length, device=lists[0].device)
        filled, masks = [], []
        for part, first in zip(lists, fillers, strict=True):
            filled.append(torch.cat([part, (first + spare).expand(len(part), -1)], 1)[:, :length])
            masks.append((spare < part.shape[1]).expand(len(part), -1))
        ends, order = torch.cat(filled).sort()
        real = torch.cat(masks).gather(1, order)
        return Edges(ends, (~real).float() * ABSENT, counts.take(ends) * real)

    @cached_property
    def _shares(self) -> Tensor:
        return self.counts / self.counts.sum(dim=1, keepdim=True).clamp_min(1e-12)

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
        return torch.bmm(values[:, None], self._shares[:, :, None])[:, 0]

    def at_ends(self, values: Tensor) -> Tensor:
        """``(N, 1)`` values of the items, as ``(N, K)`` values of each edge's far end."""
        return values.take(self.ends)

    def best(self, values: Tensor) -> Tensor:
        """``(N, 1)`` far ends of the edges with the highest values."""
        return self.ends.gather(1, values.argmax(dim=1, keepdim=True))

    def sum(self, weights: Tensor, features: Tensor) -> Tensor:
        """``(N, D)`` weighted sums of the far ends' features."""
        offsets = self._pairs.crow_indices()
        graph = Sparse(offsets, self.ends.flatten(), weights.flatten(), len(features))
        return graph.apply(features)
