"""ResNet layers for inference, with BN, the residual and the ReLU folded into each convolution.

Only what is recognised exactly is folded. Any other layer, or one with a hook, runs as it is.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck

from vireid._utils.layers import is_hooked
from vireid.models.backbones.resnet import OneStem, TwoStems
from vireid.modules.norms import RowBatchNorm2d

DEPTHS = {BasicBlock: (1, 2), Bottleneck: (1, 2, 3)}


def fuse_layers(module: nn.Module) -> None:
    """Replace, in place, the plain stems and ResNet blocks in an evaluation-mode module."""
    for name, child in module.named_children():
        if _is_plain_stem(child):
            setattr(module, name, FusedStem(child))  # type: ignore[arg-type]
        elif _is_plain_block(child):
            setattr(module, name, FusedBlock(child))
        elif not is_hooked(child):
            fuse_layers(child)


def cast_fused_layers(module: nn.Module, dtype: torch.dtype) -> None:
    """Store the folded weights as ``dtype``, since autocast does not reach the fused kernels."""
    for layer in module.modules():
        if isinstance(layer, FusedStem | FusedBlock):
            layer.to(dtype)


def _folds(conv: object, norm: object) -> bool:
    if type(conv) is not nn.Conv2d or type(norm) not in (nn.BatchNorm2d, RowBatchNorm2d):
        return False
    is_zero_padded = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return is_zero_padded and norm.running_mean is not None  # type: ignore[attr-defined]


def _is_plain_block(block: Any) -> bool:
    if type(block) not in DEPTHS or type(block.relu) is not nn.ReLU or is_hooked(*block.modules()):
        return False
    pairs = _pairs(block)
    if (shortcut := block.downsample) is not None:
        pairs.append(tuple(shortcut) if type(shortcut) is nn.Sequential else ())
    return all(len(pair) == 2 and _folds(*pair) for pair in pairs)


def _is_plain_stem(stem: Any) -> bool:
    if type(stem) not in (OneStem, TwoStems) or is_hooked(*stem.modules()):
        return False
    sides = _sides(stem)
    alike = len({side.conv1.extra_repr() for side in sides}) == 1
    finishes = list(map(type, stem.finish)) == [nn.MaxPool2d, nn.ReLU]
    folds = all(_folds(side.conv1, side.bn1) and side.conv1.groups == 1 for side in sides)
    return alike and finishes and folds


def _pairs(block: Any) -> list[tuple[Any, ...]]:
    return [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in DEPTHS[type(block)]]


def _sides(stem: Any) -> list[Any]:
    return [stem.visible, stem.infrared] if isinstance(stem, TwoStems) else [stem]


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
    """One convolution that does both, in the layout that runs best."""
    folded = fuse_conv_bn_eval(conv, norm).requires_grad_(False)
    return folded.to(memory_format=torch.channels_last)


class FusedStem(nn.Module):
    """Both stems in one convolution: each image fills its modality's three of six channels."""

    def __init__(self, stem: OneStem | TwoStems) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_fold(side.conv1, side.bn1) for side in _sides(stem))
        self.pool = stem.finish[0]

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        convs: list[Any] = list(self.convs)
        images = images.to(convs[0].weight.dtype, memory_format=torch.channels_last)
        if convs[1:]:
            chosen = infrared[:, None, None, None]
            images = torch.cat([images * ~chosen, images * chosen], dim=1)
        weight = torch.cat([conv.weight for conv in convs], dim=1)
        maps = F.conv2d(images, weight, None, convs[0].stride, convs[0].padding, convs[0].dilation)
        bias = torch.where(infrared[:, None], convs[-1].bias, convs[0].bias)[..., None, None]
        return self.pool(maps).add_(bias).relu_()


class FusedBlock(nn.Module):
    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        convs = [_fold(*pair) for pair in _pairs(block)]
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
    """relu(conv(x) + residual), in one cuDNN kernel for float16."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        conv = self.conv
        weight, bias = conv.weight, conv.bias
        # float32 is what the others are checked against, so it keeps to the ordinary operator.
        is_fusable = torch.version.cuda and maps.dtype == torch.float16
        if is_fusable and torch.backends.cudnn.is_acceptable(maps):
            geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
            if residual is None:
                return torch.cudnn_convolution_relu(maps, weight, bias, *geometry)  # type: ignore[arg-type]
            return torch.cudnn_convolution_add_relu(maps, weight, residual, 1, bias, *geometry)  # type: ignore[arg-type]
        return (conv(maps) if residual is None else conv(maps).add_(residual)).relu_()
