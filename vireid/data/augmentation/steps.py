"""The field's augmentations, one by one.

Each takes ``(B, C, H, W)`` images or ``(B, T, C, H, W)`` tracklets, gives every image and frame its
own draw, returns a new tensor, and never makes the host wait for the device.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Generator, Tensor

from vireid._utils import check_count, check_number, check_shape, check_type
from vireid._utils.precision import autocast_off

ERASED_COLOUR = (0.4914, 0.4822, 0.4465)
LUMA = (0.2989, 0.5870, 0.1140)
PADDING, PAPER_WIDTH = 10, 144


def crop_and_flip(
    images: Tensor,
    *,
    padding: int | None = None,
    mirror: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Pad, crop back to size at a random place, and flip half of the images left to right.

    Args:
        images: Of any type, with any number of channels. Join a shape map to its image as a
            further channel, and the two share their crop and flip.
        padding: Pixels on each side. By default the papers' 10, and proportionally fewer for images
            narrower than their 144 pixels.
        mirror: Pad by mirroring, as SAAI does, and not with zeros.

    Example:
        >>> import torch
        >>> images, shapes = torch.rand(8, 3, 64, 32), torch.rand(8, 1, 64, 32)
        >>> images, shapes = crop_and_flip(torch.cat([images, shapes], dim=1)).split(3, dim=1)
        >>> shapes.shape
        torch.Size([8, 1, 64, 32])
    """
    frames = _frames(images, generator, rgb=False)
    count, channels, height, width = frames.shape
    padding = min(PADDING, round(PADDING * width / PAPER_WIDTH)) if padding is None else padding
    check_count("padding", padding, minimum=0)
    draw = partial(torch.randint, size=(count, 1), generator=generator, device=frames.device)
    arange = partial(torch.arange, device=frames.device)
    rows = arange(height) + draw(-padding, padding + 1)
    columns = arange(width) + draw(-padding, padding + 1)
    columns = torch.where(draw(0, 2).bool(), columns.flip(1), columns)
    # Each output pixel is looked up; nothing is really padded.
    source_rows, source_columns = _reflected(rows, height), _reflected(columns, width)
    planes = arange(count * channels).view(count, channels, 1) * height
    lines = frames.reshape(-1, width).index_select(0, (planes + source_rows[:, None]).flatten())
    frames = lines.view(frames.shape).gather(3, source_columns[:, None, None].expand_as(frames))
    if not mirror:
        frames *= (rows == source_rows).to(frames.dtype)[:, None, :, None]
        frames *= (columns == source_columns).to(frames.dtype)[:, None, None]
    return frames.reshape(images.shape)


def channel_random_erasing(
    images: Tensor, *, probability: float = 0.5, generator: Generator | None = None
) -> Tensor:
    """CAJ's erasing of normalised RGB images: fill a rectangle with a constant for each channel.

    The rectangle covers 2–40% of the image, with a ratio of sides uniform in 0.3 to 1/0.3.

    Example:
        >>> import torch
        >>> channel_random_erasing(torch.zeros(1, 3, 64, 32), probability=1).amax((0, 2, 3))
        tensor([0.4914, 0.4822, 0.4465])
    """
    frames = _frames(images, generator, floats=True)
    areas = _uniform(0.02, 0.4, frames, generator, attempts=100)
    ratios = _uniform(0.3, 1 / 0.3, frames, generator, attempts=100)
    erased = _rectangles(frames, areas, ratios, probability, generator)
    return torch.where(erased, per_channel(ERASED_COLOUR, frames), frames).reshape(images.shape)


def random_erasing(
    images: Tensor, *, probability: float = 0.5, generator: Generator | None = None
) -> Tensor:
    """Random erasing of normalised images, as in SAAI: fill a rectangle with normal noise.

    The rectangle covers 2–33% of the image, with a ratio of sides log-uniform in 0.3 to 3.3.

    Example:
        >>> import torch
        >>> random_erasing(torch.zeros(2, 3, 64, 32), probability=1).flatten(1).any(1)
        tensor([True, True])
    """
    frames = _frames(images, generator, rgb=False, floats=True)
    areas = _uniform(0.02, 0.33, frames, generator, attempts=10)
    ratios = _uniform(math.log(0.3), math.log(3.3), frames, generator, attempts=10).exp()
    erased = _rectangles(frames, areas, ratios, probability, generator)
    noise = frames.new_empty(frames.shape).normal_(generator=generator)
    return torch.where(erased, noise, frames).reshape(images.shape)


def channel_adaptive_grey(images: Tensor, *, generator: Generator | None = None) -> Tensor:
    """CAJ's channel adaptive grey: put R, G, B or luma in all channels of normalised images.

    R, G and B have probability 1/4 each, and luma 1/8. The last eighth is left unchanged.

    Example:
        >>> import torch
        >>> grey = channel_adaptive_grey(torch.randn(4000, 3, 1, 1))
        >>> round((grey[:, 0] == grey[:, 1]).float().mean().item() * 8)  # In eighths.
        7
    """
    frames = _frames(images, generator, floats=True)
    choice = _uniform(0, 4, frames, generator)
    # Each outcome is a 3×3 mix of the channels, so one product makes them all.
    unchanged = torch.eye(3, dtype=frames.dtype, device=frames.device)
    greys = torch.cat([unchanged, per_channel(LUMA, frames).view(1, 3)])
    mixes = greys[choice.long().clamp(max=3)].where(choice[..., None] < 3.5, unchanged)
    with autocast_off(frames):
        return (mixes @ frames.flatten(2)).reshape(images.shape)


def channel_exchange(images: Tensor, *, generator: Generator | None = None) -> Tensor:
    """CAJ's channel exchange, after normalising: copy R, G or B to all channels, equally often.

    Example:
        >>> import torch
        >>> exchanged = channel_exchange(torch.randn(8, 3, 64, 32))
        >>> exchanged[:, 0].equal(exchanged[:, 2])
        True
    """
    return random_channel_copy(images, probability=1, generator=generator)


def random_channel_copy(
    images: Tensor, *, probability: float = 3 / 11, generator: Generator | None = None
) -> Tensor:
    """SAAI's channel augmentation, before normalising: now and then, copy R, G or B to all three.

    Example:
        >>> import torch
        >>> copied = random_channel_copy(torch.randn(4000, 3, 1, 1))
        >>> round((copied[:, 0] == copied[:, 1]).float().mean().item() * 11)  # In elevenths.
        3
    """
    frames = _frames(images, generator)
    check_number("probability", probability, 0, 1)
    choice = _uniform(0, 3 / probability if probability else math.inf, frames, generator)
    # Where the choice is below 3, the channel that it names replaces all three.
    planes = torch.arange(3 * len(frames), device=frames.device).view(-1, 3)
    sources = torch.where(choice < 3, planes[:, :1] + choice.long(), planes)
    return frames.flatten(0, 1).index_select(0, sources.flatten()).view(images.shape)


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    """Three numbers as a (3, 1, 1) tensor of the type and device of ``like``."""
    # torch.tensor(values, device=...) would make the host wait for the device.
    numbers = torch.tensor(values, dtype=like.dtype)[:, None, None]
    return numbers.to(like.device, non_blocking=like.is_cuda)  # MPS would read it once it is freed.


def _frames(
    images: Tensor, generator: Generator | None, *, rgb: bool = True, floats: bool = False
) -> Tensor:
    """Checked images as (N, C, H, W)."""
    check_type("images", images, Tensor)
    if generator is not None:
        check_type("generator", generator, Generator)
    fits = images.ndim >= 3 and all(images.shape[-3:]) and (not rgb or images.shape[-3] == 3)
    check_shape("images", images, f"(B, {3 if rgb else 'C'}, H, W)", fits)
    if floats and not images.is_floating_point():
        raise TypeError(f"images must be floats, as normalize gives them, got {images.dtype}")
    return images.reshape(-1, *images.shape[-3:])


def _uniform(
    low: float, high: float, frames: Tensor, generator: Generator | None, attempts: int = 1
) -> Tensor:
    """(N, attempts) draws."""
    size = len(frames), attempts
    draws = torch.rand(size, generator=generator, dtype=torch.float32, device=frames.device)
    return low + (high - low) * draws


def _reflected(index: Tensor, size: int) -> Tensor:
    return torch.minimum(index % (2 * size), (-1 - index) % (2 * size))


def _rectangles(
    frames: Tensor, areas: Tensor, ratios: Tensor, probability: float, generator: Generator | None
) -> Tensor:
    """An (N, 1, H, W) mask: the first attempt that fits, placed uniformly, or none."""
    check_number("probability", probability, 0, 1)
    height, width = frames.shape[-2:]
    pixels = areas * (height * width)
    tall, wide = (pixels * ratios).sqrt().round(), (pixels / ratios).sqrt().round()
    fits = (tall < height) & (wide < width)
    first = fits.byte().argmax(1, keepdim=True)

    def span(lengths: Tensor, size: int) -> Tensor:
        length = lengths.gather(1, first)
        start = (_uniform(0, 1, frames, generator) * (size - length + 1)).floor()
        position = torch.arange(size, device=frames.device)
        return (position >= start) & (position < start + length)

    chosen = fits.any(1, keepdim=True) & (_uniform(0, 1, frames, generator) < probability)
    return (span(tall, height) & chosen)[:, None, :, None] & span(wide, width)[:, None, None]
