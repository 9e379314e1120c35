"""Shape feature propagation."""

from contextlib import nullcontext
from typing import Any

from torch import nn

from vireid._utils import check_type
from vireid._utils.layers import copy_of, is_hooked, own_weights_only


class SFP(nn.Module):
    r"""The student of shape feature propagation (ScRL, Section 3.3).

    .. math:: \bar F_s = E_{\tilde s}(F^{3})

    :math:`E_{\tilde s}` is an independent copy of the backbone's last stage, applied to that
    stage's input :math:`F^3`. Trained with :func:`~vireid.losses.sfp_feature_loss` and
    :func:`~vireid.losses.sfp_prototype_loss`, it gives shape features without a shape image.

    Args:
        stage: The module to copy, with its present weights. The copy is trainable even if the
            original is frozen.

    Example:
        >>> import torch
        >>> stage, features = torch.nn.Conv2d(8, 16, 1), torch.randn(2, 8, 6, 3)
        >>> SFP(stage)(features).shape
        torch.Size([2, 16, 6, 3])
    """

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        check_type("stage", stage, nn.Module)
        self.stage = copy_of(stage).requires_grad_()
        self._came_with_hooks = is_hooked(*stage.modules())

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Map the stage's inputs to the student's shape map, shaped like the stage's output."""
        with own_weights_only(self) if self._came_with_hooks else nullcontext():
            return self.stage(*inputs, **keywords)
