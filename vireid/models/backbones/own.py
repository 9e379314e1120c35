"""Any network as a backbone. It is run on noise, to learn its layers' order, layouts and widths."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from vireid._utils import check_choice, check_type
from vireid._utils.arrays import DEVIATION, MEAN
from vireid._utils.layers import copy_of, evaluating, is_hooked, noise, own_weights_only
from vireid.models.backbones.taps import Call, Taps, features_in

LAYOUTS = ("BCHW", "BHWC", "BNC", "NBC", "BCN")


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
        mean, deviation: The normalisation that the network expects, if not ImageNet's. The model
            still takes ImageNet-normalised images, and converts them.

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
        if is_hooked(*network.modules()):  # It is copied to be embedded with, so fail now.
            with own_weights_only(copied := copy_of(network)):
                _outputs(copied, self.taps, noise(example, example.shape[-2:]))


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


def probe(network: nn.Module, taps: Taps, example: Tensor, layout: Any) -> None:
    """Check the named layers, and fill in ``taps.layouts`` and ``taps.widths``."""
    known = [name for name, _ in network.named_modules(remove_duplicate=False) if name]
    for name in (*taps.early, *taps.last):
        if name not in known:
            check_choice("each layer", name, [name for name in known if name.count(".") < 2])
    given = layout if isinstance(layout, Mapping) else dict.fromkeys(taps.outputs, layout)
    for name, value in given.items():
        check_choice("each layer in layout", name, taps.outputs)
        check_choice("layout", value, (*LAYOUTS, None))
    images = noise(example, example.shape[-2:])
    outputs = _outputs(network, taps, images)
    for at, (name, output) in enumerate(zip(taps.outputs, outputs, strict=True)):
        fitting = [o for o in LAYOUTS if len(o) == output.ndim and given.get(name) in (o, None)]
        fitting = [o for o in fitting if output.shape[o.index("B")] == len(images)]
        fitting = _narrowed(fitting, network, taps, at, images, output)
        if len(fitting) != 1:
            wanted = given.get(name) or " or ".join(fitting or LAYOUTS)
            raise ValueError(
                f"the output of layer {name!r} must have shape {wanted}; for {len(images)} images "
                f"it is {tuple(output.shape)}" + ". Say which with layout=" * bool(fitting)
            )
        taps.layouts.append(fitting[0])
        taps.widths.append(output.shape[fitting[0].index("C")])
    if taps.last[1:] and not images.is_meta and not _is_chain(network, taps, images):
        raise ValueError(f"each layer of last_stage must feed the next directly, got {taps.last}")
    if taps.call is not None and not images.is_meta:
        # The first row must belong to the first image, or features would get the wrong labels.
        change = outputs[-1] - _outputs(network, taps, torch.cat([images[:1], -images[1:]]))[-1]
        if change.select(taps.layouts[-1].index("B"), 0).norm() > 0.01 * change.norm():
            raise ValueError(
                "the network must keep its images in their order, or put the visible ones first; "
                "this one moves them"
            )


def _outputs(network: nn.Module, taps: Taps, images: Tensor) -> list[Tensor]:
    infrared = torch.arange(len(images), device=images.device) > 0
    with torch.no_grad(), evaluating(network), taps.recording(network) as (inputs, outputs):
        taps.run(network, images, infrared)
    order = [taps.outputs[at] for at, _ in outputs]
    if order != taps.outputs or len(inputs) != len(taps.last):
        raise ValueError(
            f"the layers must run once each in the order {taps.early + taps.last}, "
            f"but ran as {order}"
        )
    for name, (_, output) in zip(order, outputs, strict=True):
        if features_in(output) is None:
            raise TypeError(f"layer {name!r} must return a tensor, got {type(output).__name__}")
    return [features_in(output) for _, output in outputs]


def _narrowed(
    layouts: list[str], network: nn.Module, taps: Taps, at: int, images: Tensor, output: Tensor
) -> list[str]:
    """The layouts that the evidence leaves. Evidence that fits none of them says nothing."""
    height, width = images.shape[-2:]
    sizes = {one: dict(zip(one, output.shape, strict=True)) for one in layouts}
    # A map has about its picture's proportions.
    tallness = {o: sizes[o]["H"] / sizes[o]["W"] * width / height for o in layouts if "H" in o}
    layouts = [one for one in tallness if 0.5 < tallness[one] < 2] or layouts
    if layouts[1:]:
        # A larger picture changes neither batch nor channels. Many transformers refuse one.
        with suppress(Exception):
            larger = _outputs(network, taps, noise(images, (2 * height, 2 * width)))[at].shape
            kept = [o for o in layouts if all(larger[o.index(a)] == sizes[o][a] for a in "BC")]
            layouts = kept or layouts
    # The layer's weights are as wide as its channels.
    widths = {n for one in network.get_submodule(taps.outputs[at]).parameters() for n in one.shape}
    return [one for one in layouts if sizes[one]["C"] in widths] or layouts


@torch.no_grad()
def _is_chain(network: nn.Module, taps: Taps, images: Tensor) -> bool:
    """SFP runs the last stage's layers one after another, so the network must do so too."""
    with evaluating(network), suppress(RuntimeError):
        infrared = torch.arange(len(images), device=images.device) > 0
        _, last, replay = taps.read(network, images, infrared)
        return torch.allclose(replay(taps.last_stage(network)), last, atol=1e-4)
    return False
