"""Running a network on noise, to learn its layers' order, layouts and widths."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from vireid._checks import check_choice
from vireid.models._taps import Taps, features_in
from vireid.models.model import evaluating

LAYOUTS = ("BCHW", "BHWC", "BNC", "NBC", "BCN")
BATCH = 3


def probe(
    network: nn.Module, taps: Taps, example: Tensor, layout: str | Mapping[str, str] | None
) -> None:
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
        fitting = [one for one in LAYOUTS if _fits(one, output) and given.get(name) in (one, None)]
        if fitting[1:]:
            fitting = _narrowed(fitting, network, taps, at, images, output)
        if len(fitting) != 1:
            wanted = given.get(name) or " or ".join(fitting or LAYOUTS)
            raise ValueError(
                f"the output of layer {name!r} must have shape {wanted}; for {BATCH} images it is "
                f"{tuple(output.shape)}" + ". Say which with layout=" * bool(fitting)
            )
        taps.layouts.append(fitting[0])
        taps.widths.append(output.shape[fitting[0].index("C")])
    if taps.last[1:]:
        _check_chain(network, taps, images)
    if taps.call is not None:
        _check_rows(network, taps, images, outputs[-1])


def noise(like: Tensor, size: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(BATCH, 3, *size, generator=generator, device="cpu").to(like)


def _outputs(network: nn.Module, taps: Taps, images: Tensor) -> list[Tensor]:
    infrared = torch.arange(BATCH, device=images.device) > 0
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


def _fits(layout: str, output: Tensor) -> bool:
    return len(layout) == output.ndim and output.shape[layout.index("B")] == BATCH


def _narrowed(
    layouts: list[str], network: nn.Module, taps: Taps, at: int, images: Tensor, output: Tensor
) -> list[str]:
    """The layouts that the evidence leaves. Evidence that fits none of them says nothing."""

    def size(layout: str, axis: str, of: Tensor = output) -> int:
        return of.shape[layout.index(axis)]

    def keep(fitting: list[str]) -> None:
        layouts[:] = fitting or layouts

    height, width = images.shape[-2:]
    # A map has its picture's proportions.
    keep([o for o in layouts if "H" in o and _near(size(o, "H") / size(o, "W"), height / width)])
    if layouts[1:]:
        # A larger picture changes neither batch nor channels. Many transformers refuse one.
        with suppress(Exception):
            larger = _outputs(network, taps, noise(images, (2 * height, 2 * width)))[at]
            keep([o for o in layouts if all(size(o, a, larger) == size(o, a) for a in "BC")])
    # The layer's weights are as wide as its channels.
    layer = network.get_submodule(taps.outputs[at])
    widths = {length for weight in layer.parameters() for length in weight.shape}
    keep([one for one in layouts if size(one, "C") in widths])
    return layouts


def _near(first: float, second: float) -> bool:
    """Whether two proportions could be one, rounded to whole positions."""
    return 0.5 < first / second < 2


def _check_chain(network: nn.Module, taps: Taps, images: Tensor) -> None:
    """SFP runs the last stage's layers one after another, so the network must do so too."""
    with torch.no_grad(), evaluating(network), suppress(RuntimeError):
        _, last, replay = taps.read(network, images, torch.arange(BATCH, device=images.device) > 0)
        if last.is_meta or torch.allclose(replay(taps.last_stage(network)), last, atol=1e-4):
            return
    raise ValueError(
        f"each layer of last_stage must feed the next directly, but {taps.last} do not"
    )


def _check_rows(network: nn.Module, taps: Taps, images: Tensor, output: Tensor) -> None:
    """The first row must belong to the first image, or features would get the wrong labels."""
    again = _outputs(network, taps, torch.cat([images[:1], -images[1:]]))[-1]
    first, second = (each.select(taps.layouts[-1].index("B"), 0) for each in (output, again))
    if not output.is_meta and (first - second).norm() > 0.01 * (output - again).norm():
        raise ValueError(
            "the network must keep its images in their order, or put the visible ones first; "
            "this one moves them"
        )
