"""Decoding pictures of any usual kind to 8-bit RGB."""

import io
import os
import struct
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from vireid._checks import check_choice, check_count
from vireid._files import StrPath
from vireid._memory import check_fits, naming_memory_errors
from vireid.data._deep import TIFF_SIGNATURES, read_deep_colour, read_tiff
from vireid.data._pixels import as_picture, eight_bit

__all__ = ["load_image"]

FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}
LONGEST_SIDE = 8192
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    struct.error,
    Image.DecompressionBombError,
)


def load_image(
    source: StrPath | Image.Image | np.ndarray | Tensor,
    size: tuple[int, int] | None = None,
    resample: str = "lanczos",
) -> np.ndarray:
    """Load a picture as upright 8-bit RGB. It is safe to call from several threads.

    Grey is repeated in three channels, transparency is dropped and EXIF rotation is applied.
    Deeper pictures (16-bit or floating-point thermal data) are stretched from their own darkest
    value to their brightest, disregarding dead pixels, padding, telemetry and no-data borders.

    Args:
        source: A file, a PIL image, an ``(H, W, C)`` array or a ``(C, H, W)`` tensor, which is left
            as it is. An array gives what its file gives. Floats in [0, 1] are levels from black to
            white, and are not stretched, unless they are grey and finer than 8 bits.
        size: ``(height, width)`` to resize to, each at most 8,192.
        resample: ``"lanczos"``, ``"bilinear"`` or ``"bicubic"``.

    Returns:
        A new uint8 array of shape ``(height, width, 3)``.

    Raises:
        FileNotFoundError: If the file is missing.
        ValueError: If it is truncated, too large, not one picture, or needs the ``thermal`` extra
            and that is not installed.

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
    source = as_picture(source)
    with naming_memory_errors(source):
        image = decode(source)
        if isinstance(image, np.ndarray) or image.mode[0] in "IF":
            image = eight_bit(np.asarray(image))
        elif image.mode not in ("RGB", "L"):
            image = image.convert("RGBA").convert("RGB")  # by way of RGBA, palettes do not warn
        elif size is not None and image.mode == "RGB" and _is_grey(image):
            image = image.getchannel(0)  # as infrared pictures are: one channel resizes faster
        image = resize(image, size, resample)
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def read_file(path: StrPath) -> bytes:
    """A file's content, unless it would not fit in memory."""
    with Path(path).open("rb") as file, naming_memory_errors(path):
        check_fits(path, os.fstat(file.fileno()).st_size)
        return file.read()


def decode(source: StrPath | Image.Image, content: bytes = b"") -> Image.Image | np.ndarray:
    """A file's pixels, upright, in the file's own mode; as an array if Pillow has no such mode.

    Give the file's ``content`` if it has been read already.
    """
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "the image"
    elif isinstance(source, str | os.PathLike):
        name, content = source, content or read_file(source)
    else:
        raise TypeError(f"expected a path, PIL image, array or tensor, got {type(source).__name__}")
    try:
        with naming_memory_errors("it"):
            image = source if isinstance(source, Image.Image) else _open(content)
            if isinstance(image, np.ndarray):
                return image
            image.load()
            if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                return ImageOps.exif_transpose(image)
    except DECODING_ERRORS as error:
        cause = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"{name} cannot be read as an image: {cause}") from error
    return image


def check_image_size(size: Any, name: str = "image_size") -> None:
    """Require a height and a width that a picture could have."""
    if not hasattr(size, "__len__") or isinstance(size, Set | Mapping) or len(size) != 2:
        raise ValueError(f"{name} must be (height, width), got {size!r}")
    for side, length in zip(("height", "width"), size, strict=True):
        check_count(f"{name}'s {side}", length)
        if length > LONGEST_SIDE:
            raise ValueError(f"{name}'s {side} must be at most {LONGEST_SIDE:,}, got {length:,}")


def resize(image: Image.Image, size: tuple[int, int] | None, resample: str) -> Image.Image:
    """``image`` at ``(height, width)``, or as it is without a size."""
    if size is None:
        return image
    check_image_size(size, "size")
    height, width = size
    if (width, height) == image.size:
        return image
    return image.resize((width, height), FILTERS[resample])


def _open(content: bytes) -> Image.Image | np.ndarray:
    if content.startswith(TIFF_SIGNATURES):
        return read_tiff(content)
    image = Image.open(io.BytesIO(content))
    check_fits("it", 4 * image.width * image.height)  # Pillow's bytes for a colour pixel
    values = read_deep_colour(image, content)
    return image if values is None else values


def _is_grey(image: Image.Image) -> bool:
    red, green, blue = image.split()
    return red == green == blue
