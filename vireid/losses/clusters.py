"""Losses that draw each identity's features into a cluster of its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vireid.losses.pairs import batch_pairs, centres_of, check_labels, full_precision
from vireid.losses.triplet import check_margin


def contrastive_loss(features: Tensor, labels: Tensor, *, temperature: float = 0.1) -> Tensor:
    r"""The supervised contrastive loss (arXiv:2004.11362, Eq. 2).

    .. math:: L = -\operatorname{mean}_i \operatorname{mean}_{j \in P_i}\,
              \log \operatorname{softmax}_{k \ne i}\big(\cos(f_i, f_k) / \tau\big)_j

    Anchors without a positive or a negative are left out of the mean.

    Args:
        features: ``(B, D)``, best taken after the BNNeck.
        temperature: :math:`\tau`.

    Example:
        >>> import torch
        >>> contrastive_loss(torch.ones(4, 8), torch.tensor([0, 0, 1, 1]))
        tensor(1.0986)
    """
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature}")
    pairs = batch_pairs(F.normalize(full_precision("features", features)), labels)
    scores = (1 - pairs.distances.square() / 2) / temperature
    scores = scores.where(pairs.positive | pairs.negative, torch.finfo(scores.dtype).min)
    matches = scores.log_softmax(1).where(pairs.positive, 0)
    return pairs.mean_over_anchors(-matches.sum(1) / pairs.positive.sum(1).clamp(min=1))


def centre_separation_loss(features: Tensor, labels: Tensor, *, margin: float = 0.7) -> Tensor:
    r"""Pull features to their identity's centre, and keep the centres apart (SAAI, ICCV 2023).

    .. math:: L = \operatorname{mean}_i \lVert f_i - c_{y_i} \rVert_2
              + \operatorname{mean}_{a \ne b} \big[m - \lVert c_a - c_b \rVert_2\big]_+

    Args:
        features: ``(B, D)``. The margin is in their units, and suits those of unit length.
        margin: :math:`m`.

    Example:
        >>> import torch
        >>> centre_separation_loss(torch.zeros(4, 8), torch.tensor([0, 0, 1, 1]))
        tensor(0.7000)
    """
    check_margin(margin)
    features = full_precision("features", features)
    check_labels(labels, features.shape[0])
    centres, first = centres_of(features, labels[:, None] == labels)
    pairs = batch_pairs(centres, labels).among(first)
    crowding = (margin - pairs.distances).relu() * pairs.negative
    spread = torch.linalg.vector_norm(features - centres, dim=1)
    return spread.mean() + crowding.sum() / pairs.negative.sum().clamp(min=1)
