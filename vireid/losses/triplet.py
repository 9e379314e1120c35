"""The batch-hard triplet loss, on images and on the centres of each modality."""

import torch
from torch import Tensor, nn

from vireid._utils.arrays import check_infrared
from vireid.losses.pairs import Pairs, batch_pairs, centres_of, check_labels, full_precision


def triplet_loss(features: Tensor, labels: Tensor, *, margin: float = 0.3) -> Tensor:
    r"""The batch-hard triplet loss, with which CRI is trained.

    .. math:: L = \operatorname{mean}_i\,
              \big[\max_{j \in P_i} d_{ij} - \min_{k \in N_i} d_{ik} + m\big]_+

    :math:`d` is Euclidean distance. Anchors without a positive or a negative are left out of the
    mean, and a batch of only such anchors gives zero.

    Args:
        features: ``(B, D)``, before any BNNeck or normalisation.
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


class _WithMargin(nn.Module):
    def __init__(self, *, margin: float = 0.3) -> None:
        super().__init__()
        check_margin(margin)
        self.margin = margin

    def extra_repr(self) -> str:
        return f"margin={self.margin}"


class TripletLoss(_WithMargin):
    """:func:`triplet_loss` as a module.

    Example:
        >>> import torch
        >>> TripletLoss(margin=0.5)(torch.zeros(4, 8), torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The loss of ``(B, D)`` features with ``(B,)`` labels."""
        return triplet_loss(features, labels, margin=self.margin)


def hetero_centre_triplet_loss(
    features: Tensor, labels: Tensor, infrared: Tensor, *, margin: float = 0.3
) -> Tensor:
    r"""A batch-hard triplet loss on each identity's two modality means (arXiv:2008.06223).

    .. math:: L = \operatorname{mean}_{i,\,a}\, \big[\lVert c_i^a - c_i^{\bar a} \rVert_2
              - \min_{j \ne i,\, b} \lVert c_i^a - c_j^b \rVert_2 + m\big]_+

    :math:`c_i^a` is the mean feature of identity :math:`i` in modality :math:`a`, and
    :math:`\bar a` is the other modality. Each centre counts once, however many images it has, and
    the batch may come in any order. An identity seen in one modality serves only as a negative. A
    batch with no centre that has both a positive and a negative gives zero.

    Args:
        features: ``(B, D)``, before any BNNeck or normalisation.
        infrared: ``(B,)`` bool.
        margin: :math:`m`.

    Example:
        >>> import torch
        >>> features, labels = torch.tensor([[0.0], [2.0], [3.0], [4.0]]), torch.arange(4) // 2
        >>> hetero_centre_triplet_loss(features, labels, torch.tensor([True, False, False, True]))
        tensor(0.4000)
    """
    check_margin(margin)
    features = full_precision("features", features)
    check_labels(labels, features.shape[0])
    check_infrared(infrared, features.shape[0])
    together = (labels[:, None] == labels) & (infrared[:, None] == infrared)
    centres, first = centres_of(features, together)
    return batch_hard(batch_pairs(centres, labels).among(first), margin)


class HeteroCentreTripletLoss(_WithMargin):
    """:func:`hetero_centre_triplet_loss` as a module.

    Example:
        >>> import torch
        >>> labels, infrared = torch.tensor([0, 0, 1, 1]), torch.tensor([True, False, True, False])
        >>> HeteroCentreTripletLoss(margin=0.5)(torch.zeros(4, 8), labels, infrared)
        tensor(0.5000)
    """

    def forward(self, features: Tensor, labels: Tensor, infrared: Tensor) -> Tensor:
        """The loss of ``(B, D)`` features with ``(B,)`` labels and modalities."""
        return hetero_centre_triplet_loss(features, labels, infrared, margin=self.margin)
