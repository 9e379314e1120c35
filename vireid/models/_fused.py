"""ResNet layers for inference, with BN, the residual and the ReLU folded into each convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck

from vireid.models.backbone import OneStem, TwoStems, convolve_by_modality


def fuse_layers(module: nn.Module) -> None:
    """Replace, in place, every stem and ResNet block in an evaluation-mode module."""
    for name, child in module.named_children():
        if isinstance(child, OneStem | TwoStems):
            setattr(module, name, FusedStem(child))
        elif type(child) in (BasicBlock, Bottleneck) and type(child.bn1) is nn.BatchNorm2d:
            setattr(module, name, FusedBlock(child))
        else:
            fuse_layers(child)


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
    """One convolution that does both, in the layout and precision that its device runs best."""
    folded = fuse_conv_bn_eval(conv, norm).requires_grad_(False)
    dtype = torch.float16 if folded.weight.is_cuda else torch.float32
    return folded.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


class FusedStem(nn.Module):
    def __init__(self, stem: OneStem | TwoStems) -> None:
        super().__init__()
        stems = [stem.visible, stem.infrared] if isinstance(stem, TwoStems) else [stem]
        self.convs = nn.ModuleList(_fold(each.conv1, each.bn1) for each in stems)

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        weights: list[Tensor] = [conv.get_parameter("weight") for conv in self.convs]
        biases = [conv.get_parameter("bias") for conv in self.convs]
        images = images.to(weights[0].dtype, memory_format=torch.channels_last)
        if len(weights) == 1:
            maps = F.conv2d(images, weights[0], stride=2, padding=3)
        else:
            maps = convolve_by_modality(images, infrared, weights)
        bias = torch.where(infrared[:, None], biases[-1], biases[0])[..., None, None]
        return F.max_pool2d(maps, 3, stride=2, padding=1).add_(bias).relu_()


class FusedBlock(nn.Module):
    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        depths = (1, 2, 3) if isinstance(block, Bottleneck) else (1, 2)
        convs = [_fold(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in depths]
        self.shortcut: nn.Module = nn.Identity()
        if block.downsample is not None:
            self.shortcut = shortcut = _fold(*block.downsample)
            convs[-1].get_parameter("bias").add_(shortcut.get_parameter("bias"))
            shortcut.bias = None  # Adding it on its own would cost a pass over the map.
        self.inner = nn.Sequential(*map(ConvReLU, convs[:-1]))
        self.last = ConvReLU(convs[-1])

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.to(self.last.conv.weight.dtype, memory_format=torch.channels_last)
        return self.last(self.inner(maps), self.shortcut(maps))


class ConvReLU(nn.Module):
    """relu(conv(x) + residual), in one kernel where the device's library has one."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        conv = self.conv
        weight, bias = conv.weight, conv.bias
        if torch.version.cuda and torch.backends.cudnn.is_acceptable(maps):
            geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
            if residual is None:
                return torch.cudnn_convolution_relu(maps, weight, bias, *geometry)  # type: ignore[arg-type]
            return torch.cudnn_convolution_add_relu(maps, weight, residual, 1, bias, *geometry)  # type: ignore[arg-type]
        if maps.is_cpu and torch.backends.mkldnn.is_available():
            fused = torch.ops.mkldnn._convolution_pointwise
            operands = (weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups)
            if residual is None:
                return fused(maps, *operands, "relu", [], "")
            return fused.binary(maps, residual, *operands, "add", 1, "relu", [], "")
        return (conv(maps) if residual is None else conv(maps) + residual).relu_()
