"""Recognising a model that the library can build again from names alone."""

from dataclasses import replace

import torch
import torchvision
from torch import nn

from vireid.models import CRI, Baseline, ReIDModel, ScRL
from vireid.models._resnet import RESNETS, Stream
from vireid.models.inference import inference_copy
from vireid.training._likeness import layers_of
from vireid.training.settings import RunSettings

# Other ablations differ from one of these only in training.
VARIANTS: dict[type, list[tuple[str, str | None]]] = {
    ScRL: [("scrl", ablation) for ablation in (None, "sfp", "afe-1-stage", "afe-3-stages")],
    Baseline: [("baseline", None), ("agw", None)],
    CRI: [("cri", None)],
}


def stock_settings(model: ReIDModel, image_size: tuple[int, int]) -> RunSettings | None:
    """Settings that build the same inference network, or None if it takes a builder."""
    if type(model) not in VARIANTS or not (backbone := _backbone_name(model)):
        return None
    for kind, ablation in VARIANTS[type(model)]:
        settings = RunSettings([0], kind, backbone, ablation, image_size=image_size)
        if kind == "agw" and backbone not in RESNETS:
            continue
        with torch.random.fork_rng(devices=[]), torch.device(settings.cheapest_device):
            built = settings.build()
        has_parts = set(model.parts) <= set(built.heads)
        if has_parts and layers_of(inference_copy(built, model.parts)) == layers_of(model):
            return replace(settings, identities=[])
    return None


def _backbone_name(model: ReIDModel) -> str | None:
    if not isinstance(stream := model.appearance, Stream):
        return getattr(model.taps, "name", None)
    for name in RESNETS:
        with torch.device("meta"):
            stages = Stream(torchvision.models.get_model(name), two_stems=False).stages
        if _kernels(stages) == _kernels(stream.stages):
            return name
    return None


def _kernels(stages: nn.Module) -> list[torch.Size]:
    return [p.shape for name, p in stages.named_parameters() if ".conv" in name]
