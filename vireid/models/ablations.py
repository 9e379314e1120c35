"""The ScRL paper's ablations, as keywords for :class:`ScRL`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vireid.modules import AFE, ISR


class AppearanceInPlace(nn.Module):
    """Table 6, settings 1 and 2: the infrared appearance map replaces or joins the shape map."""

    def __init__(self, channels: int, *, keep_shape: bool) -> None:
        super().__init__()
        self.keep_shape = keep_shape

    def forward(self, shape_map: Tensor, appearance_map: Tensor, infrared: Tensor) -> Tensor:
        restored = shape_map + appearance_map if self.keep_shape else appearance_map
        return torch.where(infrared.view(-1, *[1] * (restored.ndim - 1)), restored, shape_map)


class ShapeQueryISR(ISR):
    """Table 6, setting 3: the shape map alone is the query."""

    def forward(
        self, shape_map: Tensor, appearance_map: Tensor, infrared: Tensor | None = None
    ) -> Tensor:
        return self.attention(shape_map, appearance_map, shape_map, infrared)


#: Keywords for :class:`ScRL`, by name: ``ScRL(395, **ABLATIONS["sfp-isr"])``.
ABLATIONS: dict[str, dict[str, Any]] = {
    "sfp": {"isr": None, "afe": None},
    "sfp-isr": {"afe": None},
    "isr-appearance": {"isr": partial(AppearanceInPlace, keep_shape=False)},
    "isr-sum": {"isr": partial(AppearanceInPlace, keep_shape=True)},
    "isr-shape-query": {"isr": ShapeQueryISR},
    "afe-no-wrt": {"fused_metric": False},
    "afe-1-stage": {"afe": partial(AFE, stages=1)},
    "afe-3-stages": {"afe": partial(AFE, stages=3)},
}
