"""The papers' augmentations, on whole batches, on the batch's device, with no host wait."""

import math
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vireid._autocast import autocast_off
from vireid._checks import check_choice, check_type

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ERASED_COLOUR = (0.4914, 0.4822, 0.4465)
LUMA = (0.2989, 0.5870, 0.1140)
PADDING, PAPER_WIDTH = 10, 144


class Augmented(NamedTuple):
    """What :func:`augment` returns.

    Attributes:
        images: Normalised float32, shaped like the input.
        shapes: Likewise, with three channels; None if none were given.
    """

    images: Tensor
    shapes: Tensor | None


def normalize(images: Tensor) -> Tensor:
    """uint8 ``(..., 3, H, W)`` RGB, or one grey channel, to ImageNet-normalised float32 RGB.

    >>> import torch
    >>> normalize(torch.zeros(1, 3, 1, 1, dtype=torch.uint8)).flatten()
    tensor([-2.1179, -2.0357, -1.8044])
    """
    _check_pixels("images", images, (1, 3))
    scale, shift = _normalisation(images)
    return images.expand(*images.shape[:-3], 3, -1, -1).float().mul_(scale).add_(shift)


def augment(
    images: Tensor,
    shapes: Tensor | None = None,
    *,
    recipe: Literal["scrl", "cri"] = "scrl",
    generator: torch.Generator | None = None,
) -> Augmented:
    """Augment and normalise a batch. Every image, and every frame, gets its own draw.

    Both recipes pad by 10 pixels, crop and flip. Images narrower than the papers' 144 pixels get
    proportionally less padding. A shape map shares its image's crop and flip, and nothing else.

    ``"scrl"``
        Pads with zeros. After normalising come CAJ's channel random erasing (probability 0.5,
        2–40% of the area) and channel adaptive grey (R, G or B a quarter of the time each, luma an
        eighth).
    ``"cri"``
        SAAI's. Pads by mirroring, copies R, G or B to all channels with probability 1/11 each,
        normalises, and erases with Gaussian noise (probability 0.5, 2–33% of the area).

    Args:
        images: uint8 ``(B, 3, H, W)`` or ``(B, T, 3, H, W)``.
        shapes: uint8, laid out like the images with one channel.
        recipe: ``"scrl"`` or ``"cri"``.
        generator: The source of randomness, on the images' device.

    Example:
        >>> import torch
        >>> images, shapes = torch.randint(256, (8, 4, 64, 32), dtype=torch.uint8).split(3, dim=1)
        >>> augment(images, shapes).shapes.shape
        torch.Size([8, 3, 64, 32])
    """
    check_choice("recipe", recipe, ("scrl", "cri"))
    _check_pixels("images", images, (3,))
    if generator is not None:
        check_type("generator", generator, torch.Generator)
    layout, grey = images.shape, images[..., :1, :, :]
    if shapes is not None:
        _check_pixels("shapes", shapes, (1,))
        if shapes.shape != grey.shape:
            raise ValueError(f"shapes must be {tuple(grey.shape)}, got {tuple(shapes.shape)}")
    pixels = torch.cat([images, grey if shapes is None else shapes], dim=-3)
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    pixels = _crop_and_flip(pixels, generator, mirror=recipe == "cri")
    with autocast_off(pixels):
        colour = _grey_and_erase(pixels[:, :3], recipe, generator)
    outline = None if shapes is None else normalize(pixels[:, 3:]).reshape(layout)
    return Augmented(colour.reshape(layout), outline)


def _check_pixels(name: str, pixels: Tensor, channels: tuple[int, ...]) -> None:
    check_type(name, pixels, Tensor)
    if pixels.dtype != torch.uint8:
        raise TypeError(f"{name} must be a uint8 tensor, got {pixels.dtype}")
    if pixels.ndim < 3 or pixels.shape[-3] not in channels:
        raise ValueError(
            f"{name} must have shape (B, {channels[-1]}, H, W), got {tuple(pixels.shape)}"
        )


def _normalisation(like: Tensor) -> tuple[Tensor, Tensor]:
    """The (3, 1, 1) scale and shift from uint8 to normalised values."""
    shift = [-mean / deviation for mean, deviation in zip(MEAN, DEVIATION, strict=True)]
    return _per_channel([1 / (255 * d) for d in DEVIATION], like), _per_channel(shift, like)


def _per_channel(values: list[float] | tuple[float, ...], like: Tensor) -> Tensor:
    # torch.tensor(values, device=...) would make the host wait for the device.
    return torch.tensor(values, dtype=torch.float32).to(like.device, non_blocking=True)[
        :, None, None
    ]


def _crop_and_flip(pixels: Tensor, generator: torch.Generator | None, *, mirror: bool) -> Tensor:
    """Pad, crop and flip (B, 4, H, W) by looking up each output pixel; nothing is really padded."""
    count, _, height, width = pixels.shape
    draw = partial(torch.randint, size=(count, 1), generator=generator, device=pixels.device)
    padding = min(PADDING, round(PADDING * width / PAPER_WIDTH))
    rows = torch.arange(height, device=pixels.device) + draw(-padding, padding + 1)
    columns = torch.arange(width, device=pixels.device) + draw(-padding, padding + 1)
    columns = torch.where(draw(0, 2).bool(), columns.flip(1), columns)
    source_rows, source_columns = _reflected(rows, height), _reflected(columns, width)
    planes = torch.arange(count * 4, device=pixels.device).view(count, 4, 1) * height
    lines = pixels.reshape(-1, width).index_select(0, (planes + source_rows[:, None]).flatten())
    pixels = lines.view(pixels.shape).gather(3, source_columns[:, None, None].expand_as(pixels))
    if not mirror:
        pixels *= (rows == source_rows).byte()[:, None, :, None]
        pixels *= (columns == source_columns).byte()[:, None, None]
    return pixels


def _reflected(index: Tensor, size: int) -> Tensor:
    return torch.minimum(index % (2 * size), (-1 - index) % (2 * size))


def _grey_and_erase(pixels: Tensor, recipe: str, generator: torch.Generator | None) -> Tensor:
    choice = torch.rand(len(pixels), generator=generator, device=pixels.device)
    scale, shift = _normalisation(pixels)
    if recipe == "scrl":
        mix = _grey_mixes(choice * 4, luma_until=3.5)
        colour = _recolour(pixels, mix * scale.flatten(), mix @ shift[..., 0])
        erased = _rectangles(colour, generator, largest=0.4, attempts=100, log_ratio=False)
        filling = (mix @ _per_channel(ERASED_COLOUR, pixels)[..., 0])[..., None]
    else:
        mix = _grey_mixes(choice * 11, luma_until=3)
        colour = _recolour(pixels, scale[..., 0] * mix, shift[..., 0])
        erased = _rectangles(colour, generator, largest=0.33, attempts=10, log_ratio=True)
        filling = torch.empty_like(colour).normal_(generator=generator)
    return torch.where(erased, filling, colour, out=colour)


def _rectangles(
    images: Tensor,
    generator: torch.Generator | None,
    largest: float,
    attempts: int,
    log_ratio: bool,
) -> Tensor:
    """A (B, 1, H, W) mask: for half of the images, the first random rectangle that fits."""
    count, _, height, width = images.shape
    uniform = partial(torch.rand, generator=generator, device=images.device)
    area = (0.02 + (largest - 0.02) * uniform(count, attempts)) * (height * width)
    spread = uniform(count, attempts)
    ratio = (
        0.3 * (spread * math.log(3.3 / 0.3)).exp() if log_ratio else 0.3 + spread * (1 / 0.3 - 0.3)
    )
    tall, wide = (area * ratio).sqrt().round(), (area / ratio).sqrt().round()
    fits = (tall < height) & (wide < width)
    first = fits.byte().argmax(1, keepdim=True)

    def span(lengths: Tensor, size: int) -> Tensor:
        length = lengths.gather(1, first)
        start = (uniform(count, 1) * (size - length + 1)).floor()
        position = torch.arange(size, device=images.device)
        return (position >= start) & (position < start + length)

    chosen = fits.any(1, keepdim=True) & (uniform(count, 1) < 0.5)
    return (span(tall, height) & chosen)[:, None, :, None] & span(wide, width)[:, None, None]


def _grey_mixes(choice: Tensor, luma_until: float) -> Tensor:
    """(B, 3, 3) channel mixes. Choices below 3 copy that channel; then come luma and no change."""
    unchanged = torch.eye(3, dtype=torch.float32, device=choice.device)
    grey = torch.cat([unchanged, _per_channel(LUMA, choice).view(1, 3)])[choice.long().clamp(max=3)]
    return torch.where((choice < luma_until)[:, None, None], grey[:, None], unchanged)


def _recolour(pixels: Tensor, mix: Tensor, shift: Tensor) -> Tensor:
    """Normalising and greying are both affine in a pixel's channels, so one product does both."""
    return torch.baddbmm(shift, mix, pixels.flatten(2).float()).view(pixels.shape)
