"""Pictures of any usual kind, from files, arrays or tensors, as 8-bit RGB."""

import os
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from vireid._utils import StrPath, check_choice, check_count
from vireid.data.images.deep import deep_values, open_picture
from vireid.data.images.stretch import scene_range

Range = tuple[float, float]
Picture = StrPath | Image.Image | np.ndarray | Tensor
FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}
LONGEST_SIDE = 8192


def load_image(
    source: Picture,
    size: tuple[int, int] | None = None,
    resample: str = "lanczos",
    value_range: Range | None = None,
) -> np.ndarray:
    """A picture as a new, upright uint8 ``(height, width, 3)`` array. It is thread-safe.

    :ref:`The manual <image-formats>` says how deep pictures, such as 16-bit ones, are stretched.

    Args:
        source: A file, a PIL image, an ``(H, W, C)`` array or a ``(C, H, W)`` tensor, which is left
            as it is. An array gives what its file gives.
        size: ``(height, width)`` to resize to, each at most 8,192.
        resample: ``"lanczos"``, ``"bilinear"`` or ``"bicubic"``.
        value_range: The values that become black and white in a grey picture of over 8 bits.

    Example:
        >>> import numpy as np
        >>> from PIL import Image
        >>> radiometric = np.array([[29500, 29600, 30010]], dtype=np.uint16)
        >>> Image.fromarray(radiometric).save("thermal.png")
        >>> load_image("thermal.png")[..., 0]
        array([[  0,  50, 255]], dtype=uint8)
        >>> load_image("thermal.png", (384, 144)).shape
        (384, 144, 3)
    """
    check_choice("resample", resample, FILTERS)
    check_value_range(value_range)
    image = _as_array(source) if isinstance(source, Tensor | np.ndarray) else decode(source)
    if isinstance(image, np.ndarray):
        name = source if isinstance(source, str | os.PathLike) else "a picture"
        image = Image.fromarray(np.ascontiguousarray(_levels(name, image, value_range)))
    elif image.mode not in ("RGB", "L"):
        image = image.convert("RGBA").convert("RGB")  # By way of RGBA, palettes do not warn.
    elif size is not None and image.mode == "RGB" and (rgb := image.split()).count(rgb[0]) == 3:
        image = rgb[0]  # As infrared pictures are. One channel resizes faster.
    image = resize(image, size, resample)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def decode(source: StrPath | Image.Image) -> Image.Image | np.ndarray:
    """An upright picture: as an image if it has 8 bits, and as an array of values if it is deep."""
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise TypeError(f"expected a path, PIL image, array or tensor, got {type(source).__name__}")
    content = b"" if isinstance(source, Image.Image) else Path(source).read_bytes()
    try:
        image = source if isinstance(source, Image.Image) else open_picture(content)
        if isinstance(image, np.ndarray):
            return image
        if 0 in image.size:
            raise ValueError("a picture must not be empty")
        image.load()
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        upright = ImageOps.exif_transpose(image) if is_turned else image
    except Exception as error:  # Each codec has errors of its own.
        name = getattr(source, "filename", source) or "the image"
        cause = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"{name} cannot be read as an image: {cause}") from error
    return deep_values(upright, getattr(image, "tag_v2", {})) if image.mode[0] in "IF" else upright


def check_image_size(size: Any, name: str = "image_size") -> None:
    """Require a height and a width that a picture could have."""
    if not hasattr(size, "__len__") or isinstance(size, Set | Mapping) or len(size) != 2:
        raise ValueError(f"{name} must be (height, width), got {size!r}")
    for side, length in zip(("height", "width"), size, strict=True):
        check_count(f"{name}'s {side}", length)
        if length > LONGEST_SIDE:
            raise ValueError(f"{name}'s {side} must be at most {LONGEST_SIDE:,}, got {length:,}")


def check_value_range(values: Any) -> None:
    if values is None:
        return
    is_pair = np.shape(values) == (2,) and np.asarray(values).dtype.kind in "iuf"
    if not (is_pair and -np.inf < values[0] < values[1] < np.inf):
        raise ValueError(f"value_range must be (low, high), in rising order; got {values!r}")


def check_preprocessing(image_size: Any, resample: str, value_range: Any, frames: Any) -> None:
    check_image_size(image_size)
    check_choice("resample", resample, FILTERS)
    check_value_range(value_range)
    check_count("frames", 1 if frames is None else frames)


def crops_of(frame: Picture, boxes: Any, bgr: bool) -> list[np.ndarray]:
    """What each ``(left, top, right, bottom)`` box covers of the frame, which may be nothing."""
    image = _as_array(frame) if isinstance(frame, Tensor | np.ndarray) else decode(frame)
    pixels = image if isinstance(image, np.ndarray) else load_image(image)
    pixels = without_alpha(pixels)[..., ::-1] if bgr and pixels.shape[2:] >= (3,) else pixels
    corners = np.array(boxes.tolist() if isinstance(boxes, Tensor) else boxes, float)
    if len(corners) and corners.shape[1:] != (4,):
        raise ValueError(f"boxes must be (N, 4): left, top, right, bottom; got {corners.shape}")
    corners = corners.reshape(-1, 4).clip(0, max(pixels.shape)).round()
    corners[np.isnan(corners).any(axis=1)] = 0
    return [pixels[top:bottom, left:right] for left, top, right, bottom in corners.astype(int)]


def resize(image: Image.Image, size: tuple[int, int] | None, resample: str) -> Image.Image:
    """``image`` at ``(height, width)``, or as it is without a size."""
    if size is None:
        return image
    check_image_size(size, "size")
    height, width = size
    if (width, height) == image.size:
        return image
    return image.resize((width, height), FILTERS[resample])


def without_alpha(values: np.ndarray) -> np.ndarray:
    """``(H, W)`` grey or ``(H, W, 3)`` colour."""
    if values.ndim == 2:
        return values
    return values[..., 0] if values.shape[2] < 3 else values[..., :3]


def _as_array(picture: Tensor | np.ndarray) -> np.ndarray:
    pixels: Any = picture
    if isinstance(picture, Tensor):
        pixels = picture.float() if picture.dtype == torch.bfloat16 else picture
        pixels = (pixels.movedim(0, -1) if picture.ndim == 3 else pixels).numpy(force=True)
    if not pixels.size or pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4:
        raise ValueError(
            "a picture must be a (C, H, W) tensor or an (H, W, C) array with 1 to 4 channels, or "
            f"(H, W), and not empty; got a {type(picture).__name__} of shape {tuple(picture.shape)}"
        )
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"a picture must hold real numbers; got {pixels.dtype}")
    return np.asarray(pixels)


def _levels(name: object, values: np.ndarray, value_range: Range | None) -> np.ndarray:
    """Values of any type, with up to four channels, as grey or RGB uint8."""
    values = without_alpha(values)
    if values.dtype == bool:
        return values * np.uint8(255)
    if values.itemsize == 1:
        return values if values.dtype == np.uint8 else values.view(np.uint8) ^ 128
    values = values.astype(np.float64)
    low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    is_normalised = values.ndim == 3 and max(-low, high) < 10  # No person's temperature is.
    if values.ndim == 3 and not (np.abs(np.diff(values, axis=2)) > 0).any():
        values = values[..., 0]
    if value_range is not None and values.ndim == 2:
        low, high = map(float, value_range)  # A difference of 16-bit numbers may overflow.
    elif low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and not (values % 1 > 0).any():
        low, high = 0, 255
    elif is_normalised or (values.ndim == 3 and max(-low, high) <= 255):
        raise ValueError(
            f"{name} is RGB, so it must hold floats in [0, 1] or whole numbers to 255, not "
            f"yet normalised; got values from {low:.3g} to {high:.3g}"
        )
    else:
        low, high = scene_range(values)
    return np.nan_to_num((values.clip(low, high) - low) * (255 / (high - low))).round().astype("u1")
