"""Small networks from other code bases, each with the arguments of its Backbone."""

import timm
import torch
from torch import nn
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

from tests.models.small import narrow_resnet
from vireid.models import call_two_streams

SIZE = (64, 32)


def convnext():
    stages = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, 24, 1), CNBlockConfig(24, None, 1)]
    layers = {"isr_after": ["features.1", "features.3"], "last_stage": "features.5"}
    return ConvNeXt(stages, layer_scale=1.0), layers


def vit():
    network = timm.create_model("vit_tiny_patch16_224", img_size=SIZE, embed_dim=24, depth=4)
    return network, {"isr_after": ["blocks.0", "blocks.1"], "last_stage": "blocks.3"}


def swin():
    sizes = {"img_size": SIZE, "embed_dim": 6, "depths": (1, 1, 1), "num_heads": (1, 1, 1)}
    network = timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0, **sizes)
    return network, {"isr_after": ["layers.0", "layers.1"], "last_stage": "layers.2"}


def timm_resnet():
    network = timm.create_model("resnet10t", channels=(8, 8, 16, 24))
    return network, {"isr_after": ["layer1", "layer2"], "last_stage": "layer4"}


TRANSFORMER = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}


def dinov2():
    from transformers import Dinov2Config, Dinov2Model

    layers = {"isr_after": ["encoder.layer.0"], "last_stage": ["encoder.layer.2", "layernorm"]}
    return Dinov2Model(Dinov2Config(image_size=32, **TRANSFORMER)), layers


def clip():
    from transformers import CLIPVisionConfig, CLIPVisionModel

    class AnySize(CLIPVisionModel):
        def forward(self, pixel_values):
            return super().forward(pixel_values, interpolate_pos_encoding=True)

    network = AnySize(CLIPVisionConfig(image_size=32, intermediate_size=32, **TRANSFORMER))
    blocks = [name for name, _ in network.named_modules() if name[:-1].endswith("layers.")]
    return network, {"isr_after": blocks[:2], "last_stage": blocks[-1]}


class Block(nn.Module):
    """Tokens first, a further argument and a tuple result, as in the original CLIP and in BERT."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(24, 2)

    def forward(self, tokens, *, gain):
        mixed, weights = self.attention(tokens, tokens, tokens)
        return tokens + gain * mixed, weights


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Conv2d(3, 24, 8, 8), nn.ModuleList(Block() for _ in "abc")

    def forward(self, images):
        tokens = self.embed(images).flatten(2).permute(2, 0, 1)
        for block in self.blocks:
            tokens, _ = block(tokens, gain=0.5)
        return tokens.mean(0)


def tokens_first():
    return TokensFirst(), {"isr_after": ["blocks.0"], "last_stage": "blocks.2"}


class Nesting(nn.Linear):
    def forward(self, hidden):
        return (super().forward(hidden).tanh(), None), 8, 4


class ByKeyword(nn.Module):
    """Features given by keyword, and returned inside a tuple's tuple, as in PVT."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 24, 8, 8)
        self.blocks = nn.ModuleList(Nesting(24, 24) for _ in "abc")

    def forward(self, images):
        tokens = self.embed(images).flatten(2).mT
        for block in self.blocks:
            (tokens, _), *_ = block(hidden=tokens)
        return tokens


def by_keyword():
    return ByKeyword(), {"isr_after": ["blocks.0"], "last_stage": ["blocks.1", "blocks.2"]}


class TwoStreams(nn.Module):
    """AGW's way: a stem for each modality, visible rows first, and stages run block by block."""

    def __init__(self):
        super().__init__()
        self.day, self.night, self.base = (
            nn.Conv2d(3, 3, 1),
            nn.Conv2d(3, 3, 1),
            narrow_resnet(width=3),
        )

    def forward(self, x1, x2, modal=0):
        maps = torch.cat([self.day(x1), self.night(x2)])
        for stage in (self.base.layer1, self.base.layer2, self.base.layer3, self.base.layer4):
            for block in stage:
                maps = block(maps)
        return maps.mean((2, 3))


class Masked(TwoStreams):
    def forward(self, images, infrared):
        return super().forward(images[~infrared], images[infrared])


STAGES = {"isr_after": ["base.layer1", "base.layer2"], "last_stage": "base.layer4"}


def two_streams():
    return TwoStreams(), {**STAGES, "call": call_two_streams}


def masked():
    return Masked(), STAGES


NETWORKS = [convnext, vit, swin, timm_resnet, dinov2, clip, tokens_first, two_streams, masked]
NETWORKS += [by_keyword]
