"""Removing what all the images of a modality, or of a camera, have in common."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vireid.rerank._blocks import row_spans
from vireid.rerank._graph import Sparse

Centre = Literal["none", "own mean", "camera means", "other side's mean"]

# The mean of a few people is their identity, and must stay. Such a group is small, or varies
# less than the other groups do.
FEWEST_ROWS = 48
LEAST_RELATIVE_VARIANCE = 0.8


class Groups(NamedTuple):
    """The size and mean of each camera's unit features, on one side."""

    counts: Tensor
    means: Tensor

    @staticmethod
    def of(features: Tensor, cameras: Tensor) -> "Groups":
        counts = cameras.bincount()
        members = Sparse.from_lists(cameras[:, None], len(counts)).T
        return Groups(counts, members.apply(features) / counts[:, None])

    def average(self, values: Tensor) -> Tensor:
        return (values * self.counts[:, None]).sum(dim=0, keepdim=True) / self.counts.sum()

    def joined(self) -> "Groups":
        return Groups(self.counts.sum()[None], self.average(self.means))

    def variances(self) -> Tensor:
        return 1 - self.means.square().sum(dim=1, keepdim=True)

    def varied(self, other: "Groups") -> Tensor:
        """Which groups hold enough different people for their mean to be a mere offset."""
        usual = torch.maximum(*(side.average(side.variances()) for side in (self, other)))
        least = (LEAST_RELATIVE_VARIANCE * usual).clamp_min(1e-5)
        return (self.counts[:, None] >= FEWEST_ROWS) & (self.variances() >= least)


def choose_offsets(own: Groups, other: Groups) -> tuple[Centre, Tensor]:
    """What to subtract from each camera of one side: the most specific mean that is safe."""
    own_side, other_side = own.joined(), other.joined()
    centre: Centre = "none"
    offset = torch.zeros_like(own_side.means)
    if own_side.varied(other_side):
        centre, offset = "own mean", own_side.means
    elif other_side.varied(own_side):
        centre, offset = "other side's mean", other_side.means
    varied = own.varied(other) & (len(own.counts) > 1)
    return "camera means" if varied.any() else centre, own.means.where(varied, offset)


def centre_(features: Tensor, offsets: Tensor, cameras: Tensor) -> Tensor:
    """Subtract each row's offset and restore unit length, in place."""
    for span in row_spans(len(features), features.shape[1], features.device):
        features[span] -= offsets.index_select(0, cameras[span])
    return normalize_(features)


def normalize_(features: Tensor) -> Tensor:
    return features.div_(torch.linalg.vector_norm(features, dim=1, keepdim=True).clamp_min(1e-12))
