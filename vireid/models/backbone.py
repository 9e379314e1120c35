"""Any network as a backbone."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from vireid._checks import check_type
from vireid._normalisation import DEVIATION, MEAN
from vireid.models._probe import probe
from vireid.models._taps import Call, Taps


class Backbone:
    """A network of your own, unedited, for :class:`ScRL`, :class:`Baseline` or :class:`CRI`.

    Its layers are read by hooks for the length of each call, so it keeps its structure; training
    does update its weights. The named layers must each run once. They may take further arguments,
    return a tuple whose first item is the features, and be checkpointed with
    ``use_reentrant=False``.

    Args:
        network: Takes a batch of images, and the mask too if its second parameter is ``infrared``.
        last_stage: The layer whose output is pooled, named as in ``network.named_modules()``. SFP
            copies it, and AFE follows it. It may be a list of layers that feed one another, such as
            a transformer's last block and final norm.
        example: A batch of images, for its size, type and device.
        isr_after: Early layers that ISR follows.
        layout: ``"BCHW"``, ``"BHWC"``, ``"BNC"``, ``"NBC"`` or ``"BCN"``, for all layers or by
            name; N counts tokens. It is worked out from the network, and asked for if that fails.
        call: ``call(network, images, infrared)`` runs a network that takes other arguments. The
            visible images come first.
        mean: The channel means that the network expects, if not ImageNet's. The model still takes
            ImageNet-normalised images, and converts them.
        deviation: Likewise.

    Example:
        >>> import torch, torchvision
        >>> network, images = torchvision.models.swin_t(), torch.randn(2, 3, 128, 64)
        >>> backbone = Backbone(network, last_stage=["features.7", "norm"], example=images)
        >>> Baseline(10, backbone).embed(images, torch.tensor([True, False])).shape
        torch.Size([2, 768])
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        last_stage: str | Sequence[str],
        example: Tensor,
        isr_after: Sequence[str] = (),
        layout: str | Mapping[str, str] | None = None,
        call: Call | None = None,
        mean: Sequence[float] = MEAN,
        deviation: Sequence[float] = DEVIATION,
    ) -> None:
        check_type("network", network, nn.Module)
        check_type("example", example, Tensor)
        if len(mean) != 3 or len(deviation) != 3 or min(deviation) <= 0:
            raise ValueError(
                f"mean and deviation must hold a value for R, G and B, got {mean} and {deviation}"
            )
        early, last = ([n] if isinstance(n, str) else list(n) for n in (isr_after, last_stage))
        call = call or _usual_call(network)
        self.network = network
        self.taps = Taps(early, last, call, tuple(map(float, mean)), tuple(map(float, deviation)))
        probe(network, self.taps, example, layout)


def _call_with_mask(network: nn.Module, images: Tensor, infrared: Tensor) -> Any:
    return network(images, infrared)


def _usual_call(network: nn.Module) -> Call | None:
    parameters = list(inspect.signature(network.forward).parameters.values())
    others = parameters[1:]
    if others and others[0].name == "infrared" and parameters[0].name != "visible":
        return _call_with_mask
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if needed := [p.name for p in others if p.default is p.empty and p.kind not in variadic]:
        raise ValueError(
            f"the network also needs {', '.join(needed)}, so give call=; "
            "for one that takes visible and infrared images apart, call=call_two_streams"
        )
    return None
