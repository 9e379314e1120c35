"""The two papers' baselines."""

from einops.layers.torch import Reduce
from torch import Tensor, nn
from torchvision.models import ResNet

from vireid._files import StrPath
from vireid.losses import triplet_loss, wrt_loss
from vireid.models.backbone import Stream, make_resnet
from vireid.models.model import Head, MetricLoss, ReIDModel
from vireid.modules import CrossAttention, GeM


def average_pool() -> nn.Module:
    return Reduce("b c h w -> b c", "mean")


class NonLocal(CrossAttention):
    """AGW's non-local block: a map attends to itself."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, channels)

    def forward(self, maps: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(maps, maps, maps)


class Baseline(ReIDModel):
    """ScRL's baseline: a stem per modality, shared stages, GeM and a BNNeck (Eq. 1–3).

    Its one branch is ``"appearance"``.

    Args:
        num_classes: Training identities.
        backbone: A torchvision ResNet, or its name. The model holds a copy, with last stride 1.
        weights: ImageNet weights in torchvision's naming: a file, or a Hugging Face name such as
            ``"timm/resnet50.tv_in1k"``.
        metric: The loss on the pooled feature.
        non_local: Add AGW's blocks, after the last two blocks of stage 2 and three of stage 3.
        gem: Pool with GeM rather than the mean.

    Example:
        >>> import torch
        >>> images, infrared = torch.randn(2, 3, 64, 32), torch.tensor([True, False])
        >>> Baseline(10, "resnet18").embed(images, infrared).shape
        torch.Size([2, 512])
    """

    parts = ("appearance",)

    def __init__(
        self,
        num_classes: int,
        backbone: str | ResNet = "resnet50",
        weights: StrPath | None = None,
        *,
        metric: MetricLoss = wrt_loss,
        non_local: bool = False,
        gem: bool = True,
    ) -> None:
        super().__init__()
        self.appearance = Stream(make_resnet(backbone, weights), two_stems=True)
        widths = self.appearance.channels
        for index, count in ((1, 2), (2, 3)) if non_local else ():
            stage = self.appearance.stages[index]
            for name, block in list(stage.named_children())[-count:]:
                setattr(stage, name, nn.Sequential(block, NonLocal(widths[index])))
        head = Head(GeM() if gem else average_pool(), widths[-1], num_classes, metric)
        self.heads = nn.ModuleDict({"appearance": head})

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"appearance": self.appearance(images, infrared)[-1]}


class CRI(ReIDModel):
    """The HHCR paper's network: one stream, average pooling and a BNNeck, with a triplet loss.

    Its one branch is ``"appearance"``. The arguments are those of :class:`Baseline`.

    Example:
        >>> import torch
        >>> model, labels = CRI(2, "resnet18"), torch.tensor([0, 0, 1, 1])
        >>> list(model.losses(model(torch.randn(4, 3, 64, 32), labels == 0), labels))
        ['appearance_id', 'appearance_metric']
    """

    parts = ("appearance",)

    def __init__(
        self,
        num_classes: int,
        backbone: str | ResNet = "resnet50",
        weights: StrPath | None = None,
        *,
        metric: MetricLoss = triplet_loss,
    ) -> None:
        super().__init__()
        self.appearance = Stream(make_resnet(backbone, weights), two_stems=False)
        head = Head(average_pool(), self.appearance.channels[-1], num_classes, metric)
        self.heads = nn.ModuleDict({"appearance": head})

    maps = Baseline.maps
