import numpy as np
import pytest
from PIL import Image

from vireid.data import MissingFilesError, read_folder


def paired(tmp_path, images, maps):
    """The name of the map that the reader gives each of one folder's images."""
    for top, names in (("images", images), ("maps", maps)):
        for modality in ("visible", "infrared"):
            folder = tmp_path / top / modality / "Ana"
            folder.mkdir(parents=True)
            for name in names:
                Image.fromarray(np.zeros((4, 2), np.uint8)).save(folder / name, "PNG")
    dataset = read_folder(tmp_path / "images", tmp_path / "maps", test_fraction=0)
    return {record.paths[0].name: record.shape_paths[0].name for record in dataset.train}


@pytest.mark.parametrize(
    "pairs",
    [
        {"a.jpeg": "a..png", "b.tiff": "b..png", "c.webp": "c..npy", "d.JPEG": "d..png"},
        {"a.pjpeg": "a.p.png"},
        {"a.jpg": "a.jpg.png", "a.jpeg": "a..png"},
        {"a.jpg": "a.png", "a.jpg.png": "a.jpg.png.png"},
        {"a.JPG": "a.JPG", "b.png": "b.png"},
        {"a.jpg": "a.jpg.png", "a.tif": "a.tif.npy"},
    ],
    ids=str,
)
def test_each_image_gets_its_own_map(tmp_path, pairs):
    assert paired(tmp_path, pairs, pairs.values()) == pairs


def test_a_png_is_preferred_to_logits(tmp_path):
    assert paired(tmp_path, ["a.jpeg"], ["a..npy", "a..png"]) == {"a.jpeg": "a..png"}


@pytest.mark.parametrize(
    ("images", "shape"),
    [
        (["a.jpeg", "a.tiff"], "a..png"),
        (["a.jpeg", "a..jpg"], "a..png"),
        (["a.jpg", "a.tif"], "a.png"),
    ],
    ids=str,
)
def test_a_map_that_may_be_another_images_is_not_used(tmp_path, images, shape):
    with pytest.raises(MissingFilesError, match=r"Missing training shape maps.*(tiff?|jpg)\.png"):
        paired(tmp_path, images, [shape])


def test_a_three_letter_suffix_leaves_no_dot(tmp_path):
    with pytest.raises(MissingFilesError, match=r"a\.png"):
        paired(tmp_path, ["a.jpg"], ["a..png"])
