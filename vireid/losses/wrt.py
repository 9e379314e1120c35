"""The weighted regularised triplet loss."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vireid._utils import check_choice
from vireid.losses.pairs import Pairs, batch_pairs

Form = Literal["paper", "agw", "caj"]
FORMS = ("paper", "agw", "caj")
CAJ_CEILING = 88


def wrt_loss(features: Tensor, labels: Tensor, *, form: Form = "paper") -> Tensor:
    r"""The weighted regularised triplet loss (ScRL, Eq. 3).

    .. math::

        L = \operatorname{mean}_i\, \operatorname{softplus}\Big(
            \sum_{j \in P_i} w^+_{ij} d_{ij} - \sum_{k \in N_i} w^-_{ik} d_{ik}\Big),\quad
        w^+_i = \operatorname{softmax}_{P_i}(d_i),\quad w^-_i = \operatorname{softmax}_{N_i}(-d_i)

    :math:`d` is Euclidean distance. An anchor is not its own positive. Anchors without a positive
    or a negative are left out of the mean, and a batch of only such anchors gives zero.

    Args:
        features: ``(B, D)``, before any BNNeck or normalisation.
        form: ``"agw"`` is the form behind most published figures. There every anchor counts and is
            its own positive, and :math:`10^{-6}` is added to each softmax's denominator, so the
            negatives' weights fade away at distances beyond about 14. ``"caj"`` has AGW's weights,
            and replaces the softplus's argument :math:`\delta` with
            :math:`\operatorname{sign}(\delta) \min(\delta^2, 88)`.

    Example:
        >>> import torch
        >>> wrt_loss(torch.tensor([[0.0], [1.0], [3.0], [4.0]]), torch.tensor([0, 0, 1, 1]))
        tensor(0.1731)
    """
    check_choice("form", form, FORMS)
    pairs = batch_pairs(features, labels)
    if form == "agw":
        return F.softplus(_agw_gaps(pairs)).mean()
    if form == "caj":
        gaps = _agw_gaps(pairs)
        return F.softplus(gaps.sign() * gaps.square().clamp(max=CAJ_CEILING)).mean()
    distances, lowest = pairs.distances, torch.finfo(pairs.distances.dtype).min
    positive = distances.where(pairs.positive, lowest).softmax(1)
    negative = (-distances).where(pairs.negative, lowest).softmax(1)
    return pairs.mean_over_anchors(F.softplus(((positive - negative) * distances).sum(1)))


def _agw_gaps(pairs: Pairs) -> Tensor:
    """Each anchor's weighted positive distance less its weighted negative distance."""

    def weights(scores: Tensor) -> Tensor:
        powers = scores.exp()
        return powers / (powers.sum(1, keepdim=True) + 1e-6)

    within = pairs.distances.masked_fill(pairs.negative, -torch.inf)
    positive = weights(within - within.amax(1, keepdim=True))
    negative = weights((-pairs.distances).where(pairs.negative, -torch.inf))
    return ((positive - negative) * pairs.distances).sum(1)


class WRTLoss(nn.Module):
    """:func:`wrt_loss` as a module.

    Example:
        >>> import torch
        >>> WRTLoss()(torch.zeros(4, 8), torch.tensor([0, 0, 1, 1]))
        tensor(0.6931)
    """

    def __init__(self, *, form: Form = "paper") -> None:
        super().__init__()
        check_choice("form", form, FORMS)
        self.form = form

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The loss of ``(B, D)`` features with ``(B,)`` labels."""
        return wrt_loss(features, labels, form=self.form)

    def extra_repr(self) -> str:
        return f"form={self.form!r}"
