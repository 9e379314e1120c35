"""Builders for Hugging Face's DINOv2, with ScRL's three blocks and without them.

Give one to any script, as in: train.py --builder dinov2.py:scrl --image-size 252 126
"""

import torch
from transformers import Dinov2Model

from vireid.models import Backbone, Baseline, ScRL


def backbone() -> Backbone:
    return Backbone(
        Dinov2Model.from_pretrained("facebook/dinov2-small"),
        isr_after=["encoder.layer.2", "encoder.layer.5"],
        last_stage=["encoder.layer.11", "layernorm"],
        example=torch.zeros(1, 3, 112, 56),
    )


def scrl(num_classes: int) -> ScRL:
    return ScRL(num_classes, backbone())


def baseline(num_classes: int) -> Baseline:
    return Baseline(num_classes, backbone())
