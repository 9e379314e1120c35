"""The attention that ISR and AFE share."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vireid._utils import check_count
from vireid._utils.arrays import as_map, check_infrared
from vireid._utils.precision import autocast_off
from vireid.modules.norms import RowBatchNorm2d, normalise_rows

NormLayer = Callable[[int], nn.Module]


class CrossAttention(nn.Module):
    r"""Residual spatial attention from a query map to a context map (ScRL, Eq. 6, 12 and 15).

    .. math:: \mathrm{out} = R + \mathrm{BN}\big(W\,(\mathrm{Norm}(QK^\top)\,V)\big)

    :math:`Q` is a 1×1 convolution of the query; :math:`K` and :math:`V` are of the context. Norm
    divides by the number of context positions :math:`N`, so the product is taken as
    :math:`Q(K^\top V)/N` and time and memory are linear in :math:`N`. BN starts at zero, so a new
    block returns :math:`R` unchanged. The paper prints BN before :math:`W`, but its parameter
    counts fit only this order with an inner width of 1, which is AGW's non-local block.

    Args:
        query_channels: Channels of the query.
        context_channels: Channels of the context.
        out_channels: Channels of the residual and the result.
        inner_channels: Width of :math:`Q`, :math:`K` and :math:`V`.
        softmax: Use scaled dot-product attention, whose time is quadratic in :math:`N`.
        norm_layer: Makes the layer in BN's place from a channel count.

    Example:
        >>> import torch
        >>> query, context = torch.randn(2, 8, 6, 3), torch.randn(2, 16, 4, 2)
        >>> CrossAttention(8, 16, 8)(query, context, query).equal(query)
        True
    """

    def __init__(
        self,
        query_channels: int,
        context_channels: int,
        out_channels: int,
        *,
        inner_channels: int = 1,
        softmax: bool = False,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        check_count("query_channels", query_channels)
        check_count("context_channels", context_channels)
        check_count("out_channels", out_channels)
        check_count("inner_channels", inner_channels)
        self.softmax = softmax
        self.query = nn.Conv2d(query_channels, inner_channels, 1)
        self.key = nn.Conv2d(context_channels, inner_channels, 1)
        self.value = nn.Conv2d(context_channels, inner_channels, 1)
        self.project = nn.Conv2d(inner_channels, out_channels, 1)
        self.norm = (norm_layer or RowBatchNorm2d)(out_channels)
        for parameter in list(self.norm.parameters()) or self.project.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, query: Tensor, context: Tensor, residual: Tensor, infrared: Tensor | None = None
    ) -> Tensor:
        """Attend and add. The result is shaped like ``residual``.

        Args:
            query: ``(B, query_channels, H, W)``, or tokens.
            context: ``(B, context_channels, H', W')``, or tokens.
            residual: ``(B, out_channels, H, W)``, or tokens.
            infrared: ``(B,)`` bool. If given, only these images change and enter BN's statistics.
        """
        q = self.query(as_map("query", query, self.query.in_channels))
        context = as_map("context", context, self.key.in_channels)
        base = as_map("residual", residual, self.project.out_channels)
        if not q.shape[0] == context.shape[0] == base.shape[0] or q.shape[2:] != base.shape[2:]:
            raise ValueError(
                "query, context and residual must share a batch size, and query and residual their "
                f"positions; got {tuple(query.shape)}, {tuple(context.shape)}, {tuple(base.shape)}"
            )
        if infrared is not None:
            check_infrared(infrared, q.shape[0])
        attended = self._attend(q, self.key(context), self.value(context))
        # The product is cubic in the inputs, so it would overflow float16 before BN tames it.
        with autocast_off(q) if q.dtype == torch.float16 else nullcontext():
            update = self.project(attended.to(self.project.weight.dtype))
            if infrared is None:
                return residual + shaped_like(self.norm(update).to(q.dtype), residual)
            update = normalise_rows(self.norm, update, infrared).to(q.dtype)
        chosen = infrared[:, None, None, None].to(q.dtype)
        return shaped_like(torch.addcmul(base, update, chosen), residual)

    def extra_repr(self) -> str:
        return f"softmax={self.softmax}"

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Norm(QKᵀ)V, as a map shaped like ``q``, in at least float32."""
        height, dtype = q.shape[2], torch.promote_types(q.dtype, torch.float32)
        # The fused kernels, which hold no N×N matrix, need a head axis and unit channel stride.
        q, k, v = (
            rearrange(x, "b d h w -> b 1 (h w) d").clone(memory_format=torch.contiguous_format)
            for x in (q, k, v)
        )
        with autocast_off(q):
            if self.softmax:
                attended = F.scaled_dot_product_attention(q, k, v).to(dtype)
            else:
                attended = q.to(dtype) @ (k.to(dtype).mT @ v.to(dtype) / k.shape[2])
        return rearrange(attended, "b 1 (h w) d -> b d h w", h=height)


def shaped_like(maps: Tensor, original: Tensor) -> Tensor:
    """Undo :func:`as_map`."""
    return maps.squeeze(-1).mT if original.ndim == 3 else maps


def paired_maps(
    shape: Tensor, appearance: Tensor, channels: int, appearance_channels: int
) -> tuple[Tensor, Tensor]:
    """Both inputs as maps, which must cover the same images and positions."""
    first = as_map("shape_map", shape, channels)
    second = as_map("appearance_map", appearance, appearance_channels)
    if first.shape[0] != second.shape[0] or first.shape[2:] != second.shape[2:]:
        raise ValueError(
            "shape_map and appearance_map must have the same batch size and positions, "
            f"got {tuple(shape.shape)} and {tuple(appearance.shape)}"
        )
    return first, second
