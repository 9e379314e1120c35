"""Which values are levels, which are stretched, and a range that the user states."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from tests.models.small import narrow_resnet
from vireid.data import Dataset, Loader, Record, check_dataset, load_image
from vireid.embedding import Embedder, load_embedder
from vireid.export import export_safetensors
from vireid.models import CRI

DIM = np.random.default_rng(0).integers(20, 110, (48, 24, 3)).astype(np.uint8)
SCENE = (np.linspace(29_000, 29_900, 96 * 48).reshape(96, 48)).astype(np.uint16)


@pytest.mark.parametrize("scale", [1 / 255, 1 / 300.5, 1, 0.37, 300])
def test_a_grey_picture_is_the_same_in_one_channel_and_in_three(scale):
    grey = torch.from_numpy(DIM[None, ..., 0]).float() * scale
    assert np.array_equal(load_image(grey), load_image(grey.expand(3, -1, -1)))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u2"])
def test_whole_numbers_to_255_are_levels(dtype):
    assert np.array_equal(load_image(DIM.astype(dtype)), DIM)


def test_colour_floats_between_the_levels_are_refused():
    with pytest.raises(ValueError, match="whole numbers to 255"):
        load_image(DIM + 0.5)


@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "bigtiff": True}])
def test_white_is_zero_in_a_deep_tiff_too(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", SCENE, photometric="miniswhite", **options)
    assert np.abs(load_image(tmp_path / "a.tif") - (255.0 - load_image(SCENE))).max() <= 1


def test_a_burnt_in_marker_is_listed_and_a_stated_range_mends_it(tmp_path):
    marked, stated = SCENE.copy(), (29_000, 29_900)
    marked[20:30, 20:30] = 60_000
    Image.fromarray(marked).save(path := tmp_path / "a.png")
    dataset = Dataset("mine", [Record((path,), "Ana", "infrared")], [], protocol=None)
    report = check_dataset(dataset)
    assert report.faults["flat images"] == [path] and "--value-range" in str(report)
    assert check_dataset(dataset, value_range=stated).ok
    expected = ((marked.clip(*stated) - 29_000) * (255 / 900)).round()
    (batch,) = Loader(dataset.train, (96, 48), value_range=stated).batches([[0]])
    assert np.array_equal(batch.images[0, 0], expected)
    assert np.array_equal(load_image(DIM, value_range=stated), DIM)


def test_a_stated_range_belongs_to_the_model(tmp_path):
    model, file = CRI(2, narrow_resnet()), tmp_path / "weights"
    plain, stated = (Embedder(model, (32, 16), value_range=one) for one in (None, (0, 40_000)))
    export_safetensors(stated, file)
    reopened = load_embedder(file, lambda classes: CRI(classes, narrow_resnet()))
    first, second, third = (one.embed(SCENE, "infrared") for one in (plain, stated, reopened))
    assert first.model != second.model == third.model
    assert first.digests != second.digests == third.digests


def test_a_range_may_be_of_the_sensor_s_own_type():
    stated = np.int16([-20_000, 30_000])
    assert np.array_equal(*(load_image(SCENE, value_range=r) for r in (stated, stated.tolist())))


@pytest.mark.parametrize(
    "values", [(3, 3), (5, 1), np.uint16([5, 1]), (0, np.inf), (1, 2, 3), 7, ("1", "2")]
)
def test_a_bad_range_is_named(values):
    with pytest.raises(ValueError, match="value_range"):
        load_image(SCENE, value_range=values)
