"""Decoding pictures of any usual kind to 8-bit RGB."""

import io
import os
import struct
import sys
from collections import namedtuple
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from vireid._checks import check_choice, check_count
from vireid._files import StrPath
from vireid._memory import check_fits, naming_memory_errors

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

# Pillow 11 and later want these names; Pillow 10 has no such type of its own.
Tile = namedtuple("Tile", "codec_name extents offset args")


def load_image(
    source: StrPath | Image.Image, size: tuple[int, int] | None = None, resample: str = "lanczos"
) -> np.ndarray:
    """Load a picture as upright 8-bit RGB. It is safe to call from several threads.

    Grey is repeated in three channels, transparency is dropped and EXIF rotation is applied.
    Deeper pictures (16-bit or floating-point thermal data) are stretched from their own darkest
    value to their brightest, disregarding stuck pixels.

    Args:
        source: A file or a PIL image, which is left as it is.
        size: ``(height, width)`` to resize to, each at most 8,192.
        resample: ``"lanczos"``, ``"bilinear"`` or ``"bicubic"``.

    Returns:
        A new uint8 array of shape ``(height, width, 3)``.

    Raises:
        FileNotFoundError: If the file is missing.
        ValueError: If it is truncated, too large or not a picture.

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
    with naming_memory_errors(source):
        image = decode(source)
        if image.mode[0] in "IF":
            image = Image.fromarray(_stretch(np.asarray(image)))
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


def decode(source: StrPath | Image.Image, content: bytes = b"") -> Image.Image:
    """A file's pixels, upright, in the file's own mode; 16-bit colour comes stretched to 8.

    Give the file's ``content`` if it has been read already.
    """
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "the image"
    elif isinstance(source, str | os.PathLike):
        name, content = source, content or read_file(source)
    else:
        raise TypeError(f"expected a path or a PIL image, got {type(source).__name__}")
    try:
        with naming_memory_errors("it"):
            image = source if isinstance(source, Image.Image) else _open(content)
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


def _open(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content))
    check_fits("it", 4 * image.width * image.height)  # Pillow's bytes for a colour pixel
    if image.mode in ("L", "P") or image.format not in ("PNG", "TIFF") or not image.tile:
        return image
    decoder, _, _, arguments = image.tile[0]
    layout = str(arguments[0] if isinstance(arguments, tuple) else arguments)
    if decoder == "libtiff" and layout in ("I;16BS", "I;32BS", "F;32BF"):
        # libtiff has put these in native byte order already, and Pillow would swap them again.
        return _with_layout(image, layout.replace("B", "N"))
    if not layout.startswith(("RGB;16", "RGBA;16")):
        return image
    # Pillow keeps only the high bytes of 16-bit colour, which flattens a narrow thermal range.
    # Decoding again in the opposite byte order yields the low bytes.
    little = layout[-1] == "L" or (layout[-1] == "N" and sys.byteorder == "little")
    low = _with_layout(Image.open(io.BytesIO(content)), layout[:-1] + ("B" if little else "L"))
    values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)
    stretched = Image.fromarray(_stretch(values[..., :3]))
    stretched.info = image.info
    return stretched


def _with_layout(image: ImageFile.ImageFile, layout: str) -> Image.Image:
    """Have an unloaded ``image`` read its bytes as another of Pillow's raw modes."""
    image.tile = [
        Tile(decoder, box, offset, (layout, *args[1:]) if type(args) is tuple else layout)  # type: ignore[misc]
        for decoder, box, offset, args in image.tile
    ]
    return image


def _is_grey(image: Image.Image) -> bool:
    red, green, blue = image.split()
    return red == green == blue


def _stretch(values: np.ndarray) -> np.ndarray:
    """Values of any range as uint8. One stuck pixel must not flatten all the others."""
    ordered = np.sort(values[np.isfinite(values)]).astype(np.float64)
    if not ordered.size:
        return np.zeros(values.shape, np.uint8)
    tail = ordered.size // 200
    low, high = ordered[tail], ordered[-1 - tail]
    if high > low:
        reach = 4 * (high - low)
        ordered = ordered[(ordered >= low - reach) & (ordered <= high + reach)]
    low, high = ordered[0], ordered[-1]
    if low == high:
        low, high = np.float64(0), np.float64(65535)
    scaled = np.nan_to_num((values - low) * (255 / (high - low)))
    return scaled.clip(0, 255).round().astype(np.uint8)
