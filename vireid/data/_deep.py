"""Reading the files that Pillow gets wrong or cannot open, with the ``thermal`` extra."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from vireid._extras import require
from vireid._memory import check_fits

Tag = ExifTags.Base

BIG_ENDIAN_BIGTIFF = b"MM\0+"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", BIG_ENDIAN_BIGTIFF)
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # a TIFF's photometric interpretations
UNSIGNED = 1  # a TIFF's sample format
PREVIEW_OR_MASK = 0b101  # in a TIFF page's subfile type
PNG_DEPTH_AT = 24
JPEG2000_SIZE_MARKER, JPEG2000_DEPTH_AT = b"\xff\x4f\xff\x51", 42
PPM_PEAK = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")
# For each EXIF orientation, the quarter turns anticlockwise that follow any mirroring.
TURNS = {2: 0, 3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}
MIRRORED = (2, 4, 5, 7)


def read_deep_colour(image: Image.Image, content: bytes) -> np.ndarray | None:
    """The upright values of a picture that Pillow would cut to 8 bits; None for any other."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return None
    if image.format == "PNG" and content[PNG_DEPTH_AT] == 16:
        image.load()  # Pillow's errors are the clearer, and EXIF may follow the pixels
        with _reader("imagecodecs") as codecs:
            values = codecs.png_decode(content)
    elif image.format == "JPEG2000" and _jpeg2000_bits(content) > 8:
        with _reader("imagecodecs") as codecs:
            values = codecs.jpeg2k_decode(content)
    elif image.format == "PPM" and (peak := PPM_PEAK.match(content)) and int(peak[1]) > 255:
        with _reader("netpbmfile") as netpbm:
            values = netpbm.imread(io.BytesIO(content))
    else:
        return None
    return _upright(values, image.getexif().get(Tag.Orientation))


def read_tiff(content: bytes) -> Image.Image | np.ndarray:
    """A TIFF's one picture: from Pillow if Pillow reads it correctly, or else as upright values."""
    if content.startswith(BIG_ENDIAN_BIGTIFF):  # Pillow takes it for a damaged ordinary TIFF
        return _read_with_tifffile(content)
    try:
        image: Any = Image.open(io.BytesIO(content))
        pages = [
            (image.size, image.tag_v2.get(Tag.NewSubfileType, 0))
            for _ in ImageSequence.Iterator(image)
        ]
        image.seek(0)
    except (OSError, SyntaxError, ValueError, TypeError, KeyError):
        return _read_with_tifffile(content)
    _check_single(pages)
    if _suits_pillow(image):
        check_fits("it", 4 * image.width * image.height)
        is_uint32 = image.mode == "I" and _sample_format(image) == UNSIGNED
        try:
            image.load()
        except OSError:  # damaged, or in a codec that Pillow was built without
            return _read_with_tifffile(content)
        return np.asarray(image).view(np.uint32) if is_uint32 else image
    return _read_with_tifffile(content)


def _suits_pillow(image: Any) -> bool:
    tags = image.tag_v2
    bits, bands = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SamplesPerPixel, 1)
    photometric = tags.get(Tag.PhotometricInterpretation, WHITE_IS_ZERO)
    is_unsigned = _sample_format(image) == UNSIGNED
    is_planar = tags.get(Tag.PlanarConfiguration, 1) == 2
    if bands > 1 and photometric <= RGB:  # it drops low bytes, and planes beside a grey one
        return bits <= 8 and is_unsigned and (photometric == RGB or not is_planar)
    if bits <= 8 or bands > 1:
        return is_unsigned
    if tags.get(Tag.Compression, 1) == 1:  # it takes a separate plane for native 32-bit values
        return not is_planar or (bits, tags.prefix) == (32, b"II")
    return tags.prefix == b"II" or (bits == 16 and is_unsigned)  # it swaps the others' bytes twice


def _sample_format(image: Any) -> int:
    return image.tag_v2.get(Tag.SampleFormat, (UNSIGNED,))[0]


def _read_with_tifffile(content: bytes) -> np.ndarray:
    with _reader("tifffile") as tifffile, tifffile.TiffFile(io.BytesIO(content)) as file:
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
        return _upright(values, page.tags.valueof(Tag.Orientation))


def _check_single(pages: list[tuple[Any, int]]) -> None:
    """Given each page's size and subfile type, refuse a stack. Previews do not count."""
    count = sum(size == pages[0][0] and not kind & PREVIEW_OR_MASK for size, kind in pages)
    if count > 1:
        raise ValueError(f"expected one picture, got a stack of {count} pages")


@contextmanager
def _reader(module: str) -> Iterator[ModuleType]:
    """Each codec has errors of its own; all mean that this one file is unreadable."""
    try:
        yield require(module, "thermal")
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(str(error)) from error


def _jpeg2000_bits(content: bytes) -> int:
    at = content.index(JPEG2000_SIZE_MARKER) + JPEG2000_DEPTH_AT
    return (int.from_bytes(content[at : at + 1]) & 0x7F) + 1


def _upright(values: np.ndarray, orientation: Any) -> np.ndarray:
    values = values[:, ::-1] if orientation in MIRRORED else values
    return np.rot90(values, TURNS.get(orientation, 0))
