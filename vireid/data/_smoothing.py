"""Smoothing that stops at a picture's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

SECOND_DIFFERENCE = torch.tensor([1.0, -2.0, 1.0])
MEDIAN_RESPONSE = 6 * 0.6745  # of that difference, taken along both axes, to unit Gaussian noise


def denoise(image: Tensor) -> Tensor:
    """Non-local means for a (3, H, W) image in grey levels, as strong as its noise calls for."""
    grey = F.pad(image.mean(0)[None, None], (2, 2, 2, 2), mode="replicate")
    kernel = torch.outer(SECOND_DIFFERENCE, SECOND_DIFFERENCE)[None, None]
    response = F.conv2d(grey, kernel, dilation=2)  # JPEG hides noise from adjacent pixels.
    noise = float(response.abs().median()) / MEDIAN_RESPONSE
    return smooth_within_edges(image, image, radius=3, contrast=2 * noise + 1, patch=3)


def smooth_within_edges(
    values: Tensor, guide: Tensor, radius: int, contrast: float, patch: int = 1
) -> Tensor:
    """Average (C, H, W) ``values`` over neighbours whose ``guide`` is within ``contrast``."""
    difference = (_neighbours(guide, radius) - guide[:, None]).square().mean(0)
    weights = (-F.avg_pool2d(difference, patch, 1, patch // 2) / contrast**2).softmax(0)
    return (_neighbours(values, radius) * weights).sum(1)


def _neighbours(planes: Tensor, radius: int) -> Tensor:
    padded = F.pad(planes[None], (radius,) * 4, mode="replicate")
    return F.unfold(padded, 2 * radius + 1).view(len(planes), -1, *planes.shape[1:])
