"""The batch-normalisation neck."""

from torch import Tensor, nn

from vireid._checks import check_count, check_type


class BNNeck(nn.BatchNorm1d):
    r"""Batch normalisation with no shift, between a pooled ``(B, C)`` feature and its classifier.

    .. math:: \hat f = \gamma\,(f - \mu) / \sigma

    Metric losses take :math:`f`; the classifier and retrieval take :math:`\hat f`. As in AGW,
    :math:`\gamma` starts from :math:`\mathcal N(1, 0.01^2)` and the bias is frozen at zero.

    Args:
        channels: Width of the feature.

    Example:
        >>> import torch
        >>> BNNeck(16)(torch.randn(4, 16)).shape
        torch.Size([4, 16])
    """

    def __init__(self, channels: int) -> None:
        check_count("channels", channels)
        super().__init__(channels)
        nn.init.normal_(self.weight, 1.0, 0.01)
        self.bias.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel over the batch."""
        check_type("input", input, Tensor)
        if input.shape[1:] != (self.num_features,):
            raise ValueError(
                f"input must have shape (B, {self.num_features}), got {tuple(input.shape)}"
            )
        return super().forward(input)
