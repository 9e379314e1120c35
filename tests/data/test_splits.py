"""Own data is split as the user means it."""

import shutil

import numpy as np
import pytest

from tests.data.test_own import identities
from tests.data.trees import write_site
from vireid.data import check_dataset, read_csv, read_folder
from vireid.data.datasets.own import _place

PARTS = {"train": range(1, 7), "val": range(7, 9), "test": range(9, 13)}


def names(people):
    return set(map(str, people))


def write_parts(folder, pattern, parts=PARTS):
    for part, people in parts.items():
        root, _ = write_site(folder, people, pattern.replace("PART", part) + "/{number}.jpg")
    return root


def write_table(folder, heading, part_of):
    root, _ = write_site(folder)
    rows = [
        f"{path.relative_to(root)},{path.parts[-2]},{path.parts[-3]},{part_of(int(path.parts[-2]))}"
        for path in sorted(root.rglob("*.jpg"))
    ]
    (root / "list.csv").write_text("\n".join([f"path,identity,modality,{heading}", *rows]))
    return root / "list.csv"


def stated_part(person):
    return next(part for part, people in PARTS.items() if person in people)


@pytest.mark.parametrize(
    "pattern",
    [
        "PART/{modality}/{identity}",
        "PART/{identity}/{modality}",
        "{modality}/PART/{identity}",
        "PART_set/{modality}/{identity}/door",
        "PART/{modality}/cam1/{identity}",
        "PART_{modality}/{identity}",
    ],
)
def test_folders_state_the_split(tmp_path, pattern):
    dataset = read_folder(write_parts(tmp_path, pattern))
    assert (identities(dataset.train), identities(dataset.test)) == (
        names(PARTS["train"]),
        names(PARTS["test"]),
    )
    assert identities(dataset.val) == names(PARTS["val"])


@pytest.mark.parametrize("heading", ["split", " Split"])
def test_a_column_states_the_split(tmp_path, heading):
    dataset = read_csv(write_table(tmp_path, heading, lambda n: stated_part(n).upper()))
    assert identities(dataset.train) == names(PARTS["train"])
    assert (identities(dataset.val), identities(dataset.test)) == (
        names(PARTS["val"]),
        names(PARTS["test"]),
    )


@pytest.mark.parametrize(
    ("heading", "part_of", "message"),
    [
        ("split", lambda n: "" if n == 3 else "train", r"line \d+: expected a split"),
        ("split", lambda n: n % 2, "expected a split of train"),
    ],
)
def test_an_unclear_split_column_is_refused(tmp_path, heading, part_of, message):
    with pytest.raises(ValueError, match=message):
        read_csv(write_table(tmp_path, heading, part_of))


@pytest.mark.parametrize("home", ["", "test/"])
def test_query_and_gallery_folders_say_who_searches_whom(tmp_path, home):
    root = write_parts(tmp_path, "PART/{modality}/{identity}", {"train": PARTS["train"]})
    write_site(tmp_path, [9, 10], home + "query/{modality}/{identity}/q{number}.jpg")
    write_site(tmp_path, [9, 10, 11], home + "gallery/{modality}/{identity}/g{number}.jpg")
    dataset = read_folder(root)
    ((query, gallery),) = dataset.protocol().trials()
    assert [dataset.test[row].paths[0].name[0] for row in (*query, *gallery)] == list(
        "q" * 8 + "g" * 12
    )
    shutil.copy(root / home / "query/visible/9/q0.jpg", root / home / "gallery/visible/9")
    with pytest.raises(ValueError, match="own copy"):
        read_folder(root)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"train": range(1, 7), "test": range(6, 9)}, {}, "both sets hold 6"),
        ({"train": range(1, 7), "extra": range(7, 9)}, {}, "'train' would be read as a person"),
        ({"train": range(1, 7), "gallery": range(7, 9)}, {}, "either test, or query and gallery"),
        (PARTS, {"test_fraction": 0.5}, "states its own split"),
    ],
)
def test_an_unclear_tree_is_refused(tmp_path, parts, options, message):
    with pytest.raises(ValueError, match=message):
        read_folder(write_parts(tmp_path, "PART/{modality}/{identity}", parts), **options)


@pytest.mark.parametrize("pattern", ["{}/{}", "{1}/{0}", "{}_{}"])
def test_only_the_test_set_s_queries_are_scored(tmp_path, pattern):
    parts = {
        pattern.format(part, role): people
        for part, people in PARTS.items()
        for role in ("query", "gallery")
    }
    dataset = read_folder(write_parts(tmp_path, "PART/{modality}/{identity}", parts))
    found = [identities(records) for records in (dataset.train, dataset.val, dataset.test)]
    assert found == list(map(names, PARTS.values()))
    assert dataset.protocol().settings["convention"] == "as given"


@pytest.mark.parametrize(("heading", "cells"), [("split", "{}"), ("split", "test_{}")])
def test_a_table_states_its_queries_beside_its_split(tmp_path, heading, cells):
    table = write_table(tmp_path, heading, lambda n: "train" if n < 7 else cells)
    lines = table.read_text().splitlines()
    roles = ["query" if line.startswith("visible") else "gallery" for line in lines]
    table.write_text("\n".join(map(str.format, lines, roles)))
    dataset = read_csv(table)
    assert identities(dataset.train) == names(range(1, 7))
    assert [dataset.test[row].modality for row in dataset.protocol().query] == ["visible"] * 12


@pytest.mark.parametrize(
    ("pattern", "groups"),
    [
        ("PART/{modality}/{identity}_", ["train", "test"]),
        ("{modality}/PART/{identity}_", ["val", "test"]),
        ("{modality}/PART/{identity}_", ["cam1", "cam2"]),
        ("{modality}/PART/{identity}/", ["cam1", "cam2", "cam3", "gate"]),
    ],
)
def test_sets_and_cameras_are_not_read_as_people(tmp_path, pattern, groups):
    for group in groups:
        root, _ = write_site(tmp_path, range(3), pattern.replace("PART", group) + "{number}.jpg")
    with pytest.raises(ValueError, match="CSV file"):
        read_folder(root)


@pytest.mark.parametrize("below", ["cam1/track{}", "day{}"])
def test_a_person_may_have_many_tracks_or_days(tmp_path, below):
    for number in range(3):
        pattern = "{identity}/{modality}/" + below.format(number) + "/{number}.jpg"
        root, _ = write_site(tmp_path, [1, 2], pattern)
    assert identities(read_folder(root).records) == {"1", "2"}


def test_with_no_test_folder_the_validation_folder_is_tested(tmp_path):
    parts = {"train": range(1, 7), "val": range(7, 9)}
    dataset = read_folder(write_parts(tmp_path, "PART/{modality}/{identity}", parts))
    assert (identities(dataset.test), dataset.val) == ({"7", "8"}, [])


def test_a_person_may_be_called_val(tmp_path):
    root, _ = write_site(tmp_path, range(1, 4), "{identity}/{modality}/door/{number}.jpg")
    (root / "1").rename(root / "Val")
    assert identities(read_folder(root, test_fraction=1).test) == {"Val", "2", "3"}


@pytest.mark.parametrize("heading", ["department", "subset", "is_train"])
def test_only_a_column_named_split_splits(tmp_path, heading):
    dataset = read_csv(write_table(tmp_path, heading, lambda n: ("Dev", "Testing")[n % 2]))
    assert dataset.train == read_folder(tmp_path / "images").train and not dataset.val


def test_people_may_be_numbered_like_dates(tmp_path):
    people = range(20210001, 20210005)
    root, _ = write_site(tmp_path, people, "{identity}/{modality}/door/{number}.jpg")
    assert identities(read_folder(root).records) == names(people)


def test_the_check_shows_which_folders_were_read_as_people(tmp_path):
    root = write_parts(tmp_path, "PART/{modality}/{identity}", {"day1": [1, 2], "day2": [3]})
    assert "people day1, day2; cameras 1, 2, 3" in str(check_dataset(read_folder(root)))


@pytest.mark.parametrize("name", [str, lambda n: "".join(chr(97 + n * k % 26) for k in (1, 3, 7))])
def test_nobody_moves_as_people_come_and_go(tmp_path, name):
    sides = {}
    for number in np.random.default_rng(0).permutation(26).tolist():
        for modality in ("visible", "infrared"):
            (tmp_path / modality / name(number)).mkdir(parents=True)
            (tmp_path / modality / name(number) / "0.jpg").touch()
        sides[name(number)] = None
        if len(sides) > 1:
            tested = identities(read_folder(tmp_path).test)
            assert all(side in (None, person in tested) for person, side in sides.items())
            sides = {person: person in tested for person in sides}
    assert 0 < len(tested) < 13


@pytest.mark.parametrize("fraction", [0, 0.1, 0.25, 0.5, 0.9, 1])
def test_the_share_is_close_to_the_fraction(tmp_path, fraction):
    root, _ = write_site(tmp_path, range(1, 41))
    tested = len(identities(read_folder(root, test_fraction=fraction).test))
    assert abs(tested - 40 * fraction) <= (2 if 0 < fraction < 1 else 0)


def test_a_test_set_of_one_person_is_refused(tmp_path):
    root, _ = write_site(tmp_path, [1])
    with pytest.raises(ValueError, match=r"at least two test people.*got 1"):
        read_folder(root, test_fraction=1).protocol()


def test_no_picture_vanishes(tmp_path):
    root, _ = write_site(tmp_path, [1, 2])
    for old, new in (("visible/1/0.jpg", "0.jfif"), ("visible/2/0.jpg", "no suffix")):
        (root / old).rename((root / old).with_name(new))
    (root / "infrared/1/clip.mp4").write_bytes(b"not a picture")
    (root / "infrared/2/photo.heic").write_bytes(b"not one that Pillow reads")
    dataset = read_folder(root, test_fraction=1)
    assert {"0.jfif", "no suffix"} < {record.paths[0].name for record in dataset.test}
    report = check_dataset(dataset)
    assert "clip.mp4" in str(report) and "photo.heic" in str(report) and not report.ok


def test_numbered_people_keep_their_places():
    assert [number for number in range(1, 21) if _place(number, 0) < 0.25] == [1, 6, 11, 14, 19]
