"""The papers' augmentation recipes, on whole batches, on the batch's device, with no host wait."""

from typing import Literal, NamedTuple

import torch
from torch import Generator, Tensor

from vireid._utils import check_choice, check_shape, check_type
from vireid._utils.arrays import DEVIATION, MEAN, check_infrared
from vireid.data.augmentation import steps
from vireid.data.loading import Batch, BatchWithoutShapes
from vireid.losses.pairs import check_labels

AUGMENTATIONS = ("scrl", "cri", "agw")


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
    colour = images.expand(*images.shape[:-3], 3, -1, -1).float()
    scale = [1 / (255 * deviation) for deviation in DEVIATION]
    shift = [-mean / deviation for mean, deviation in zip(MEAN, DEVIATION, strict=True)]
    return colour.mul_(steps.per_channel(scale, colour)).add_(steps.per_channel(shift, colour))


def augment(
    images: Tensor,
    shapes: Tensor | None = None,
    *,
    recipe: Literal["scrl", "cri", "agw"] = "scrl",
    generator: Generator | None = None,
) -> Augmented:
    """Augment and normalise a batch. Every image, and every frame, gets its own draw.

    Every recipe starts with :func:`crop_and_flip`. A shape map shares its image's crop and flip,
    and nothing else.

    ``"scrl"``
        Then :func:`normalize`, :func:`channel_random_erasing` and :func:`channel_adaptive_grey`.
    ``"cri"``
        SAAI's, which pads by mirroring. Then :func:`random_channel_copy`, :func:`normalize` and
        :func:`random_erasing`.
    ``"agw"``
        Then only :func:`normalize`.

    Args:
        images: uint8 ``(B, 3, H, W)`` or ``(B, T, 3, H, W)``.
        shapes: uint8, laid out like the images with one channel.
        recipe: ``"scrl"``, ``"cri"`` or ``"agw"``. For CAJ's, see :func:`augment_batch`.

    Example:
        >>> import torch
        >>> images, shapes = torch.randint(256, (8, 4, 64, 32), dtype=torch.uint8).split(3, dim=1)
        >>> augment(images, shapes).shapes.shape
        torch.Size([8, 3, 64, 32])
    """
    if recipe == "caj":
        raise ValueError('recipe "caj" needs the modalities and adds images: use augment_batch')
    check_choice("recipe", recipe, AUGMENTATIONS)
    _check_images_and_shapes(images, shapes)
    pixels = images if shapes is None else torch.cat([images, shapes], dim=-3)
    pixels = steps.crop_and_flip(pixels, mirror=recipe == "cri", generator=generator)
    images = pixels[..., :3, :, :]
    if recipe == "scrl":
        images = steps.channel_random_erasing(normalize(images), generator=generator)
        images = steps.channel_adaptive_grey(images, generator=generator)
    elif recipe == "cri":
        images = steps.random_channel_copy(images, generator=generator)
        images = steps.random_erasing(normalize(images), generator=generator)
    else:
        images = normalize(images)
    return Augmented(images, None if shapes is None else normalize(pixels[..., 3:, :, :]))


def augment_batch(
    batch: Batch | BatchWithoutShapes,
    recipe: Literal["scrl", "cri", "agw", "caj"] = "scrl",
    *,
    generator: Generator | None = None,
    device: torch.device | str | None = None,
) -> Batch:
    """A batch from a :class:`Loader` or an :class:`ImageDataset`, augmented and normalised.

    ``"caj"`` crops, flips and erases every image (:func:`channel_random_erasing`), and gives the
    infrared ones :func:`channel_adaptive_grey`. After them it appends a second, independent view of
    each visible image, erased and then given :func:`channel_exchange`, so 64 images become 96.
    It always appends ``B // 2``, so that shapes are static: if the modalities are not balanced,
    those are the first visible images, and then infrared ones, which are augmented as infrared.

    Args:
        batch: uint8 images or tracklets, in any order.
        recipe: ``"caj"``, or one of :func:`augment`'s.
        generator: The source of randomness, on the device that does the work.
        device: Move the batch there first. By default it stays where it is.

    Example:
        >>> import torch
        >>> images, rows = torch.randint(256, (64, 3, 32, 16), dtype=torch.uint8), torch.arange(64)
        >>> batch = augment_batch(Batch(images, None, rows % 8 >= 4, rows // 8), "caj")
        >>> batch.images.shape, batch.labels.shape, int(batch.infrared.sum())
        (torch.Size([96, 3, 32, 16]), torch.Size([96]), 32)
    """
    check_choice("recipe", recipe, (*AUGMENTATIONS, "caj"))
    if not isinstance(batch, BatchWithoutShapes):
        check_type("batch", batch, Batch)
    _check_images_and_shapes(batch.images, batch.shapes)
    check_infrared(batch.infrared, len(batch.images))
    check_labels(batch.labels, len(batch.images))
    to_gpu = device is not None and torch.device(device).type == "cuda"
    columns = batch.images, batch.shapes, batch.infrared, batch.labels
    batch = Batch._make(c if c is None else c.to(device, non_blocking=to_gpu) for c in columns)
    if recipe == "caj":
        return _augment_as_caj(batch, generator)
    images, shapes = augment(batch.images, batch.shapes, recipe=recipe, generator=generator)
    return Batch(images, shapes, batch.infrared, batch.labels)


def _augment_as_caj(batch: Batch, generator: Generator | None) -> Batch:
    count = len(batch.images)
    # Selecting by the mask would wait for the device; sorting puts the visible images first.
    again = batch.infrared.byte().argsort(stable=True)[: count // 2]
    images, shapes, infrared, labels = Batch._make(
        column if column is None else torch.cat([column, column[again]]) for column in batch
    )
    images, shapes = augment(images, shapes, recipe="agw", generator=generator)
    erased = steps.channel_random_erasing(images, generator=generator)
    by_day = torch.cat(
        [erased[:count], steps.channel_exchange(erased[count:], generator=generator)]
    )
    by_night = steps.channel_adaptive_grey(erased, generator=generator)
    images = by_night.where(infrared.view(-1, *[1] * (images.ndim - 1)), by_day)
    return Batch(images, shapes, infrared, labels)


def _check_images_and_shapes(images: Tensor, shapes: Tensor | None) -> None:
    _check_pixels("images", images, (3,))
    if shapes is not None:
        _check_pixels("shapes", shapes, (1,))
        check_shape("shapes", shapes, tuple(images[..., :1, :, :].shape))


def _check_pixels(name: str, pixels: Tensor, channels: tuple[int, ...]) -> None:
    check_type(name, pixels, Tensor)
    if pixels.dtype != torch.uint8:
        raise TypeError(f"{name} must be a uint8 tensor, got {pixels.dtype}")
    fits = pixels.ndim >= 3 and pixels.shape[-3] in channels
    check_shape(name, pixels, f"(B, {channels[-1]}, H, W)", fits)
