"""ScRL around a network that is not ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vireid.losses import wrt_loss
from vireid.models.backbone import Backbone
from vireid.models.model import MetricLoss
from vireid.models.scrl import BlockFactory, ScRL
from vireid.modules import AFE, ISR


class ShapeGuided(ScRL):
    """ISR, SFP and AFE added to any network: ``ScRL(num_classes, Backbone(network, ...))``.

    Args:
        network: The network. A copy of it becomes the shape stream.
        num_classes: Training identities.
        isr_after: Early layers, named as in ``network.named_modules()``, that ISR follows.
        last_stage: The layer that SFP copies and AFE follows.
        example: A batch of images.
        metric: As for :class:`ScRL`.
        isr: Likewise.
        afe: Likewise.
        **options: ``layout``, ``call``, ``mean`` and ``deviation``, as for :class:`Backbone`.

    Example:
        >>> import torch, torchvision
        >>> network, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, 64, 32)
        >>> model = ShapeGuided(
        ...     network, 10, isr_after=["layer1", "layer2"], last_stage="layer4", example=images
        ... )
        >>> model.network_output(images).equal(network(images))
        True
    """

    def __init__(
        self,
        network: nn.Module,
        num_classes: int,
        *,
        isr_after: Sequence[str],
        last_stage: str | Sequence[str],
        example: Tensor,
        metric: MetricLoss = wrt_loss,
        isr: BlockFactory | None = ISR,
        afe: BlockFactory | None = AFE,
        **options: Any,
    ) -> None:
        layers = {"isr_after": isr_after, "last_stage": last_stage, "example": example}
        backbone = Backbone(network, **layers, **options)  # type: ignore[arg-type]
        super().__init__(num_classes, backbone, metric=metric, isr=isr, afe=afe)

    def network_output(self, images: Tensor, infrared: Tensor | None = None) -> Any:
        """The network's own output with AFE in place, which is unchanged until training starts.

        A network that takes the modality needs ``infrared``, and gives its visible images first.
        """
        if infrared is None and self.taps.call is not None:
            raise ValueError("this network takes the modality, so infrared must be given")
        infrared = images.new_zeros(len(images), dtype=torch.bool) if infrared is None else infrared
        enhanced = self.maps(images, infrared)["appearance"]
        return self.taps.with_last_replaced(self.appearance, images, infrared, enhanced)
