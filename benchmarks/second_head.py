"""A control for ScRL: the student's extra stage and head, with no shape stream, ISR or AFE."""

from typing import Any

from torch import Tensor
from torchvision.models import list_models

from vireid.losses import contrastive_loss, wrt_loss
from vireid.models import Baseline, Branch, Head
from vireid.modules import SFP, GeM


class SecondHead(Baseline):
    """Its student has the contrastive loss where ScRL's default form has, and WRT elsewhere."""

    parts = ("appearance", "student")

    def __init__(
        self, num_classes: int, backbone: str, image_size: Any, weights: str | None = None
    ) -> None:
        super().__init__(num_classes, backbone, weights, image_size=image_size)
        self.sfp = SFP(self.taps.last_stage(self.appearance))
        metric = wrt_loss if backbone in list_models(include="*resne*") else None
        self.heads["student"] = Head(GeM(), self.taps.widths[-1], num_classes, metric)

    def maps(self, images: Tensor, infrared: Tensor, shapes: None = None) -> dict[str, Tensor]:
        _, appearance, replay = self.taps.read(self.appearance, images, infrared)
        return {"appearance": appearance, "student": replay(self.sfp)}

    def losses(self, branches: dict[str, Branch], labels: Tensor) -> dict[str, Tensor]:
        terms = super().losses(branches, labels)
        if "student_metric" not in terms:
            terms["student_contrastive"] = contrastive_loss(branches["student"].normalized, labels)
        return terms
