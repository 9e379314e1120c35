"""Distances and pair masks within a batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from vireid._utils import check_shape, check_type
from vireid._utils.precision import autocast_off


class Pairs(NamedTuple):
    distances: Tensor
    positive: Tensor
    negative: Tensor

    def among(self, rows: Tensor) -> "Pairs":
        """Only the pairs of which the ``(B,)`` mask holds both."""
        both = rows[:, None] & rows
        return Pairs(self.distances, self.positive & both, self.negative & both)

    def mean_over_anchors(self, losses: Tensor) -> Tensor:
        """The mean over anchors with both a positive and a negative; zero if there is none."""
        usable = self.positive.any(1) & self.negative.any(1)
        # A product, not a selection, so that NaN features still show in the loss.
        return (losses * usable).sum() / usable.sum().clamp(min=1)


def full_precision(name: str, features: Tensor) -> Tensor:
    """A (B, D) matrix in at least float32."""
    check_type(name, features, Tensor)
    check_shape(name, features, "(B, D), not empty", features.ndim == 2 and features.numel() > 0)
    return features.to(torch.promote_types(features.dtype, torch.float32))


def check_labels(labels: Tensor, batch_size: int) -> None:
    check_type("labels", labels, Tensor)
    check_shape("labels", labels, (batch_size,))
    # Judged by type, since reading values would wait for the device. float64 is exact to 9e15.
    if labels.is_complex() or (labels.is_floating_point() and labels.dtype != torch.float64):
        raise TypeError(
            f"labels must be integers, got {labels.dtype}, which rounds large identities together; "
            "keep them as integers from the start"
        )


def class_numbers(labels: Tensor, batch_size: int) -> Tensor:
    """Labels as cross-entropy wants them."""
    check_labels(labels, batch_size)
    if labels.is_floating_point():
        raise TypeError(f"labels must be whole class numbers, got {labels.dtype}")
    return labels.long()


def batch_pairs(features: Tensor, labels: Tensor) -> Pairs:
    """Euclidean distances, and who is whose positive (never itself) and negative."""
    features = full_precision("features", features)
    check_labels(labels, features.shape[0])
    centred = features - features.mean(0).detach()  # A common offset would cost digits below.
    with autocast_off(features):
        products = centred @ centred.T
    itself = torch.eye(labels.shape[0], dtype=torch.bool, device=labels.device)
    # Not diagonal(), whose gradient torch 2.14's compiler gets wrong here.
    lengths = products.where(itself, 0).sum(1)
    distances = (lengths[:, None] + lengths - 2 * products).clamp(min=1e-12).sqrt()
    same = labels[:, None] == labels
    return Pairs(distances, same & ~itself, ~same)


def centres_of(features: Tensor, together: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's group mean, which keeps shapes static, and which rows are first in their group."""
    with autocast_off(features):
        centres = together.to(features.dtype) @ features / together.sum(1, keepdim=True)
    return centres, ~together.tril(-1).any(1)
