"""Removing what all the images of a modality, or of a camera, have in common."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vireid.rerank._blocks import row_spans
from vireid.rerank._graph import Sparse
from vireid.rerank._search import best_of, tiles_across

Centre = Literal["none", "own mean", "camera means", "other side's mean"]

# The mean of a few people is their identity, and must stay. Such a group is small, or varies
# less than the others do.
FEWEST_ROWS = 48
LEAST_RELATIVE_VARIANCE = 0.9
# Images of n people have a concentration of up to 1 / n.
FEW_PEOPLE = 0.08


class Groups(NamedTuple):
    """The size and mean of each camera's unit features, on one side."""

    counts: Tensor
    means: Tensor

    @staticmethod
    def of(features: Tensor, cameras: Tensor) -> "Groups":
        counts = cameras.bincount()
        members = Sparse.from_lists(cameras[:, None], len(counts)).T
        return Groups(counts, members.apply(features) / counts[:, None])

    @property
    def mean(self) -> Tensor:
        return self._average(self.means)

    @property
    def variance(self) -> float:
        return float(_variances(self.mean))

    @property
    def substantial(self) -> bool:
        return int(self.counts.sum()) >= FEWEST_ROWS and self.variance > 1e-5

    def offsets(self, other: "Groups") -> tuple[Centre, Tensor]:
        """Each camera's own mean where it varies as much as is usual, and otherwise the side's."""
        usual = torch.maximum(*(side._average(_variances(side.means)) for side in (self, other)))
        least = LEAST_RELATIVE_VARIANCE * usual * self.variance / max(self.variance, other.variance)
        varied = (self.counts[:, None] >= FEWEST_ROWS) & (_variances(self.means) >= least + 1e-5)
        by_camera = len(self.counts) > 1 and varied.any()
        return "camera means" if by_camera else "own mean", self.means.where(varied, self.mean)

    def _average(self, values: Tensor) -> Tensor:
        return (values * self.counts[:, None]).sum(dim=0, keepdim=True) / self.counts.sum()


def _variances(means: Tensor) -> Tensor:
    return 1 - means.square().sum(dim=1, keepdim=True)


def concentration(rows: Tensor, origin: Tensor) -> float:
    """The mean cosine between different ``rows``, seen from ``origin``."""
    square = float(normalize_(rows - origin).sum(dim=0).square().sum())
    return (square - len(rows)) / max(len(rows) * (len(rows) - 1), 1)


def choose_offsets(
    query: Groups, probes: Tensor, gallery: Groups, items: Tensor
) -> list[tuple[Centre, Tensor]]:
    """What to subtract from each camera of both sides: the most specific mean that is safe.

    ``probes`` are some of the queries and ``items`` is the gallery, both not yet centred.
    """
    if not (query.substantial and gallery.substantial):
        return [("none", torch.zeros_like(side.means)) for side in (query, gallery)]
    choices = [query.offsets(gallery), gallery.offsets(query)]
    if query.variance < LEAST_RELATIVE_VARIANCE * gallery.variance:
        # A modality's offset also lowers the variance, but leaves the matches varied.
        matches = best_of(tiles_across(probes - gallery.mean, items), 1).indices[:, 0]
        if concentration(items[matches], gallery.mean) >= FEW_PEOPLE:
            choices[0] = "other side's mean", gallery.mean.expand_as(query.means)
    return choices


def centre_(features: Tensor, offsets: Tensor, cameras: Tensor) -> Tensor:
    """Subtract each row's offset and restore unit length, in place."""
    for span in row_spans(len(features), features.shape[1], features.device):
        features[span] -= offsets.index_select(0, cameras[span])
    return normalize_(features)


def normalize_(features: Tensor) -> Tensor:
    return features.div_(torch.linalg.vector_norm(features, dim=1, keepdim=True).clamp_min(1e-12))
