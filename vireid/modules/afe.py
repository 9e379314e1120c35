"""Appearance feature enhancement."""

from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from vireid._utils import check_count
from vireid.modules.attention import CrossAttention, NormLayer, paired_maps, shaped_like


class AFEOutput(NamedTuple):
    """``enhanced`` is shaped like the appearance map, and ``fused`` like the shape map."""

    enhanced: Tensor
    fused: Tensor


class AFE(nn.Module):
    r"""Appearance feature enhancement (ScRL, Eq. 11–12 and 15).

    Two attentions use the shape map :math:`F_s` to pick out what, in the appearance map :math:`F`,
    belongs to the body:

    .. math::

        F^{fuse} &= \mathrm{attend}(\text{query}=F_s,\ \text{context}=F,\ \text{residual}=F_s) \\
        \tilde F &= \mathrm{attend}(\text{query}=F^{fuse},\ \text{context}=F,\ \text{residual}=F)

    :class:`CrossAttention` defines attend. A new block returns its inputs unchanged.

    Args:
        channels: Channels of the shape map.
        appearance_channels: Channels of the appearance map, if different.
        inner_channels, softmax, norm_layer: As for :class:`CrossAttention`.
        stages: The paper's Table 8. With 1, the first line is left out, so ``fused`` is the shape
            map. Each stage past 2 repeats the second line with its last result as the query.

    Example:
        >>> import torch
        >>> shape_map, appearance_map = torch.randn(2, 32, 6, 3), torch.randn(2, 64, 6, 3)
        >>> enhanced, fused = AFE(32, 64)(shape_map, appearance_map)
        >>> enhanced.shape, fused.shape
        (torch.Size([2, 64, 6, 3]), torch.Size([2, 32, 6, 3]))
    """

    def __init__(
        self,
        channels: int,
        appearance_channels: int | None = None,
        *,
        inner_channels: int = 1,
        softmax: bool = False,
        norm_layer: NormLayer | None = None,
        stages: int = 2,
    ) -> None:
        super().__init__()
        check_count("stages", stages)
        context = channels if appearance_channels is None else appearance_channels
        self.channels = (channels, context)
        attention = partial(
            CrossAttention, inner_channels=inner_channels, softmax=softmax, norm_layer=norm_layer
        )
        self.fuse = attention(channels, context, channels) if stages > 1 else None
        query_widths = [channels] + [context] * (stages - 2)
        self.enhance = nn.ModuleList(attention(width, context, context) for width in query_widths)

    def forward(self, shape_map: Tensor, appearance_map: Tensor) -> AFEOutput:
        """Enhance the appearance map.

        Args:
            shape_map: ``(B, channels, H, W)``, or tokens ``(B, N, channels)``.
            appearance_map: The same images and positions, with ``appearance_channels``.
        """
        shape, appearance = paired_maps(shape_map, appearance_map, *self.channels)
        query = fused = shape if self.fuse is None else self.fuse(shape, appearance, shape)
        for attention in self.enhance:
            query = attention(query, appearance, appearance)
        return AFEOutput(shaped_like(query, appearance_map), shaped_like(fused, shape_map))
