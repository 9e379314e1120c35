"""The batch-hard triplet loss."""

import torch
from torch import Tensor, nn

from vireid.losses._pairs import Pairs, batch_pairs


def triplet_loss(features: Tensor, labels: Tensor, *, margin: float = 0.3) -> Tensor:
    r"""The batch-hard triplet loss, with which CRI is trained.

    .. math:: L = \operatorname{mean}_i\,
              \big[\max_{j \in P_i} d_{ij} - \min_{k \in N_i} d_{ik} + m\big]_+

    :math:`d` is Euclidean distance. Anchors without a positive or a negative are left out of the
    mean, and a batch of only such anchors gives zero.

    Args:
        features: ``(B, D)``, before any BNNeck or normalisation.
        labels: ``(B,)`` identities, as integers.
        margin: :math:`m`. The HHCR paper states none.

    Example:
        >>> import torch
        >>> triplet_loss(torch.tensor([[0.0], [2.0], [3.0], [4.0]]), torch.tensor([0, 0, 1, 1]))
        tensor(0.4000)
    """
    check_margin(margin)
    return batch_hard(batch_pairs(features, labels), margin)


def batch_hard(pairs: Pairs, margin: float) -> Tensor:
    hardest_positive = pairs.distances.where(pairs.positive, 0).amax(1)
    hardest_negative = pairs.distances.where(pairs.negative, torch.inf).amin(1)
    return pairs.mean_over_anchors((hardest_positive - hardest_negative + margin).relu())


def check_margin(margin: float) -> None:
    if not 0 <= margin < torch.inf:
        raise ValueError(f"margin must be a finite number of at least 0, got {margin}")


class TripletLoss(nn.Module):
    """:func:`triplet_loss` as a module.

    Example:
        >>> import torch
        >>> TripletLoss(margin=0.5)(torch.zeros(4, 8), torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    def __init__(self, *, margin: float = 0.3) -> None:
        super().__init__()
        check_margin(margin)
        self.margin = margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The loss of ``(B, D)`` features with ``(B,)`` labels."""
        return triplet_loss(features, labels, margin=self.margin)

    def extra_repr(self) -> str:
        return f"margin={self.margin}"
