import numpy as np
import pytest
from scipy.io import savemat

from tests.evaluation.sets import cells, people
from tests.metrics.oracle import flat
from vireid.evaluation import score
from vireid.features import FeatureSet, load_features

SPLIT = {
    "query_f": [[1.0, 0.0]],
    "query_label": [7],
    "query_cam": [1],
    "gallery_f": [[1.0, 0.1], [1.0, 0.2], [1.0, 0.3], [1.0, 0.4]],
    "gallery_label": [-1, 7, 100, 7],
    "gallery_cam": [2, 1, 2, 2],
}


def opened(folder, **changes):
    content = {name: value for name, value in {**SPLIT, **changes}.items() if value is not None}
    savemat(folder / "result.mat", content)
    return load_features(folder / "result.mat")


@pytest.mark.parametrize(
    "write",
    [
        list,
        lambda labels: np.array(labels, float)[:, None],
        lambda labels: [str(label) for label in labels],
        lambda labels: cells([str(label) for label in labels]),
    ],
)
def test_junk_is_dropped_however_labels_are_written(write, tmp_path):
    items = opened(tmp_path, **{name: write(SPLIT[name]) for name in SPLIT if "label" in name})
    assert items.is_query.tolist() == [True, False, False, False]
    assert score(items).plain.mean_ap == 0.5


@pytest.mark.parametrize("absent", [None, []])
def test_cameras_are_optional(absent, tmp_path):
    items = opened(tmp_path, query_cam=absent, gallery_cam=absent)
    assert score(items).plain.mean_ap == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gallery_label": None}, "lacks gallery_label"),
        ({"query_cam": None}, "lacks query_cam"),
        ({"gallery_label": [1, 2]}, "gallery_label must hold 4"),
        ({"query_f": [[1.0, 0.0, 0.0]]}, "one width"),
        ({"query_label": ["7"]}, "one kind"),
    ],
)
def test_a_wrong_variable_is_named(changes, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        opened(tmp_path, **changes)


def test_a_matlab_73_file_says_what_to_do(tmp_path):
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3".ljust(124) + b"\0\2IM")
    with pytest.raises(ValueError, match="-v7"):
        load_features(tmp_path / "new.mat")


def write_per_camera(items, folder):
    for camera in range(1, 7):
        seen = items[items.cameras == camera]
        each = [seen.features[seen.identities == n + 1] for n in range(items.identities.max())]
        savemat(folder / f"my model_cam{camera}.mat", {"feature": cells(each)})
    return folder / "my model_cam4.mat"


def test_sysu_per_camera_files_score_like_the_set_itself(tmp_path):
    items = people("sysu")
    again = load_features(write_per_camera(items, tmp_path))
    np.testing.assert_allclose(flat(score(again).plain), flat(score(items).plain))
    assert set(again.cameras[again.modalities == "infrared"]) == {3, 6}
    (tmp_path / "my model_cam2.mat").unlink()
    with pytest.raises(FileNotFoundError, match="cam2"):
        load_features(tmp_path / "my model_cam1.mat")


def test_sysu_training_identities_are_never_scored(tmp_path):
    ids, cameras = np.repeat(np.arange(1, 98), 6), np.tile(np.arange(1, 7), 97)
    file = write_per_camera(FeatureSet(np.ones((len(ids), 2)), ids, cameras), tmp_path)
    with pytest.raises(ValueError, match=r"test_id\.txt"):
        score(load_features(file))
    (tmp_path / "test_id.txt").write_bytes(b"\xef\xbb\xbf0006,10,\r\n\r\n")
    savemat(tmp_path / "test_id.mat", {"id": [6, 10]})
    for test_ids in ({6, 10}, tmp_path / "test_id.txt", str(tmp_path / "test_id.mat")):
        assert score(load_features(file, test_ids=test_ids)).settings["queries"] == [4] * 10
    with pytest.raises(ValueError, match=r"no features of these test_ids: \[500\]"):
        load_features(file, test_ids=[6, 500])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_cams": [2]}, "query_cams mentions cameras"),
        ({"query_cam": None, "gallery_cam": None, "Cams": [1, 2, 1, 2, 2]}, "Cams mentions"),
        ({"query_f": None, "qf": [[0.0, 1.0]]}, "lacks query_f; it holds .*qf"),
    ],
)
def test_a_variable_under_another_name_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        opened(tmp_path, **changes)


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
@pytest.mark.parametrize("name", ["result.npz", "result.mat.bak", "result"])
def test_a_matlab_file_opens_under_any_name(name, options, tmp_path):
    savemat(tmp_path / name, SPLIT, appendmat=False, **options)
    assert load_features(tmp_path / name).identities.tolist() == [7, 7, 100, 7]


def test_per_camera_files_open_under_another_suffix(tmp_path):
    for camera in range(1, 7):
        savemat(tmp_path / f"a_cam{camera}.dat", {"feature": cells([np.ones((1, 2))])})
    assert load_features(tmp_path / "a_cam2.dat").cameras.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("ids.txt", lambda file: savemat(file, {"id": [6, 10]})),
        ("ids.mat", lambda file: np.savetxt(file, [6, 10])),
        ("ids.mat", lambda file: file.write_text('"6";"10"\N{NO-BREAK SPACE}\r', "utf-8")),
    ],
)
def test_an_identity_list_is_judged_by_its_content(name, write, tmp_path):
    FeatureSet(np.eye(3), [6, 8, 10]).save(tmp_path / "all.npz")
    write(tmp_path / name)
    kept = load_features(tmp_path / "all.npz", test_ids=tmp_path / name)
    assert kept.identities.tolist() == [6, 10]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"6\n8.5", "line 2: expected whole numbers, got '8.5'"),
        (b'6\n"1,010"', "line 2: '1,010' may be one number or two"),
        (b"6\n1e999", "line 2: expected whole numbers"),
        ("6,8,10,6,8,10,6,8,10".encode("utf-16"), "line 1: expected UTF-8"),
    ],
)
def test_a_faulty_identity_list_is_named(content, message, tmp_path):
    FeatureSet(np.eye(3), [6, 8, 10]).save(tmp_path / "all.npz")
    (tmp_path / "ids.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"ids\.txt, {message}"):
        load_features(tmp_path / "all.npz", test_ids=tmp_path / "ids.txt")
