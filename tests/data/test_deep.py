import itertools
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from vireid.data import Dataset, Record, check_dataset, load_image, load_shape, normalize

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")

LEVELS = np.random.default_rng(0).integers(0, 256, (20, 18, 4))
LEVELS[5, 5], LEVELS[6, 6] = 0, 255
RANGES = {  # each type's offset and step
    "u1": (0, 1),
    "i1": (-128, 1),
    "u2": (29_000, 1),
    "i2": (-100, 3),
    "u4": (2**31 - 100, 1),
    "i4": (-70_000, 500),
    "f2": (300, 1 / 2),
    "f4": (300, 1 / 8),
    "f8": (300, 2**-30),
}


def deep(dtype, channels):
    offset, step = RANGES[dtype]
    return (offset + step * LEVELS[..., :channels]).astype(dtype)


def expected(channels):
    return LEVELS[..., :3] if channels > 2 else LEVELS[..., [0, 0, 0]]


def tiff(path, values, planar=False, **options):
    channels = values.shape[2]
    if channels == 1:
        values = values[..., 0]
    else:
        values = np.moveaxis(values, 2, 0) if planar else values
        options["planarconfig"] = "separate" if planar else "contig"
    options |= {"extrasamples": ["unassalpha"]} if channels in (2, 4) else {}
    tifffile.imwrite(path, values, photometric="rgb" if channels > 2 else "minisblack", **options)
    return path


def ppm(values):
    return b"P6\n# 8 by 8\n18 20\n65535\n" + values.astype(">u2").tobytes()


@pytest.fixture
def no_extra(monkeypatch):
    for module in ("tifffile", "imagecodecs", "netpbmfile"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", RANGES)
def test_every_tiff_layout_and_the_array_agree(tmp_path, dtype, channels):
    values = deep(dtype, channels)
    storage = [{}, {"compression": "lzw"}, {"tile": (16, 16), "bigtiff": True}]
    for planar, order, options in itertools.product((False, True), "<>", storage):
        path = tiff(tmp_path / "a.tif", values, planar, byteorder=order, **options)
        assert np.array_equal(load_image(path), expected(channels)), (planar, order, options)
    for picture in (values, torch.from_numpy(values).movedim(2, 0)):
        assert np.array_equal(load_image(picture, (9, 7)), load_image(path, (9, 7)))


@pytest.mark.parametrize(
    ("encode", "channels"),
    [*((imagecodecs.png_encode, c) for c in (2, 3, 4)), (imagecodecs.jpeg2k_encode, 3), (ppm, 3)],
)
def test_other_deep_colour_files(tmp_path, encode, channels):
    content = encode(deep("u2", channels))
    (path := tmp_path / "picture").write_bytes(content)
    assert np.array_equal(load_image(path), expected(channels))
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match="picture cannot be read"):
        load_image(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_pillows(tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(deep("u1", 3)).save(tmp_path / "plain.png", exif=exif)
    upright, tags = load_image(tmp_path / "plain.png"), [(274, "H", 1, orientation)]
    png, chunk = imagecodecs.png_encode(deep("u2", 3)), b"eXIf" + exif.tobytes()[6:]
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    (tmp_path / "a.png").write_bytes(png[:33] + chunk + png[33:])
    assert np.array_equal(load_image(tmp_path / "a.png"), upright)
    for dtype, channels in (("u2", 3), ("u4", 1), ("f8", 1)):
        path = tiff(tmp_path / "a.tif", deep(dtype, channels), extratags=tags)
        assert np.array_equal(load_image(path)[..., 0], upright[..., 0])


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (np.ones((5, 8, 8), "u2"), {}, "a stack of 5 pages"),
        (np.ones((5, 8, 8), "f8"), {}, "a stack of 5 pages"),
        (np.ones((8, 8, 6), "u2"), {"planarconfig": "contig"}, "6 bands"),
        (np.ones((6, 8, 8), "u1"), {"planarconfig": "separate"}, "6 bands"),
        (np.ones((8, 8), "c8"), {}, "complex64"),
    ],
)
def test_what_is_not_one_picture_is_refused(tmp_path, values, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", **options)
    with pytest.raises(ValueError, match=rf"a\.tif.*{cause}"):
        load_image(tmp_path / "a.tif")


def test_an_unknown_codec_and_a_cut_file_are_named(tmp_path):
    path = tiff(tmp_path / "a.tif", deep("f8", 1))
    (tmp_path / "cut.tif").write_bytes(path.read_bytes()[:-50])
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(32_909)
    with pytest.raises(ValueError, match=r"a\.tif.*PIXARLOG"):
        load_image(path)
    with pytest.raises(ValueError, match=r"cut\.tif.*truncated"):
        load_image(tmp_path / "cut.tif")


@pytest.mark.parametrize("dtype", ["u2", "f8"])
def test_a_preview_is_no_stack(tmp_path, dtype):
    path = tiff(tmp_path / "a.tif", deep(dtype, 1))
    tiff(path, deep("u1", 1)[::2, ::2], append=True, subfiletype=1)
    assert np.array_equal(load_image(path), expected(1))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "i4", "f4"])
@pytest.mark.parametrize("options", [{"compression": "zlib"}, {"byteorder": ">"}])
def test_what_pillow_reads_needs_no_extra(tmp_path, request, dtype, options):
    if dtype == "u4":
        options = {"bigtiff": True} if "byteorder" in options else options
    path = tiff(tmp_path / "a.tif", deep(dtype, 1), **options)
    request.getfixturevalue("no_extra")
    assert np.array_equal(load_image(path), expected(1))


def test_a_missing_extra_is_named_and_listed(tmp_path, request):
    paths = [tiff(tmp_path / "a.tif", deep("u2", 3)), tmp_path / "a.png", tmp_path / "a.ppm"]
    paths[1].write_bytes(imagecodecs.png_encode(deep("u2", 3)))
    paths[2].write_bytes(ppm(deep("u2", 3)))
    request.getfixturevalue("no_extra")
    for path in paths:
        with pytest.raises(ValueError, match=rf"{path.name}.*pip install .*\[thermal\]"):
            load_image(path)
    records = [Record((path,), "Ana", "infrared") for path in paths]
    report = check_dataset(Dataset("mine", records, [], protocol=None))
    assert report.faults["unreadable images"] == paths


@pytest.mark.parametrize(("dtype", "channels"), [("f8", 1), ("u2", 3)])
def test_deep_shape_maps_are_not_stretched(tmp_path, dtype, channels):
    classes = np.pad(LEVELS[..., :1] // 64, [(1, 1), (1, 1), (0, 0)])
    path = tiff(tmp_path / "a.tif", np.repeat(classes, channels, 2).astype(dtype))
    assert np.array_equal(load_shape(path), 255 * (classes[..., 0] > 0))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("scale", [lambda x: x // 2 / 255, lambda x: (29_000 + 3.0 * x) / 65_535])
def test_unit_floats_give_what_their_file_gives(tmp_path, channels, scale):
    values = scale(LEVELS[..., :channels]).astype("f4")
    assert np.array_equal(load_image(values), load_image(tiff(tmp_path / "a.tif", values)))
    assert np.array_equal(load_image(values)[..., :channels], (255 * values.astype(float)).round())


def test_bools_and_unit_floats_are_levels():
    assert np.array_equal(load_image(LEVELS[..., :1] > 99), 255 * (expected(1) > 99))
    for channels in (1, 3, 4):
        assert np.array_equal(
            load_image(LEVELS[..., :channels] // 2 / 255), expected(channels) // 2
        )


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (normalize(torch.from_numpy(deep("u1", 3)).movedim(2, 0)[None])[0], "not yet normalised"),
        (np.zeros((0, 8, 3), "u1"), r"empty.*\(0, 8, 3\)"),
        (torch.zeros(3, 0, 8), r"empty.*\(3, 0, 8\)"),
        (np.zeros((3, 8, 8)), r"shape \(3, 8, 8\)"),
        (np.zeros((8, 8), complex), "complex128"),
    ],
)
def test_bad_arrays_are_named(picture, message):
    with pytest.raises(ValueError, match=message):
        load_image(picture)
