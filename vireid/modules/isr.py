"""Infrared shape restoration."""

from torch import Tensor, nn

from vireid.modules.attention import CrossAttention, NormLayer, paired_maps, shaped_like


class ISR(nn.Module):
    r"""Infrared shape restoration (ScRL, Eq. 4–6).

    A human parser misses limbs in infrared images. ISR looks for them in the appearance map
    :math:`F` and adds what it finds to the shape map :math:`F_s`:

    .. math:: \hat F_s = \mathrm{attend}(\text{query}=F_s + F,\ \text{context}=F,\
              \text{residual}=F_s)

    :class:`CrossAttention` defines attend. A new block is the identity. If the channel counts
    differ, which the paper does not cover, a 1×1 convolution brings :math:`F` to the shape map's
    width for the sum.

    Args:
        channels: Channels of the shape map.
        appearance_channels: Channels of the appearance map, if different.
        inner_channels, softmax, norm_layer: As for :class:`CrossAttention`.

    Example:
        >>> import torch
        >>> shape_map, appearance_map = torch.randn(4, 64, 12, 6), torch.randn(4, 96, 12, 6)
        >>> infrared = torch.tensor([True, False, False, True])
        >>> ISR(64, 96)(shape_map, appearance_map, infrared).shape
        torch.Size([4, 64, 12, 6])
    """

    def __init__(
        self,
        channels: int,
        appearance_channels: int | None = None,
        *,
        inner_channels: int = 1,
        softmax: bool = False,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        context = channels if appearance_channels is None else appearance_channels
        self.channels = (channels, context)
        self.attention = CrossAttention(
            channels,
            context,
            channels,
            inner_channels=inner_channels,
            softmax=softmax,
            norm_layer=norm_layer,
        )
        self.align = (
            nn.Identity() if context == channels else nn.Conv2d(context, channels, 1, bias=False)
        )

    def forward(
        self, shape_map: Tensor, appearance_map: Tensor, infrared: Tensor | None = None
    ) -> Tensor:
        """The restored shape map, shaped like ``shape_map``.

        Args:
            shape_map: ``(B, channels, H, W)``, or tokens ``(B, N, channels)``.
            appearance_map: The same images and positions, with ``appearance_channels``.
            infrared: ``(B,)`` bool, for a mixed batch: visible images pass through unchanged.
                Without it every image is restored.
        """
        shape, appearance = paired_maps(shape_map, appearance_map, *self.channels)
        query = shape + self.align(appearance)
        return shaped_like(self.attention(query, appearance, shape, infrared), shape_map)
