"""Our own model, from parts that the field has proven."""

from typing import Any

from torch import Tensor, nn

from vireid._utils import StrPath, check_count
from vireid.losses import contrastive_loss
from vireid.models.backbones import AnyBackbone, make_streams
from vireid.models.model import Branch, Head, ReIDModel, join_parts, match_device_and_type
from vireid.modules import Stripe


class Striped(ReIDModel):
    """One stream with a head for each horizontal :class:`~vireid.modules.Stripe`. It is no paper's.

    Each stripe has an identity loss. Their joined embedding has the supervised contrastive loss,
    once for each stripe. The other arguments are those of :class:`Baseline`.

    Example:
        >>> import torch
        >>> model, labels = Striped(2, "resnet18", stripes=2), torch.tensor([0, 0, 1, 1])
        >>> list(model.losses(model(torch.randn(4, 3, 64, 32), labels == 0), labels))
        ['stripe1_id', 'stripe2_id', 'contrastive']
    """

    def __init__(
        self,
        num_classes: int,
        backbone: AnyBackbone = "resnet50",
        weights: StrPath | None = None,
        *,
        image_size: tuple[int, int] = (288, 144),
        stripes: int = 2,
    ) -> None:
        super().__init__()
        check_count("stripes", stripes)
        self.appearance, self.taps, _ = make_streams(backbone, weights, image_size, False)
        heads = [
            Head(Stripe(i, stripes), self.taps.widths[-1], num_classes) for i in range(stripes)
        ]
        self.parts = tuple(f"stripe{i + 1}" for i in range(stripes))
        self.heads = nn.ModuleDict(dict(zip(self.parts, heads, strict=True)))
        match_device_and_type(self, self.appearance)
        if type(self) is Striped and isinstance(backbone, str) and stripes == 2:
            self.architecture = {"model": "striped", "backbone": backbone, "ablation": None}

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        return dict.fromkeys(self.heads, self.taps.read(self.appearance, images, infrared).last)

    def losses(
        self, branches: dict[str, Branch], labels: Tensor, *others: Any, **options: Any
    ) -> dict[str, Tensor]:
        contrastive = len(self.parts) * contrastive_loss(join_parts(branches, self.parts), labels)
        return super().losses(branches, labels, *others, **options) | {"contrastive": contrastive}
