"""A torchvision ResNet, cut into a stem and four stages."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models import ResNet

from vireid._checks import check_choice
from vireid._files import StrPath
from vireid.models.weights import load_strictly, read_weights
from vireid.modules._statistics import running_statistics, selected_mean, track_statistics


class OneStem(nn.Module):
    """A ResNet's stem, for both modalities."""

    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        self.conv1, self.bn1 = copy.deepcopy((resnet.conv1, resnet.bn1))

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        return pool_and_activate(self.bn1(self.conv1(images)))


class TwoStems(nn.Module):
    """One stem per modality, for a batch in any order."""

    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        self.visible, self.infrared = OneStem(resnet), OneStem(resnet)

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        convolutions = (self.visible.conv1, self.infrared.conv1)
        maps = convolve_by_modality(images, infrared, [layer.weight for layer in convolutions])
        moments = None
        if self.visible.bn1.training or self.infrared.bn1.training:
            values = maps.to(torch.promote_types(maps.dtype, torch.float32))
            moments = torch.stack([values.mean((2, 3)), (values * values).mean((2, 3))], dim=1)
        positions = maps.shape[2] * maps.shape[3]
        affine = torch.where(
            infrared[:, None, None],
            scale_and_shift(self.infrared.bn1, moments, infrared, positions),
            scale_and_shift(self.visible.bn1, moments, ~infrared, positions),
        )
        scale, shift = affine.to(maps.dtype)[..., None, None].unbind(1)
        return pool_and_activate(torch.addcmul(shift, maps, scale))


def convolve_by_modality(images: Tensor, infrared: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Both stems in one convolution: each image fills its modality's three of six channels."""
    chosen = infrared[:, None, None, None]
    routed = torch.cat([images * ~chosen, images * chosen], dim=1)
    return F.conv2d(routed, torch.cat(list(weights), dim=1), stride=2, padding=3)


def scale_and_shift(
    norm: nn.BatchNorm2d, moments: Tensor | None, selected: Tensor, positions: int
) -> Tensor:
    """The (2, C) map that ``norm`` applies, given each image's first two moments, (B, 2, C)."""
    mean, variance = running_statistics(norm)
    if norm.training and moments is not None:
        mean, square = selected_mean(moments, selected).unbind()
        variance = (square - mean * mean).clamp(min=0)
        track_statistics(norm, mean, variance, selected.sum() * positions)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.stack([scale, norm.bias - mean * scale])


def pool_and_activate(maps: Tensor) -> Tensor:
    """The two commute, and pooling first leaves the ReLU a quarter of the work."""
    return F.max_pool2d(maps, 3, stride=2, padding=1).relu()


class Stream(nn.Module):
    """A copy of a ResNet with last stride 1 and no head, which returns every stage's map."""

    def __init__(self, resnet: ResNet, *, two_stems: bool) -> None:
        super().__init__()
        self.stem: nn.Module = TwoStems(resnet) if two_stems else OneStem(resnet)
        stages = copy.deepcopy([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
        for layer in stages[-1].modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
        self.stages = nn.ModuleList(stages)
        self.channels = [getattr(s[-1], "conv3", s[-1].conv2).out_channels for s in stages]

    def forward(self, images: Tensor, infrared: Tensor) -> list[Tensor]:
        maps = [self.stem(images, infrared)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def make_resnet(backbone: str | ResNet, weights: StrPath | None) -> ResNet:
    """The named torchvision ResNet, or a copy of the given one, with ``weights`` loaded."""
    if isinstance(backbone, ResNet):
        resnet = copy.deepcopy(backbone)
    else:
        check_choice(
            "backbone", backbone, torchvision.models.list_models(torchvision.models, "*resne*")
        )
        resnet = torchvision.models.get_model(backbone)
    if weights is not None:
        resnet.fc = nn.Identity()
        state = {k: v for k, v in read_weights(weights).items() if not k.startswith("fc.")}
        load_strictly(resnet, state, weights)
    return resnet
