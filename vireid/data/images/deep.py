"""Opening a picture's file. Those that Pillow gets wrong need the ``thermal`` extra."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from vireid._utils import require
from vireid._utils.memory import check_fits

Tag = ExifTags.Base
BIG_ENDIAN_BIGTIFF = b"MM\0+"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", BIG_ENDIAN_BIGTIFF)
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # a TIFF's photometric interpretations
UNSIGNED = 1  # a TIFF's sample format
PREVIEW_OR_MASK = 0b101  # in a TIFF page's subfile type
MEANING = (Tag.Orientation, Tag.PhotometricInterpretation)  # The tags that tifffile does not apply.
PNG_DEPTH_AT = 24
JPEG2000_SIZE_MARKER, JPEG2000_DEPTH_AT = b"\xff\x4f\xff\x51", 42
PPM_PEAK = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")
# For each EXIF orientation, the quarter turns anticlockwise that follow any mirroring.
TURNS = {2: 0, 3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}
MIRRORED = (2, 4, 5, 7)


def open_picture(content: bytes) -> Image.Image | np.ndarray:
    """A file's one picture: from Pillow if Pillow reads it correctly, or else as upright values."""
    if content.startswith(TIFF_SIGNATURES):
        return _tiff_from_pillow(content) or _tiff_from_tifffile(content)
    image = Image.open(io.BytesIO(content))
    if image.mode not in ("RGB", "RGBA", "LA"):  # Only these does Pillow cut to 8 bits.
        return image
    if image.format == "PNG" and content[PNG_DEPTH_AT] == 16:
        image.load()  # Pillow's errors are the clearer, and EXIF may follow the pixels.
        values = require("imagecodecs", "thermal").png_decode(content)
    elif image.format == "JPEG2000" and _jpeg2000_bits(content) > 8:
        values = require("imagecodecs", "thermal").jpeg2k_decode(content)
    elif image.format == "PPM" and (peak := PPM_PEAK.match(content)) and int(peak[1]) > 255:
        values = require("netpbmfile", "thermal").imread(io.BytesIO(content))
    else:
        return image
    return _upright(values, image.getexif().get(Tag.Orientation))


def deep_values(picture: Image.Image | np.ndarray, tags: Mapping[int, Any]) -> np.ndarray:
    """A deep picture's values, as its TIFF tags, if it has any, say that they are meant."""
    values = np.asarray(picture)
    if values.dtype == np.int32 and tags.get(Tag.BitsPerSample) == (32,) and _is_unsigned(tags):
        values = values.view(np.uint32)  # Pillow has no unsigned 32-bit mode.
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        return 1 - values if values.dtype.kind == "f" else ~values
    return values


def _tiff_from_pillow(content: bytes) -> Image.Image | None:
    if content.startswith(BIG_ENDIAN_BIGTIFF):  # Pillow takes it for a damaged ordinary TIFF.
        return None
    try:
        image: Any = Image.open(io.BytesIO(content))
        frames = ImageSequence.Iterator(image)
        pages = [(page.size, image.tag_v2.get(Tag.NewSubfileType, 0)) for page in frames]
        image.seek(0)
        if not _suits_pillow(image.tag_v2):
            return None
        image.load()  # It fails on a codec that Pillow was built without.
    except (OSError, SyntaxError, ValueError, TypeError, KeyError):
        return None
    _check_single(pages)
    return image


def _suits_pillow(tags: Any) -> bool:
    """Whether Pillow reads such a TIFF correctly. The comments say what it does to the others."""
    bits, bands = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SamplesPerPixel, 1)
    photometric = tags.get(Tag.PhotometricInterpretation, WHITE_IS_ZERO)
    is_planar = tags.get(Tag.PlanarConfiguration, 1) == 2
    if bands > 1 and photometric <= RGB:  # It drops low bytes, and planes beside a grey one.
        return bits <= 8 and _is_unsigned(tags) and (photometric == RGB or not is_planar)
    if bits <= 8 or bands > 1:
        return _is_unsigned(tags)
    if tags.get(Tag.Compression, 1) == 1:  # It takes a separate plane for native 32-bit values.
        return not is_planar or (bits, tags.prefix) == (32, b"II")
    return tags.prefix == b"II" or (bits == 16 and _is_unsigned(tags))  # It swaps bytes twice.


def _is_unsigned(tags: Mapping[int, Any]) -> bool:
    return tags.get(Tag.SampleFormat, (UNSIGNED,))[0] == UNSIGNED


def _tiff_from_tifffile(content: bytes) -> np.ndarray:
    with require("tifffile", "thermal").TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise ValueError("it has no pages, and may be truncated")
        page = file.pages.first
        _check_single([(each.shape, each.subfiletype) for each in file.pages] * page.imagedepth)
        bands, photometric = page.samplesperpixel, page.photometric
        if bands > 4 or (bands == 4 and photometric < RGB and not any(page.extrasamples)):
            raise ValueError(f"expected grey or RGB, with or without alpha, got {bands} bands")
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise ValueError(f"expected real numbers, got {page.dtype or 'unknown'} samples")
        if photometric > RGB or (photometric == WHITE_IS_ZERO and page.bitspersample <= 8):
            raise ValueError(f"expected grey or RGB, got {getattr(photometric, 'name', 'others')}")
        if max(np.add(page.dataoffsets, page.databytecounts)) > len(content):
            raise ValueError("it is truncated")
        if page.compression != 1:
            require("imagecodecs", "thermal")
        check_fits("it", page.nbytes)
        values = page.asarray(squeeze=False, maxworkers=1)  # planes, depth, height, width, samples
        values = np.moveaxis(values[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, bands)
        tags = {tag.code: tag.value for tag in page.tags if tag.code in MEANING}
        return deep_values(_upright(values, tags.get(Tag.Orientation)), tags)


def _check_single(pages: list[tuple[Any, int]]) -> None:
    """Given each page's size and subfile type, refuse a stack. Previews do not count."""
    count = sum(size == pages[0][0] and not kind & PREVIEW_OR_MASK for size, kind in pages)
    if count > 1:
        raise ValueError(f"expected one picture, got a stack of {count} pages")


def _jpeg2000_bits(content: bytes) -> int:
    at = content.index(JPEG2000_SIZE_MARKER) + JPEG2000_DEPTH_AT
    return (int.from_bytes(content[at : at + 1]) & 0x7F) + 1


def _upright(values: np.ndarray, orientation: Any) -> np.ndarray:
    values = values[:, ::-1] if orientation in MIRRORED else values
    return np.rot90(values, TURNS.get(orientation, 0))
