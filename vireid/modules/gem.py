"""Generalised-mean pooling."""

import torch
from torch import Tensor, nn

from vireid._utils import check_number
from vireid._utils.arrays import as_map


class GeM(nn.Module):
    r"""Generalised-mean pooling (ScRL, Eq. 1): ``(B, C, H, W)`` or ``(B, N, C)`` to ``(B, C)``.

    .. math:: f_c = \max\Big(\frac1N \sum_n \max(x_{cn}, 0)^p,\ 10^{-4\max(3, p)}\Big)^{1/p}

    After a ReLU this is AGW's pooling. The inner clamp is ours: AFE's output can be negative, and
    the root would then be NaN. The powers are taken in at least float32.

    Args:
        p: The fixed exponent. 1 is the mean, and larger values favour the peaks. Above 9 the
            powers would leave float32's range.

    Example:
        >>> import torch
        >>> GeM()(torch.tensor([[[[1.0, 2.0]]]]))
        tensor([[1.6510]])
    """

    def __init__(self, p: float = 3.0) -> None:
        super().__init__()
        check_number("p", p, 1, 9)
        self.p = p

    def forward(self, features: Tensor) -> Tensor:
        """Pool over positions."""
        maps = as_map("features", features)
        powers = maps.relu().to(torch.promote_types(maps.dtype, torch.float32)).pow(self.p)
        # The gradient of mean() would be a whole new map, and not a channels-last one.
        mean = powers.sum((2, 3)) / (maps.shape[2] * maps.shape[3])
        # A floor rather than AGW's added constant, which ONNX's optimiser would take for zero.
        pooled = mean.clamp(min=1e-4 ** max(3, self.p)).pow(1 / self.p)
        return pooled.to(maps.dtype) if maps.is_floating_point() else pooled

    def extra_repr(self) -> str:
        return f"p={self.p}"
