"""Telling whether a model that is built again is the one that was saved."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vireid._files import StrPath
from vireid.models import ReIDModel
from vireid.models._probe import BATCH, noise
from vireid.models.inference import inference_copy

SAMPLE_WIDTH = 256
SAME_NETWORK = 0.9999  # The least cosine between two machines' results, with room to spare.


def layers_of(model: ReIDModel) -> set[str]:
    """What shapes a model's output besides its weights."""

    def describe(layer: nn.Module) -> str:
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm):
            return f"BatchNorm({layer.num_features}, eps={layer.eps})"  # Alike in evaluation.
        return f"{type(layer).__name__}({layer.extra_repr()})"

    layers = ((name, layer) for name, layer in model.named_modules() if ".metric" not in name)
    return {f"{name}: {describe(layer)}" for name, layer in layers} | {
        f"parts: {list(model.parts)}"
    }


def losses_of(model: ReIDModel) -> set[str]:
    """Each head's metric loss."""
    metrics = {name: getattr(head, "metric", None) for name, head in model.heads.items()}
    return {f"{name}'s metric: {describe_loss(one)}" for name, one in metrics.items() if one}


def describe_loss(loss: Any) -> str:
    """A loss's name and plain settings, the same for ``wrt_loss`` and ``WRTLoss()``."""
    function = loss.func if isinstance(loss, partial) else loss
    if inspect.isroutine(function):
        parameters = inspect.signature(loss).parameters.values()
        name, settings = function.__name__, {one.name: one.default for one in parameters}
        if inspect.isfunction(function):
            settings |= inspect.getclosurevars(function).nonlocals
    else:
        name, accepted = type(function).__name__, inspect.signature(type(function)).parameters
        settings = {key: value for key, value in vars(function).items() if key in accepted}
    plain = sorted((k, v) for k, v in settings.items() if type(v) in (bool, int, float, str))
    return f"{name.lower().replace('_', '')}({', '.join(f'{k}={v}' for k, v in plain)})"


def sample_of(model: Any, image_size: tuple[int, int]) -> list[float]:
    """Part of what a model makes of fixed noise, on the CPU."""
    images, infrared = (
        noise(torch.empty(0, dtype=torch.float32), image_size),
        torch.arange(BATCH) > 0,
    )
    embeddings: Tensor = inference_copy(model).cpu().embed(images, infrared)
    return embeddings[:, :: -(-embeddings.shape[1] // SAMPLE_WIDTH)].flatten().tolist()


def check_sample(
    model: Any, image_size: tuple[int, int], stored: Sequence[float] | None, source: StrPath
) -> None:
    """Refuse a network that takes the stored weights but computes something else with them."""
    if stored is None:
        return
    found, expected = (torch.tensor(each) for each in (sample_of(model, image_size), stored))
    if found.shape != expected.shape or F.cosine_similarity(found, expected, dim=0) < SAME_NETWORK:
        raise ValueError(
            f"{source}: the weights fit, but the model gives other features than it did when "
            "it was saved, so it is built differently now"
        )
