"""The attention that ISR and AFE share."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vireid._autocast import autocast_off
from vireid._checks import check_count
from vireid.modules._layout import as_map, check_infrared, like
from vireid.modules._statistics import running_statistics, selected_mean, track_statistics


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
        self.norm = nn.BatchNorm2d(out_channels)
        nn.init.zeros_(self.norm.weight)

    def forward(
        self, query: Tensor, context: Tensor, residual: Tensor, infrared: Tensor | None = None
    ) -> Tensor:
        """Attend and add.

        Args:
            query: ``(B, query_channels, H, W)``, or tokens.
            context: ``(B, context_channels, H', W')``, or tokens.
            residual: ``(B, out_channels, H, W)``, or tokens.
            infrared: ``(B,)`` bool. If given, only these images change and enter BN's statistics.

        Returns:
            A tensor shaped like ``residual``.
        """
        q = self.query(as_map("query", query, self.query.in_channels))
        context = as_map("context", context, self.key.in_channels)
        base = as_map("residual", residual, self.project.out_channels)
        if not q.shape[0] == context.shape[0] == base.shape[0] or q.shape[2:] != base.shape[2:]:
            raise ValueError(
                "query, context and residual must share a batch size, and query and residual their "
                f"positions; got {tuple(query.shape)}, {tuple(context.shape)}, {tuple(base.shape)}"
            )
        if infrared is None:
            infrared = q.new_ones(q.shape[0], dtype=torch.bool)
        check_infrared(infrared, q.shape[0])
        k, v = self.key(context), self.value(context)
        with autocast_off(q):
            left, right = self._factorise(self._attend(q, k, v), infrared)
            dtype = left.dtype if q.dtype == torch.float16 else q.dtype
            update = (left.to(dtype) @ right.to(dtype).T).to(q.dtype)
        return residual + like(rearrange(update, "b (h w) c -> b c h w", h=q.shape[2]), residual)

    def extra_repr(self) -> str:
        return f"softmax={self.softmax}"

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Norm(QKᵀ)V as (B, N, d), in at least float32: it is cubic, and overflows float16."""
        # The fused kernels, which hold no N×N matrix, need a head axis and unit channel stride.
        q, k, v = (
            rearrange(x, "b d h w -> b 1 (h w) d").clone(memory_format=torch.contiguous_format)
            for x in (q, k, v)
        )
        dtype = torch.promote_types(q.dtype, torch.float32)
        if self.softmax:
            return F.scaled_dot_product_attention(q, k, v)[:, 0].to(dtype)
        q, k, v = (x[:, 0].to(dtype) for x in (q, k, v))
        return q @ (k.mT @ v / k.shape[1])

    def _factorise(self, attended: Tensor, selected: Tensor) -> tuple[Tensor, Tensor]:
        """BN(W·attended) as a product of (B, N, d + 1) and (C, d + 1) factors.

        W is linear, so BN's statistics follow from the d-wide mean and covariance, and the C-wide
        map is written once instead of being read and stored for each step.
        """
        norm, positions = self.norm, attended.shape[1]
        weight = self.project.weight.flatten(1).to(attended.dtype)
        offset = self.project.bias
        assert offset is not None
        mean, variance = running_statistics(norm)
        if norm.training:
            centre = selected_mean(attended.mean(1), selected)
            attended, offset = attended - centre, offset + weight @ centre
            covariance = selected_mean(attended.mT @ attended / positions, selected)
            mean, variance = offset, (weight @ covariance * weight).sum(1).clamp(min=0)
            track_statistics(norm, mean, variance, selected.sum() * positions)
        scale = norm.weight * (variance + norm.eps).rsqrt()
        shift = norm.bias + scale * (offset - mean)
        left = F.pad(attended, (0, 1), value=1.0) * selected[:, None, None]
        return left, torch.cat([scale[:, None] * weight, shift[:, None]], dim=1)
