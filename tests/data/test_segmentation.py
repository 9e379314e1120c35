import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from vireid.data import load_shape, make_shapes

SIZE = (16, 8)


class Bright(torch.nn.Module):
    """Takes white for body and black for background, and cannot decide on grey."""

    def forward(self, images):
        return 5 * images[:, :1]


def draw(path, rows, level=255):
    pixels = np.zeros(SIZE, np.uint8)
    pixels[:rows] = level
    Image.fromarray(pixels).save(path, "PNG")


def body_rows(path):
    return int((load_shape(path) > 127).all(1).sum())


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    draw(tmp_path / "images/a.png", 4)
    draw(tmp_path / "images/b.png", 8)
    return tmp_path / "images"


@pytest.fixture
def maps(tmp_path):
    return tmp_path / "maps"


@pytest.fixture
def make(images, maps):
    return lambda: make_shapes(images, maps, Bright(), size=SIZE)


def test_an_image_changed_under_its_old_date_gets_a_new_map(make, images, maps):
    make()
    before, other = (images / "a.png").stat(), (maps / "b.png").stat()
    draw(images / "a.png", 12)
    os.utime(images / "a.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    make()
    assert body_rows(maps / "a.png") == 12
    assert (maps / "b.png").stat().st_mtime_ns == other.st_mtime_ns


def test_a_correction_lasts_until_the_picture_changes_and_is_then_set_aside(make, images, maps):
    make()
    draw(maps / "a.png", 5)
    make()
    assert body_rows(maps / "a.png") == 5
    for name in "ab":
        draw(images / f"{name}.png", 12)
    make()
    found = {path.name: body_rows(path) for path in maps.glob("?.png*")}
    assert found == {"a.png": 12, "a.png.old": 5, "b.png": 12}


@pytest.mark.parametrize("version", [1, 3])
def test_a_folder_of_another_version_is_left_alone(make, maps, version):
    make()
    settings = json.loads((maps / "settings.json").read_text())
    (maps / "settings.json").write_text(json.dumps(settings | {"version": version}))
    with pytest.raises(FileExistsError, match=r"other settings \(version\)"):
        make()


def test_a_map_with_no_background_is_left_blank_and_listed(make, images):
    draw(images / "c.png", 16)
    made = make()
    assert made.unsure == [images / "c.png"] and not load_shape(made.maps[images / "c.png"]).any()


def test_maps_follow_their_images_as_namesakes_come_and_go(make, images, maps):
    make()
    draw(maps / "a.png", 5)
    draw(images / "a.bmp", 10)
    made = make().maps
    assert [body_rows(made[images / name]) for name in ("a.png", "a.bmp")] == [5, 10]
    (images / "a.png").unlink()
    draw(images / "a.bmp", 12)
    make()
    assert body_rows(maps / "a.bmp.png") == 12


def test_a_range_may_be_an_array(images, maps):
    for stated in (np.array([0, 4095]), (0, 4095)):
        assert len(make_shapes(images, maps, Bright(), size=SIZE, value_range=stated).maps) == 2


def test_the_contact_sheet_replaces_no_map(make, images):
    draw(images / "contact_sheet.png", 6)
    assert body_rows(make().maps[images / "contact_sheet.png"]) == 6


def test_a_journal_line_cut_short_spoils_no_other(make, images, maps):
    make()
    with (maps / "journal.jsonl").open("a") as journal:
        journal.write('\n["c.png", {"fi')
    draw(images / "c.png", 6)
    make()
    draw(maps / "c.png", 7)
    assert make().unsure == [] and body_rows(maps / "c.png") == 7


def test_unsure_maps_are_listed_and_lead_the_sheet_until_corrected(make, images, maps):
    draw(images / "y.png", 10, level=128)
    draw(images / "z.png", 0)
    make()
    assert make().unsure == [images / "z.png", images / "y.png"]
    assert (maps / "unsure.txt").read_text() == "z.png\ny.png\n"
    sheet = np.array(Image.open(maps / "contact_sheet.png"))
    red = (sheet[3] == (255, 0, 0)).all(1)
    assert [quarter.mean() > 0.9 for quarter in np.array_split(red, 4)] == [1, 1, 0, 0]
    assert [sheet[40, x, 0] for x in (30, 170)] == [0, 128]
    draw(maps / "z.png", 8)
    assert make().unsure == [images / "y.png"]
    assert (maps / "unsure.txt").read_text() == "y.png\n"
