import csv
import io
import pickle
import shutil
import unicodedata

import pytest

from tests.data.trees import add, write_folder
from vireid.data import READERS, MissingFilesError, check_dataset, read_csv, read_folder
from vireid.metrics import evaluate


def identities(records):
    return {record.identity for record in records}


def summary(dataset):
    return [
        [(r.identity, r.modality, r.camera, r.paths[0].name) for r in part]
        for part in (dataset.train, dataset.test)
    ]


def table_text(images, delimiter=",", shape=False, **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerow(["path", "identity", "modality"] + ["shape"] * shape)
    for path in sorted(images.rglob("*.jpg"), reverse=True):
        name = path.relative_to(images)
        maps = [f"../shapes/{name.with_suffix('.png').as_posix()}"] * shape
        writer.writerow([name.as_posix(), name.parts[1], name.parts[0], *maps])
    return text.getvalue()


def save(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.fixture
def tree(tmp_path):
    return write_folder(tmp_path / "my people")


def test_split_is_by_identity_and_never_changes(tree):
    dataset = read_folder(*tree)
    assert identities(dataset.test) == {"Bo", "a,b"}  # users' results depend on this staying put
    assert len(identities(dataset.train) - identities(dataset.test)) == 6
    assert all(r.shape_paths[0].exists() for r in dataset.train + dataset.test)
    others = {frozenset(identities(read_folder(tree[0], seed=seed).test)) for seed in range(5)}
    assert len(others) > 1
    assert pickle.loads(pickle.dumps(dataset)).protocol().settings["split_seed"] == 0


@pytest.mark.parametrize("fraction", [-0.1, 25, float("nan"), "0.5"])
def test_bad_test_fraction(tree, fraction):
    with pytest.raises(ValueError, match="test_fraction"):
        read_folder(tree[0], test_fraction=fraction)


def test_both_layouts_and_other_modality_words_agree(tree, tmp_path):
    root, _ = write_folder(tmp_path / "other", "{identity}/{modality}/{number}.jpg")
    (root / "Bo/visible").rename(root / "Bo/RGB")
    (root / "Bo/infrared").rename(root / "Bo/Near-Infrared")
    (root / "Zoë").rename(root / unicodedata.normalize("NFD", "Zoë"))
    assert summary(read_folder(root)) == summary(read_folder(tree[0]))


def test_stray_files_links_and_shapes_inside_the_tree(tree):
    root, shapes = tree
    expected = summary(read_folder(root))
    for stray in ("visible/Bo/.ipynb_checkpoints/0.jpg", "__MACOSX/visible/Bo/0.jpg", "logo.png"):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).touch()
    (root / "checkpoints").mkdir()
    for stray in ("visible/Thumbs.db", "visible/Bo/._0.jpg", "checkpoints/last.pt"):
        (root / stray).touch()
    (root / "visible/Bo/loop").symlink_to(root)
    (root / "infrared").symlink_to((root / "infrared").rename(root.parent / "disk"))
    inside = shapes.rename(root / "shapes")
    assert summary(read_folder(root)) == summary(read_folder(root, inside)) == expected


def test_a_shared_camera_name_excludes_nothing(tmp_path):
    root, _ = write_folder(tmp_path, "{modality}/{identity}/door/{number}.jpg")
    dataset = read_folder(root)
    assert {r.camera for r in dataset.test} == {"door"}
    protocol = dataset.protocol()
    query, gallery = ([dataset.test[row] for row in rows] for rows in next(protocol.trials()))
    assert [r.modality for r in query + gallery] == ["infrared"] * 4 + ["visible"] * 6
    distances = [[float(q.identity != g.identity) for g in gallery] for q in query]
    labels = [[r.identity for r in side] for side in (query, gallery)]
    cameras = [[r.camera for r in side] for side in (query, gallery) if protocol.use_cameras]
    assert evaluate(distances, *labels, *cameras).mean_ap == 1


def test_cameras_are_known_for_all_images_or_none(tree):
    assert {r.camera for r in read_folder(tree[0]).train} == {None}
    add(tree[0].parent, "visible/Bo/gate/monday/0.jpg", 0, False)
    dataset = read_folder(tree[0], test_fraction=1)
    assert {r.camera for r in dataset.test} == {"gate", "visible", "infrared"}


def test_one_modality_identities_are_tested_and_reported(tree):
    add(tree[0].parent, "visible/passer-by/0.jpg", 0, False)
    dataset = read_folder(tree[0])
    assert "passer-by" in identities(dataset.test) - identities(dataset.train)
    assert "one modality only: passer-by" in str(check_dataset(dataset))


def test_images_are_never_dropped_in_silence(tree):
    add(tree[0].parent, "thermo/Bo/0.jpg", 0, True)
    with pytest.raises(ValueError, match=r"thermo.Bo holds images.*thermal"):
        read_folder(tree[0])


def test_one_modality_or_none_is_refused(tree):
    for modality in ("infrared", "visible"):
        shutil.rmtree(tree[0] / modality)
        with pytest.raises(ValueError, match="both modalities, got 0"):
            read_folder(tree[0])


def test_two_images_cannot_share_a_map_by_accident(tree):
    root, shapes = tree
    shutil.copy(root / "visible/Bo/0.jpg", root / "visible/Bo/0.tif")
    with pytest.raises(MissingFilesError, match=r"0\.jpg\.png.*0\.tif\.png"):
        read_folder(root, shapes, test_fraction=0)
    shutil.copy(shapes / "visible/Bo/0.png", shapes / "visible/Bo/0.jpg.png")
    own = shutil.copy(shapes / "visible/Bo/0.png", shapes / "visible/Bo/0.tif.png")
    assert any(r.shape_paths == (own,) for r in read_folder(root, shapes, test_fraction=0).train)


SAVED_AS = {
    "plain": table_text,
    "semicolons": lambda root: "\ufeff" + table_text(root, ";").replace("\n", "\r\n"),
    "tabs": lambda root: table_text(root, "\t").replace("\n", "\r"),
    "quoted": lambda root: table_text(root, quoting=csv.QUOTE_ALL),
    "titled": lambda root: 'sep=;\n"My people, 2024";;\n;;\n' + table_text(root, ";"),
    "blank rows": lambda root: table_text(root).replace("\n", "\n,,\n\n"),
    "empty columns": lambda root: "," + table_text(root).replace("\n", ",,\n,"),
    "padded": lambda root: table_text(root, ";").replace(";", " ; "),
    "decomposed accents": lambda root: unicodedata.normalize("NFD", table_text(root)),
    "pasted names": lambda root: table_text(root).replace(",Ana María,v", ",Ana\xa0María\u200b,v"),
    "wrapped": lambda root: table_text(root).replace(",Ana María,v", ',"Ana\nMaría",v'),
    "backslashes": lambda root: table_text(root).replace("/", "\\"),
    "other words": lambda root: (
        table_text(root)
        .replace("path,identity,modality", "File Name,Person_ID,MODALITY")
        .replace(",infrared\n", ",NIR\n")
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_csv_gives_the_folder_s_records_however_it_is_saved(tree, form):
    root, shapes = tree
    dataset = READERS["folder"](save(root / "people.csv", SAVED_AS[form](root)), shapes)
    expected = read_folder(root, shapes)
    assert (dataset.train, dataset.test) == (expected.train, expected.test)
    assert {"007", "7", "Zoë", "a,b"} < identities(dataset.train + dataset.test)


def test_csv_finds_shape_maps_in_each_way(tree):
    root, shapes = tree
    expected = read_folder(root, shapes).train
    listed = table_text(root, shape=True)
    assert read_csv(save(root / "a.csv", listed)).train == expected
    relative = listed.replace("../shapes/", "")
    assert read_csv(save(root / "b.csv", relative), shapes).train == expected
    for prefix in ("images/", f"{root}/"):
        text = table_text(root, ";").replace("\nvis", f"\n{prefix}vis")
        text = text.replace("\ninf", f"\n{prefix}inf")
        assert read_csv(save(root.parent / "c.csv", text), shapes).train == expected


@pytest.mark.parametrize("unknown", ["", "NaN", "#N/A"])
def test_csv_cameras_are_text(tree, unknown):
    text = f"Cam,path,id,modality\n01,visible/Bo/0.jpg,Bo,rgb\n{unknown},infrared/Bo/0.jpg,Bo,ir\n"
    dataset = read_csv(save(tree[0] / "people.csv", text), test_fraction=1)
    assert [r.camera for r in dataset.test] == ["infrared", "01"]


def test_csv_gaps_in_the_shape_column(tree):
    text = table_text(tree[0], shape=True).replace("../shapes/visible/李/2.png", "")
    file = save(tree[0] / "people.csv", text)
    assert sum(not r.shape_paths for r in read_csv(file, test_fraction=1).test) == 1
    with pytest.raises(MissingFilesError, match=r"line 2: .*shape cell") as caught:
        read_csv(file, test_fraction=0)
    assert str(tree[0] / "visible/李/2.jpg") in str(check_dataset(caught.value.dataset))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no column for path, identity, modality"),
        (b"path;name;modality\na.jpg;A;ir", "no column for identity"),
        (b"path,identity,modality\n\n", "lists no images"),
        (b"path,id,pid,modality\n", "line 1: 'id' and 'pid'"),
        (b"Title\npath,identity,modality\n\na.jpg,,ir", "line 4: the identity cell is empty"),
        (b"path,identity,modality\na.jpg,A", "line 2: the modality cell is empty"),
        (b"path,identity,modality\na.jpg,#N/A,ir", "line 2: expected an identity"),
        (b"path,identity,modality\na.jpg,A,1", "line 2: unknown modality '1'"),
        (b"path,modality,identity\na.jpg,ir,Lee, Bo", "line 2: expected 3 cells, got 4"),
        (b"path,modality,identity,\na.jpg,ir,Lee, Bo,", "line 2: expected 4 cells, got 5"),
        (b'path,modality,identity\na.jpg,ir,"Bo\nb.jpg,ir,Al', "after line 1: malformed quotes"),
        (b"path,identity,modality\na.jpg,A,ir\n./a.jpg,B,ir", "line 3: .* also on line 2"),
        ("path,identity,modality\na.jpg,Zoë,ir".encode("cp1252"), "line 2: .*CSV UTF-8"),
        ("path\tidentity\tmodality".encode("utf-16"), "line 1: .*CSV UTF-8"),
    ],
)
def test_csv_faults_name_line_and_cause(tmp_path, content, message):
    (tmp_path / "people.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"people.csv.*{message}"):
        read_csv(tmp_path / "people.csv")


def test_csv_names_a_missing_image(tree):
    file = save(tree[0] / "people.csv", table_text(tree[0]))
    (tree[0] / "visible/Bo/1.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"Missing images: .*Bo.1\.jpg"):
        read_csv(file)


@pytest.mark.parametrize("blank", ["unknown", "NA", "-1", "None"])
def test_a_missing_identity_never_becomes_a_person(tree, tmp_path, blank):
    (tmp_path / "t.csv").write_text(f"path,identity,modality\na.jpg,{blank},ir\n")
    with pytest.raises(ValueError, match=f"expected an identity, got {blank}"):
        read_csv(tmp_path / "t.csv")
    next(tree[0].glob("visible/*")).rename(tree[0] / "visible" / blank)
    with pytest.raises(ValueError, match="would be read as a person"):
        read_folder(tree[0])
