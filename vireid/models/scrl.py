"""Shape-centred representation learning."""

from collections.abc import Callable

from torch import Tensor, nn
from torchvision.models import ResNet

from vireid._files import StrPath
from vireid.losses import wrt_loss
from vireid.models.backbone import Stream, make_resnet
from vireid.models.model import Head, MetricLoss, ReIDModel
from vireid.modules import AFE, ISR, SFP, GeM

BlockFactory = Callable[[int], nn.Module]


def scrl_heads(channels: int, num_classes: int, metric: MetricLoss) -> nn.ModuleDict:
    """Three supervised heads, and the student's, which borrows the shape classifier."""
    names = ("appearance", "fused", "shape")
    heads = {name: Head(GeM(), channels, num_classes, metric) for name in names}
    return nn.ModuleDict(heads | {"student": Head(GeM(), channels, None, None)})


class ScRL(ReIDModel):
    r"""ScRL: an appearance stream that learns body shape from a second, training-only stream.

    Its branches are ``"appearance"`` (enhanced by AFE), ``"fused"``, ``"student"`` and, given shape
    images, ``"shape"``. The embedding joins the first and third, so it needs no shape image. The
    eight terms of :meth:`~ReIDModel.losses` sum to Eq. 18:

    .. math:: L = L^a_{id} + L^a_{wrt} + L^q_{id} + L^q_{wrt} + L^s_{id} + L^s_{wrt}
              + L_{kd} + L_{kd\_ce}

    Args:
        num_classes: Training identities.
        backbone: A torchvision ResNet, or its name. Both streams are copies, with last stride 1.
        weights: ImageNet weights in torchvision's naming: a file, or a Hugging Face name such as
            ``"timm/resnet50.tv_in1k"``.
        metric: The loss on each supervised pooled feature.
        isr: Makes, from a channel count, the block after shape stages 1 and 2. None leaves it out.
        afe: Likewise for the block after stage 4. None also leaves out the fused branch.
        fused_metric: Apply ``metric`` to the fused branch.

    Example:
        >>> import torch
        >>> model = ScRL(num_classes=2, backbone="resnet18")
        >>> images, shapes = torch.randn(4, 3, 64, 32), torch.randn(4, 3, 64, 32)
        >>> infrared, labels = torch.tensor([True, False, False, True]), torch.tensor([0, 0, 1, 1])
        >>> terms = model.losses(model(images, infrared, shapes), labels)
        >>> sum(terms.values()).backward()
        >>> len(terms), model.embed(images, infrared).shape
        (8, torch.Size([4, 1024]))
    """

    parts = ("appearance", "student")

    def __init__(
        self,
        num_classes: int,
        backbone: str | ResNet = "resnet50",
        weights: StrPath | None = None,
        *,
        metric: MetricLoss = wrt_loss,
        isr: BlockFactory | None = ISR,
        afe: BlockFactory | None = AFE,
        fused_metric: bool = True,
    ) -> None:
        super().__init__()
        resnet = make_resnet(backbone, weights)
        self.appearance = Stream(resnet, two_stems=True)
        self.shape = Stream(resnet, two_stems=False)
        widths = self.appearance.channels
        self.isr = nn.ModuleList([isr(width) for width in widths[:2]] if isr else [])
        self.sfp = SFP(self.appearance.stages[-1])
        self.afe = afe(widths[-1]) if afe else None
        self.heads = scrl_heads(widths[-1], num_classes, metric)
        if not fused_metric:
            self.heads["fused"] = Head(GeM(), widths[-1], num_classes, None)
        if not afe:
            del self.heads["fused"]

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        stages = self.appearance(images, infrared)
        maps = {"appearance": stages[-1], "student": self.sfp(stages[-2])}
        if self.afe is not None:
            maps["appearance"], maps["fused"] = self.afe(maps["student"], stages[-1])
        if shapes is not None:
            shape = self.shape.stem(shapes, infrared)
            for index, stage in enumerate(self.shape.stages):
                shape = stage(shape)
                if index < len(self.isr):
                    shape = self.isr[index](shape, stages[index], infrared)
            maps["shape"] = shape
        return maps
