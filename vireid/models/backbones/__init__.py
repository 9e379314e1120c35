"""From a model's ``backbone`` argument to its streams."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchvision.models import ResNet

from vireid._utils import StrPath
from vireid.models.backbones.own import Backbone
from vireid.models.backbones.resnet import RESNETS, Stream, StreamTaps, make_resnet
from vireid.models.backbones.taps import Taps
from vireid.models.backbones.timm_models import takes_size, timm_backbone, timm_config

type AnyBackbone = str | ResNet | Backbone


def make_streams(
    backbone: AnyBackbone, weights: StrPath | None, image_size: tuple[int, int], two_stems: bool
) -> tuple[Any, Taps | StreamTaps, Callable[[], Any]]:
    """The appearance stream, how it is read, and what makes a shape stream like it."""
    if isinstance(backbone, ResNet) or backbone in RESNETS:
        resnet = make_resnet(backbone, weights)
        stream = Stream(resnet, two_stems=two_stems)
        return stream, StreamTaps(stream), partial(Stream, resnet, two_stems=False)
    if isinstance(backbone, str):
        network, taps = timm_backbone(backbone, weights, image_size)
    elif not isinstance(backbone, Backbone):
        raise TypeError(
            f"backbone must be a name, a torchvision ResNet or a Backbone, got "
            f"{type(backbone).__name__}; Backbone(network, ...) wraps any network"
        )
    elif weights is not None:
        raise ValueError("weights are for a named backbone; load a Backbone's into its network")
    else:
        network, taps = backbone.network, backbone.taps
    return network, taps, partial(taps.copy_for_shapes, network)


def backbone_defaults(
    name: str, weights: str | None = None, image_size: Sequence[int] | None = None
) -> dict[str, Any]:
    """What a named backbone brings: its full name, its pretrained ``weights`` and its ``resample``.

    A torchvision ResNet has no filter of its own, so a recipe's stands.

    Args:
        name: A torchvision ResNet or a timm model.
        weights: If this is another timm tag of the same model, its preprocessing is used.
        image_size: If the model cannot take this size, the result has its own ``image_size`` too.

    Example:
        >>> backbone_defaults("resnet50")
        {'backbone': 'resnet50', 'weights': 'timm/resnet50.tv_in1k'}
        >>> backbone_defaults("vit_small_patch14_dinov2")["resample"]
        'bicubic'
    """
    if name in RESNETS:
        return {"backbone": name, "weights": f"timm/{name}.tv_in1k"}
    architecture = name.removeprefix("timm/").partition(".")[0]
    is_other_tag = weights and weights.startswith(f"timm/{architecture}.")
    config = timm_config(str(weights) if is_other_tag else name)
    fits = image_size is None or takes_size(name, (image_size[0], image_size[1]))
    return ({} if fits else {"image_size": list(config.input_size[1:])}) | {
        "backbone": f"{architecture}.{config.tag}" if config.tag else architecture,
        "weights": config.hf_hub_id,
        "resample": config.interpolation,
    }
