import multiprocessing
import pickle
import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter

import pytest
from scipy.io import loadmat

from tests.data import trees
from tests.data.trees import TEST_IDS, TRAIN_IDS
from vireid.data import READERS, MissingFilesError, read_sysu, read_vcm

NAMES = ("sysu", "regdb", "llcm", "vcm")
DIRECTIONS = (("infrared", "visible"), ("visible", "infrared"))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    home = tmp_path_factory.mktemp("benchmarks")
    return {name: getattr(trees, f"write_{name}")(home / name) for name in NAMES}


@pytest.fixture
def copy(stock, tmp_path):
    def copy(name):
        return trees.both(shutil.copytree(stock[name][0].parent, tmp_path / "my data (é)"))

    return copy


def picked(dataset, protocol):
    """The first file of each query and gallery item, for each trial."""
    return [
        tuple([dataset.test[row].paths[0] for row in rows] for rows in trial)
        for trial in protocol.trials()
    ]


def folders(root, cameras):
    candidates = (root / f"cam{c}" / f"{i:04d}" for i in TEST_IDS for c in cameras)
    return [sorted(folder.iterdir()) for folder in candidates if folder.exists()]


def flat(groups):
    return [path for group in groups for path in group]


def seeded(groups):
    generators = [random.Random(trial) for trial in range(10)]
    return [[generator.choice(group) for group in groups] for generator in generators]


@pytest.mark.parametrize("name", NAMES)
def test_records_match_their_files_and_nothing_is_written(stock, name):
    images, shapes = stock[name]
    before = sorted(images.parent.rglob("*"))
    dataset = READERS[name](str(images), str(shapes))
    assert dataset.name == dataset.protocol().settings["dataset"] == name
    assert {r.identity for r in dataset.train} == set(TRAIN_IDS)
    assert {r.identity for r in dataset.test} == set(TEST_IDS)
    infrared = {"cam3", "cam6"} if name == "sysu" else {"Thermal", "nir", "test_nir", "ir"}
    for record in dataset.train + dataset.test:
        for image, shape in zip(record.paths, record.shape_paths, strict=True):
            relative = image.relative_to(images)
            assert shape == shapes / relative.with_suffix(".png")
            assert {str(record.identity), f"{record.identity:04d}"} & set(relative.parts)
            assert (record.modality == "infrared") == bool(infrared & set(relative.parts))
            camera = {"sysu": "cam{}/", "llcm": "_c{:02d}_", "vcm": "/D{}/", "regdb": ""}[name]
            assert camera.format(record.camera) in relative.as_posix()
    assert not any(r.shape_paths for r in READERS[name](images).train)
    assert sorted(images.parent.rglob("*")) == before


@pytest.mark.parametrize(("mode", "cameras"), [("all", (1, 2, 4, 5)), ("indoor", (1, 2))])
def test_sysu_galleries(stock, mode, cameras):
    root = stock["sysu"][0]
    dataset = read_sysu(root)
    queries = flat(folders(root, (3, 6)))
    expected = [(queries, gallery) for gallery in seeded(folders(root, cameras))]
    assert picked(dataset, dataset.protocol(mode=mode)) == expected
    orders = loadmat(root / "exp/rand_perm_cam.mat")["rand_perm_cam"]
    for shots in (1, 10):
        protocol = dataset.protocol(mode=mode, shots=shots, convention="official")
        for trial, (query, gallery) in enumerate(picked(dataset, protocol)):
            assert query == queries
            assert gallery == [
                root / f"cam{camera}/{identity:04d}/{number:04d}.jpg"
                for camera in cameras
                for identity in TEST_IDS
                for number in orders[camera - 1, 0][identity - 1, 0][trial, :shots]
            ]


def test_sysu_official_galleries_never_fall_back(copy):
    root, _ = copy("sysu")
    (root / "exp/rand_perm_cam.mat").unlink()
    dataset = read_sysu(root)
    assert dataset.protocol().settings["convention"] == "seeded"
    with pytest.raises(FileNotFoundError, match=r"rand_perm_cam\.mat.*wuancong/SYSU-MM01"):
        dataset.protocol(shots=10)


def test_sysu_labels_come_from_folders_whatever_the_file_is_called(copy):
    root, _ = copy("sysu")
    path = (root / "cam3/0007/0001.jpg").rename(root / "cam3/0007/1.JPEG")
    (record,) = (r for r in read_sysu(root).train if r.paths == (path,))
    assert (record.camera, record.identity, record.modality) == (3, 7, "infrared")


@pytest.mark.parametrize("split", range(1, 11))
def test_regdb_splits_and_directions(stock, split):
    root = stock["regdb"][0]
    dataset = READERS["regdb"](root, split=split)
    train, test = trees.regdb_identities(split)
    assert {r.identity for r in dataset.train} == set(train)
    visible, thermal = (
        flat(sorted((root / kind / str(i)).iterdir()) for i in test)
        for kind in ("Visible", "Thermal")
    )
    headline = dataset.protocol()
    assert picked(dataset, headline) == [(visible, thermal)]
    assert picked(dataset, dataset.protocol(query="infrared")) == [(thermal, visible)]
    assert (headline.rule, headline.use_cameras) == ("standard", False)
    assert headline.settings["split"] == split


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_llcm_variants(stock, source, target):
    root = stock["llcm"][0]
    dataset = READERS["llcm"](root)
    groups = {
        "visible": folders(root / "test_vis", range(1, 10)),
        "infrared": folders(root / "test_nir", range(1, 10)),
    }
    original, deen, idkl = (
        picked(dataset, dataset.protocol(query=source, variant=variant))
        for variant in ("original", "deen", "idkl")
    )
    assert original == [(flat(groups[source]), gallery) for gallery in seeded(groups[target])]
    assert deen == ([trial[::-1] for trial in original] if source == "visible" else original)
    assert idkl == [(flat(groups[source]), flat(groups[target]))]
    assert dataset.protocol().settings["query"] == "infrared"


def test_llcm_test_lists_are_optional_and_may_point_elsewhere(copy):
    root, _ = copy("llcm")
    expected = READERS["llcm"](root).test
    (root / "idx/test_nir.txt").unlink()
    (root / "idx/test_vis.txt").write_text("vis/0004/0004_c01_s1_f0000_vis.jpg 0")
    assert READERS["llcm"](root).test == expected


def test_vcm_tracklets_and_directions(stock):
    root = stock["vcm"][0]
    dataset = read_vcm(root)
    infrared, visible = (
        [root / f"{i:04d}/{kind}/D{camera}/1.jpg" for i in TEST_IDS for camera in cameras]
        for kind, cameras in (("ir", (1, 3)), ("rgb", (1, 2, 11)))
    )
    assert picked(dataset, dataset.protocol()) == [(infrared, visible)]
    assert picked(dataset, dataset.protocol(query="visible")) == [(visible, infrared)]
    assert (dataset.protocol().rule, dataset.protocol().use_cameras) == ("standard", True)
    assert [len(r.paths) for r in dataset.train] == [12, 13, 14, 12, 12] * len(TRAIN_IDS)
    assert [int(path.stem) for path in dataset.test[0].paths] == list(range(1, 60, 5))


@pytest.mark.parametrize(
    ("people", "lists"), [(("data/", "data/"), "data/"), (("Train/", "Test/"), "info/")]
)
def test_vcm_arrangements(stock, tmp_path, people, lists):
    def summary(dataset):
        return [
            (r.identity, r.modality, r.camera, [p.parts[-4:] for p in r.paths + r.shape_paths])
            for r in dataset.train + dataset.test
        ]

    images, shapes = trees.write_vcm(tmp_path, people, lists)
    expected = summary(read_vcm(*stock["vcm"]))
    assert summary(read_vcm(images, shapes)) == expected
    if lists == "data/":
        assert summary(read_vcm(images / "data", shapes / "data")) == expected


SAVED_AS = [
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: "\n" + text.replace("\n", "\n \n"),
    lambda text: text.replace("\n", ",\n"),
    lambda text: text.replace("/", "\\").replace(" ", "\t").replace("\n", " \t\r"),
    lambda text: text.replace(",", "; ").replace(" ", "  ").rstrip(),
]


@pytest.mark.parametrize("name", NAMES)
def test_resaved_lists_and_stray_files_change_nothing(copy, name):
    images, shapes = copy(name)
    clean = READERS[name](images, shapes)
    lists = {path: path.read_text() for path in images.rglob("*.txt")}
    for folder in [images, *(path for path in images.rglob("*") if path.is_dir())]:
        (folder / ".ipynb_checkpoints").mkdir()
        for stray in ("Thumbs.db", "._0001.jpg", ".DS_Store", ".ipynb_checkpoints/0001.jpg"):
            (folder / stray).touch()
    for save in SAVED_AS:
        for path, text in lists.items():
            path.write_bytes(save(text).encode())
        dataset = READERS[name](images, shapes)
        assert (dataset.train, dataset.test) == (clean.train, clean.test)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("sysu", "images/cam4"),
        ("sysu", "images/exp/val_id.txt"),
        ("sysu", "shapes/cam3/0007/0002.png"),
        ("sysu", "shapes"),
        ("regdb", "images/idx/test_thermal_1.txt"),
        ("regdb", "images/Thermal/4/male_t_00001_4.bmp"),
        ("llcm", "images/test_nir"),
        ("llcm", "images/test_vis/cam9"),
        ("llcm", "images/test_nir/cam4/0006/0006_c04_s1_f0001_nir.jpg"),
        ("llcm", "images/nir/0002"),
        ("llcm", "shapes/vis/0012"),
        ("vcm", "images/info/query_IDX.txt"),
        ("vcm", "images/0004/ir/D3/6.jpg"),
        ("vcm", "shapes/0001/rgb/D11/56.png"),
    ],
)
def test_whatever_is_missing_is_named(copy, name, lost):
    images, shapes = copy(name)
    (images.parent / lost).rename(images.parent / "elsewhere")
    with pytest.raises(FileNotFoundError) as caught:
        READERS[name](images, shapes)
    assert str(images.parent / lost) in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_test_images_need_no_shape_map(copy):
    images, shapes = copy("vcm")
    (shapes / "0004/ir/D3/6.png").unlink()
    bare = [r for r in read_vcm(images, shapes).test if not r.shape_paths]
    assert [(r.identity, r.camera) for r in bare] == [(4, 3)]


def test_shape_maps_may_be_arrays_or_keep_the_image_suffix(copy):
    images, shapes = copy("sysu")
    folder = shapes / "cam1/0001"
    renamed = [folder / "0001.npy", folder / "0002.jpg"]
    for path in renamed:
        path.with_suffix(".png").rename(path)
    (folder / "0003.npy").touch()
    found = [r.shape_paths[0] for r in read_sysu(images, shapes).train[:3]]
    assert found == [*renamed, folder / "0003.png"]


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        ("sysu", "exp/test_id.txt", "4,", "4,12,", "must differ, but both sets hold 12"),
        ("sysu", "exp/test_id.txt", "6", "six", r"test_id.txt, line 1: .*'six'"),
        ("sysu", "exp/test_id.txt", "4,6,10", "", "test_id.txt is empty"),
        ("sysu", "exp/test_id.txt", "6", "600", "identities 0600.*test_id.txt"),
        ("regdb", "idx/test_visible_1.txt", "4/male_v_00001_4", "7/male_v_00001_7", "hold 7"),
        ("regdb", "idx/test_visible_1.txt", "00001_4.bmp 0", "", "test_visible_1.txt, line 2"),
        ("vcm", "info/query_IDX.txt", "1 3 5", "0 2 4", "counting from 1"),
        ("vcm", "info/track_test_info.txt", "2 12 23", "2 11 22", "line 2: .*one person"),
        ("vcm", "info/track_test_info.txt", "2 12 23", "2 12 9999", "line 2: expected modality"),
        ("vcm", "info/test_name.txt", "M2D1T1F6", "?", "test_name.txt, line 13"),
    ],
)
def test_faulty_lists_are_refused(copy, name, file, old, new, message):
    root, _ = copy(name)
    (root / file).write_text((root / file).read_text().replace(old, new, 1))
    with pytest.raises((ValueError, FileNotFoundError), match=message) as caught:
        READERS[name](root)
    assert not isinstance(caught.value, MissingFilesError)


def test_images_cannot_stand_in_for_their_own_shape_maps(stock):
    with pytest.raises(ValueError, match="shapes must be a folder other"):
        read_sysu(stock["sysu"][0], stock["sysu"][0])


def test_datasets_reach_spawned_workers(stock):
    datasets = [READERS[name](*stock[name]) for name in NAMES]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        returned = list(pool.map(attrgetter("train", "test", "protocol"), datasets))
    for dataset, (train, test, protocol) in zip(datasets, returned, strict=True):
        assert (train, test) == (dataset.train, dataset.test)
        assert picked(dataset, protocol()) == picked(dataset, dataset.protocol())


def test_vcm_with_an_emptied_train_folder_left_over(tmp_path):
    images, _ = trees.write_vcm(tmp_path)
    expected = read_vcm(images)
    (images / "Test").mkdir()
    for folder in list(images.glob("0*/*/D*")):
        (images / "Train" / folder.relative_to(images)).mkdir(parents=True)
    found = read_vcm(images)
    assert (found.train, found.test) == (expected.train, expected.test)


def test_a_stray_folder_in_a_benchmark_is_named(tmp_path):
    images, _ = trees.write_llcm(tmp_path)
    strays = {images / "test_vis/cam1/0004/more", images / "test_nir/cam02"}
    for folder in strays:
        folder.mkdir()
    assert set(READERS["llcm"](images).ignored) == strays


@pytest.mark.parametrize("keeps_lists", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_download_of_the_test_set_alone_is_read(tmp_path, name, keeps_lists):
    arrangement = [("Train/", "Test/")] * (name == "vcm")
    images, _ = getattr(trees, f"write_{name}")(tmp_path, *arrangement)
    whole = READERS[name](images)
    for path in (path for record in whole.train for path in record.paths):
        path.unlink()
    shutil.rmtree(images / "Train", ignore_errors=True)
    for path in [] if keeps_lists else [*images.rglob("*train*.txt"), *images.rglob("val_id.txt")]:
        path.unlink()
    found = READERS[name](images)
    assert (found.train, picked(found, found.protocol())) == ([], picked(whole, whole.protocol()))
