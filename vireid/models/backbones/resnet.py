"""A torchvision ResNet, cut into a stem and four stages."""

from contextlib import suppress

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import ResNet

from vireid._utils import StrPath, some
from vireid._utils.layers import copy_of, evaluating, is_hooked, noise, own_weights_only
from vireid.models.backbones.taps import Reading, Restore
from vireid.models.weights import load_strictly, read_state
from vireid.modules.norms import RowBatchNorm2d, normalise_rows

RESNETS = torchvision.models.list_models(torchvision.models, "*resne*")
LAYERS = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4")


class OneStem(nn.Module):
    """A ResNet's stem, for both modalities."""

    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        self.conv1, self.bn1 = copy_of((resnet.conv1, resnet.bn1))
        self.finish = _activation_and_pool(resnet)

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        return self.finish(self.bn1(self.conv1(images)))


class TwoStems(nn.Module):
    """A convolution and a norm for each modality, for a batch in any order."""

    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        self.visible, self.infrared = (
            nn.ModuleDict({"conv1": copy_of(resnet.conv1), "bn1": _by_rows(resnet.bn1)})
            for _ in range(2)
        )
        self.finish = _activation_and_pool(resnet)

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        # Both see every image, since splitting the batch would wait for the device.
        by_day, by_night = self.visible["conv1"](images), self.infrared["conv1"](images)
        maps = by_night.where(infrared[:, None, None, None], by_day)
        maps = normalise_rows(self.visible["bn1"], maps, ~infrared)
        return self.finish(normalise_rows(self.infrared["bn1"], maps, infrared))


def _activation_and_pool(resnet: ResNet) -> nn.Sequential:
    activation, pool = copy_of((resnet.relu, resnet.maxpool))
    if (type(activation), type(pool)) == (nn.ReLU, nn.MaxPool2d):
        # The two commute, and pooling first leaves the ReLU a quarter of the work.
        return nn.Sequential(pool, activation)
    return nn.Sequential(activation, pool)


def _by_rows(norm: nn.Module) -> nn.Module:
    """A copy of ``norm``; of plain BN, one that can leave rows out at no cost."""
    if type(norm) is not nn.BatchNorm2d or is_hooked(norm):
        return copy_of(norm)
    if not (norm.affine and norm.track_running_stats):
        return copy_of(norm)
    own = RowBatchNorm2d(norm.num_features, norm.eps, norm.momentum).train(norm.training)
    own.requires_grad_(norm.weight.requires_grad)
    own.load_state_dict(copy_of(norm.state_dict()), assign=True)
    return own


def _width(stage: nn.Module) -> int:
    """A stage's output channels: those of a block's last convolution."""
    for block in stage.modules():
        if isinstance(conv := getattr(block, "conv3", getattr(block, "conv2", None)), nn.Conv2d):
            return conv.out_channels
    raise ValueError("this ResNet's blocks are unlike torchvision's: wrap it in a Backbone")


class Stream(nn.Module):
    """A copy of a ResNet with last stride 1 and no head, which returns every stage's map."""

    def __init__(self, resnet: ResNet, *, two_stems: bool) -> None:
        super().__init__()
        self.stem: nn.Module = TwoStems(resnet) if two_stems else OneStem(resnet)
        stages = copy_of([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
        for layer in stages[-1].modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
            elif isinstance(layer, nn.AvgPool2d) and layer.kernel_size == layer.stride:
                layer.kernel_size = layer.stride = 1  # ResNet-D's shortcut.
        self.stages = nn.ModuleList(stages)
        self.channels = list(map(_width, stages))

    def forward(self, images: Tensor, infrared: Tensor) -> list[Tensor]:
        maps = [self.stem(images, infrared)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class StreamTaps:
    """Reads a :class:`Stream` as :class:`Taps` reads any other network, but with no hook."""

    def __init__(self, stream: Stream) -> None:
        self.widths = [*stream.channels[:2], stream.channels[-1]]

    def read(self, stream: Stream, images: Tensor, infrared: Tensor) -> Reading:
        maps = stream(images, infrared)
        return Reading(maps[:2], maps[-1], lambda stage: stage(maps[-2]))

    def restored(self, stream: Stream, shapes: Tensor, infrared: Tensor, isr: Restore) -> Tensor:
        maps = stream.stem(shapes, infrared)
        for index, stage in enumerate(stream.stages):
            maps = isr(index, stage(maps)) if index < 2 else stage(maps)
        return maps

    def last_stage(self, stream: Stream) -> nn.Module:
        return stream.stages[-1]


def make_resnet(backbone: str | ResNet, weights: StrPath | None) -> ResNet:
    """The named torchvision ResNet, or a copy of the given one, with ``weights`` loaded."""
    is_name = isinstance(backbone, str)
    resnet: ResNet = torchvision.models.get_model(backbone) if is_name else copy_of(backbone)
    others = {name for name, _ in resnet.named_children()} - {*LAYERS, "avgpool", "fc"}
    is_changed = type(resnet) is not ResNet or is_hooked(*resnet.modules())
    if others or (is_changed and not _only_runs_its_layers(resnet)):
        more = f" ({some(sorted(others))})" if others else ""
        raise ValueError(
            f"this ResNet does more than run torchvision's layers in turn{more}, which would be "
            "left out: wrap it in a Backbone"
        )
    if weights is not None:
        resnet.fc = nn.Identity()
        state = {k: v for k, v in read_state(weights).items() if not k.startswith("fc.")}
        load_strictly(resnet, state, weights)
    return resnet


@torch.no_grad()
def _only_runs_its_layers(resnet: ResNet) -> bool:
    """Up to the last stage's map. What follows is a head, and may even fail."""
    images, seen = noise(next(resnet.parameters()), (64, 32)), []
    hook = resnet.layer4.register_forward_hook(lambda *call: seen.append(call[2].clone()))
    with hook, evaluating(resnet), own_weights_only(resnet):
        with suppress(Exception):
            resnet(images.clone())
        for name in LAYERS:
            images = getattr(resnet, name)(images)
    return len(seen) == 2 and (images.is_meta or seen[0].equal(images))
