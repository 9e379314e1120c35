"""Batch normalisation: the neck before a classifier, and that of only some images of a batch."""

import torch
from torch import Tensor, nn

from vireid._utils import check_count, check_shape, check_type


class BNNeck(nn.BatchNorm1d):
    r"""Batch normalisation with no shift, between ``(B, channels)`` features and a classifier.

    .. math:: \hat f = \gamma\,(f - \mu) / \sigma

    Metric losses take :math:`f`; the classifier and retrieval take :math:`\hat f`. As in AGW,
    :math:`\gamma` starts from :math:`\mathcal N(1, 0.01^2)` and the bias is frozen at zero.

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
        fits = input.shape[1:] == (self.num_features,)
        check_shape("input", input, f"(B, {self.num_features})", fits)
        return super().forward(input)


class RowBatchNorm2d(nn.BatchNorm2d):
    """Batch normalisation of the images that a mask selects. The others pass through unchanged.

    Indexing the batch would make shapes depend on data, which stalls a GPU and breaks compiled
    graphs. Weighted sums give the same statistics with neither.
    """

    def forward(self, input: Tensor, rows: Tensor | None = None) -> Tensor:
        if rows is None:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean, variance = _statistics(input, rows)
            self._track(mean, variance, rows.sum() * input.shape[2] * input.shape[3])
        scale = self.weight * (variance + self.eps).rsqrt()
        affine = [scale.where(rows[:, None], 1), (self.bias - mean * scale).where(rows[:, None], 0)]
        scale, shift = (each.to(input.dtype)[..., None, None] for each in affine)
        return (input * scale).add_(shift)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        """Update the running statistics as BatchNorm does, unless ``count`` is zero."""
        batches = self.get_buffer("num_batches_tracked").add_(count > 0)
        rate = (count > 0) * (1 / batches.clamp(min=1) if self.momentum is None else self.momentum)
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, measured in (self.running_mean, mean), (self.running_var, unbiased):
            assert running is not None
            running.add_(rate * (measured - running))


def _statistics(maps: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance over the selected images; zero if there is none."""
    values = maps.to(torch.promote_types(maps.dtype, torch.float32))
    # Sums, because the gradient of a mean is a whole new map, and not a channels-last one.
    count = rows.sum().clamp(min=1) * maps.shape[2] * maps.shape[3]
    share = rows[:, None].to(values.dtype) / count
    mean = (share * values.sum((2, 3))).sum(0)
    squares = (values - mean[:, None, None]).square()
    return mean, (share * squares.sum((2, 3))).sum(0)


def normalise_rows(norm: nn.Module, maps: Tensor, rows: Tensor) -> Tensor:
    """``maps`` with ``norm``, whatever layer it is, applied to the images that ``rows`` selects."""
    if isinstance(norm, RowBatchNorm2d) and norm.track_running_stats:
        return norm(maps, rows)
    if norm.training:
        return maps.index_put((rows,), norm(maps[rows]).to(maps.dtype))
    return norm(maps).where(rows[:, None, None, None], maps)
