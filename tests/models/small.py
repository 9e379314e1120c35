"""Small models and batches for tests."""

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet


def narrow_resnet(block=BasicBlock, width=16):
    """One block per stage, and ``width`` channels where a real ResNet has 64."""
    with torch.device("meta"):
        resnet = ResNet(block, [1, 1, 1, 1])
    resnet.conv1, resnet.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
    resnet.inplanes, resnet.fc = width, nn.Linear(8 * width * block.expansion, 5)
    for stage in range(4):
        layer = resnet._make_layer(block, width << stage, 1, stride=2 if stage else 1)
        setattr(resnet, f"layer{stage + 1}", layer)
    return resnet


BLOCKS = (BasicBlock, Bottleneck)


class Flattening(nn.Module):
    """Takes a view that a channels-last map refuses."""

    def forward(self, maps):
        return maps.view(len(maps), -1).tanh().view_as(maps)


def as_if_trained(model):
    """Give every BN its own values, so that no attention is the identity and the stems differ."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (norm.weight, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (norm.bias, norm.running_mean):
                nn.init.uniform_(tensor, -0.2, 0.2)
    return model


def batch():
    """Images, the infrared mask, shapes and labels, with the modalities shuffled."""
    infrared = torch.tensor([True, False, False, True, True, False])
    images, shapes = torch.randn(2, 6, 3, 64, 32)
    return images, infrared, shapes, torch.tensor([0, 0, 1, 1, 2, 2])
