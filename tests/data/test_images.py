import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from vireid.data import load_image

COLOURS = np.random.default_rng(0).integers(0, 256, (12, 8, 3), dtype=np.uint8)
RAMP = np.arange(256).reshape(32, 8)


def saved(path, pixels, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def grey(values):
    return np.repeat(np.asarray(values)[..., None], 3, axis=2)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "bmp"), ("RGBA", "png"), ("RGBA", "tif"), ("CMYK", "tif")]
)
def test_colour_modes(tmp_path, mode, suffix):
    loaded = load_image(saved(tmp_path / f"a.{suffix}", Image.fromarray(COLOURS).convert(mode)))
    assert loaded.dtype == np.uint8 and loaded.flags.writeable
    assert np.array_equal(loaded, COLOURS)


@pytest.mark.parametrize("mode", ["L", "LA", "P"])
def test_eight_bit_grey_is_not_stretched(tmp_path, mode):
    values = COLOURS[..., 0] // 4
    image = Image.fromarray(values).convert(mode)
    assert np.array_equal(load_image(saved(tmp_path / "a.png", image)), grey(values))


@pytest.mark.filterwarnings("error")
def test_palette_with_transparency(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([200, 0, 0, 0, 0, 90])
    path = saved(tmp_path / "a.png", image, transparency=b"\xff\x80")
    assert load_image(path).tolist() == [[[200, 0, 0], [0, 0, 90]]]


@pytest.mark.parametrize(("offset", "step"), [(0, 257), (29_000, 1), (0, 64)])
@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [("<u2", "png"), ("<u2", "tif"), (">u2", "tif"), ("<u2", "pgm"), ("i4", "tif"), ("f4", "tif")],
)
def test_deep_images_fill_the_range(tmp_path, dtype, suffix, offset, step):
    path = saved(tmp_path / f"a.{suffix}", (offset + step * RAMP).astype(dtype))
    assert np.array_equal(load_image(path), grey(RAMP))


def test_stuck_pixels_do_not_flatten_thermal_data():
    values = np.tile(29_000 + RAMP, (1, 4)).astype(np.uint16)
    values[0, :2] = 0, 65_535
    assert np.array_equal(load_image(Image.fromarray(values))[:, 8:16], grey(RAMP))


def test_constant_and_undefined_values():
    assert (load_image(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))) == 100).all()
    celsius = np.array([[-5, np.nan, 46, 5]], np.float32)
    assert load_image(Image.fromarray(celsius))[0, :, 0].tolist() == [0, 0, 255, 50]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = np.rot90(load_image(saved(tmp_path / f"plain.{suffix}", COLOURS)), turns)
    path = saved(tmp_path / f"turned.{suffix}", COLOURS, exif=exif)
    assert np.array_equal(load_image(path), upright)
    with Image.open(path) as image:
        assert np.array_equal(load_image(image), upright)
        assert np.array_equal(load_image(image), upright)


@pytest.mark.parametrize("pixels", [COLOURS, grey(COLOURS[..., 0])])
@pytest.mark.parametrize("resample", ["lanczos", "bilinear"])
def test_each_call_gives_the_size_asked_for(tmp_path, pixels, resample):
    path = saved(tmp_path / "a.png", pixels)
    sizes = [(288, 144), (384, 192), [6, 4], np.array([12, 8])]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda size: load_image(str(path), size, resample), sizes)
    for (height, width), loaded in zip(sizes, results, strict=True):
        expected = Image.fromarray(pixels).resize(
            (width, height), Image.Resampling[resample.upper()]
        )
        assert np.array_equal(loaded, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_truncated_files_are_named(tmp_path, suffix, kept):
    path = saved(tmp_path / f"cut.{suffix}", COLOURS)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load_image(path)


def test_bad_arguments(tmp_path):
    image = Image.fromarray(COLOURS)
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        load_image(tmp_path / "gone.jpg")
    with pytest.raises(TypeError, match="array or tensor, got list"):
        load_image(COLOURS.tolist())
    with pytest.raises(ValueError, match="resample"):
        load_image(image, resample="cubic")
    for size in (8, (8,), (0, 8), (8, 2.5)):
        with pytest.raises((ValueError, TypeError), match="size"):
            load_image(image, size)


@pytest.mark.parametrize("resample", ["lanczos", "bilinear", "bicubic"])
def test_each_filter_is_pillows(resample):
    picture = Image.fromarray(COLOURS)
    expected = picture.resize((13, 20), Image.Resampling[resample.upper()])
    assert (load_image(picture, (20, 13), resample) == np.asarray(expected)).all()
