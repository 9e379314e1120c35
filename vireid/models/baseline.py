"""The two papers' baselines."""

from torch import Tensor, nn

from vireid._utils import StrPath
from vireid._utils.arrays import as_map
from vireid.losses import triplet_loss, wrt_loss
from vireid.models.backbones import AnyBackbone, make_streams
from vireid.models.backbones.resnet import Stream
from vireid.models.model import Head, MetricLoss, ReIDModel, match_device_and_type
from vireid.modules import CrossAttention, GeM


class AveragePool(nn.Module):
    """The mean over a map's positions, or over tokens."""

    def forward(self, features: Tensor) -> Tensor:
        return as_map("features", features).mean((2, 3))


class NonLocal(CrossAttention):
    """AGW's non-local block: a map attends to itself."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, channels)

    def forward(self, maps: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(maps, maps, maps)


class Baseline(ReIDModel):
    """ScRL's baseline: a stem per modality, shared stages, GeM and a BNNeck (Eq. 1–3).

    Its one branch is ``"appearance"``. Only a torchvision ResNet gets two stems.

    Args:
        num_classes: Training identities.
        backbone: The name of a torchvision ResNet or of a timm model, a torchvision ResNet, or a
            :class:`Backbone`. A torchvision ResNet is copied, and gets last stride 1.
        weights: The backbone's pretrained weights, in its own naming: a file, or a Hugging Face
            name such as ``"timm/resnet50.tv_in1k"``.
        image_size: ``(height, width)``, which only a timm model needs to know.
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
        backbone: AnyBackbone = "resnet50",
        weights: StrPath | None = None,
        *,
        image_size: tuple[int, int] = (384, 144),
        metric: MetricLoss = wrt_loss,
        non_local: bool = False,
        gem: bool = True,
    ) -> None:
        super().__init__()
        self.appearance, self.taps, _ = make_streams(backbone, weights, image_size, True)
        if non_local and not isinstance(self.appearance, Stream):
            raise ValueError("AGW's non-local blocks need a torchvision ResNet as the backbone")
        for index, count in ((1, 2), (2, 3)) if non_local else ():
            stage, width = self.appearance.stages[index], self.appearance.channels[index]
            for name, block in list(stage.named_children())[-count:]:
                setattr(stage, name, nn.Sequential(block, NonLocal(width)))
        head = Head(GeM() if gem else AveragePool(), self.taps.widths[-1], num_classes, metric)
        self.heads = nn.ModuleDict({"appearance": head})
        match_device_and_type(self, self.appearance)
        if type(self) is Baseline and isinstance(backbone, str) and gem:
            name = "agw" if non_local else "baseline"
            self.architecture = {"model": name, "backbone": backbone, "ablation": None}

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"appearance": self.taps.read(self.appearance, images, infrared).last}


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
        backbone: AnyBackbone = "resnet50",
        weights: StrPath | None = None,
        *,
        image_size: tuple[int, int] = (288, 144),
        metric: MetricLoss = triplet_loss,
    ) -> None:
        super().__init__()
        self.appearance, self.taps, _ = make_streams(backbone, weights, image_size, False)
        head = Head(AveragePool(), self.taps.widths[-1], num_classes, metric)
        self.heads = nn.ModuleDict({"appearance": head})
        match_device_and_type(self, self.appearance)
        if type(self) is CRI and isinstance(backbone, str):
            self.architecture = {"model": "cri", "backbone": backbone, "ablation": None}

    maps = Baseline.maps
