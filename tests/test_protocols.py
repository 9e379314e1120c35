import random

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from tests.evaluation.sets import people, write_permutations
from vireid.features import FeatureSet
from vireid.protocols import Protocol, cross_modal_protocol, llcm_protocol, sysu_protocol


def images(sizes):
    """Identities, cameras and 1-based numbers, from {(identity, camera): images}."""
    return np.array([(*key, n + 1) for key, size in sizes.items() for n in range(size)]).T


@pytest.mark.parametrize(
    ("mode", "trial", "expected"),
    [
        ("all", 0, [25, 25, 14, 2, 17, 17, 16, 13]),
        ("all", 1, [9, 19, 3, 9, 8, 16, 15, 16]),
        ("indoor", 0, [25, 25, 27, 2]),
    ],
)
@pytest.mark.parametrize("write", [int, float, str, "{:04}".format])
def test_seeded_draws_are_those_of_published_code(mode, trial, expected, write):
    folders = [(person, camera) for person in (10, 6) for camera in (5, 4, 3, 2, 1)]
    sizes = dict(zip(folders, [20, 20, 1, 30, 34, 20, 20, 1, 29, 42], strict=True))
    ids, cameras, numbers = images(sizes)
    state = random.getstate()
    protocol = sysu_protocol([write(person) for person in ids], cameras, mode=mode)
    assert numbers[protocol.galleries[trial]].tolist() == expected
    assert protocol.settings["convention"] == "seeded"
    assert random.getstate() == state


def test_the_real_split(reference_data):
    file = reference_data / "sysu-protocol/rand_perm_cam.mat"
    table = loadmat(file)["rand_perm_cam"]
    ids, cameras, numbers = images(
        {
            (person, camera + 1): table[camera, 0][person - 1, 0].shape[1]
            for person in loadmat(file.with_name("test_id.mat"))["id"].ravel().tolist()
            for camera in range(6)
            if person <= len(table[camera, 0])
        }
    )
    for mode, shots, size in [("all", 10, 3010), ("indoor", 1, 112), ("indoor", 10, 1120)]:
        protocol = sysu_protocol(ids, cameras, mode=mode, shots=shots, permutations=file)
        assert (len(protocol.query), [len(g) for g in protocol.galleries]) == (3803, [size] * 10)
    galleries = sysu_protocol(ids, cameras, convention="official", permutations=file).galleries
    drawn = [numbers[g[ids[g] == person]].tolist() for g in galleries[:2] for person in (6, 10)]
    assert drawn == [[5, 7, 10, 15], [18, 11, 12, 9], [17, 10, 20, 1], [24, 4, 7, 2]]
    assert len(galleries[0]) == 301


@pytest.mark.parametrize(("shots", "size"), [(1, 4), (10, 40)])
def test_shots_count_per_identity_and_camera(shots, size, tmp_path):
    ids, cameras, _ = images({(person, camera): 12 for person in (6, 10) for camera in (1, 3, 4)})
    items = FeatureSet(
        np.ones((72, 1)), ids, cameras, np.where(cameras == 3, "infrared", "visible")
    )
    write_permutations(items, tmp_path / "perm.mat")
    labels = items.identities, items.cameras
    protocol = sysu_protocol(*labels, shots=shots, permutations=tmp_path / "perm.mat")
    assert [len(set(gallery)) for gallery in protocol.galleries] == [size] * 10


@pytest.mark.parametrize("options", [{"shots": 10}, {"convention": "official"}])
@pytest.mark.parametrize("path", [None, "absent.mat"])
def test_official_galleries_never_fall_back(options, path):
    with pytest.raises(FileNotFoundError, match=r"rand_perm_cam\.mat, from .*wuancong/SYSU-MM01"):
        sysu_protocol([1, 1], [1, 3], permutations=path, **options)


def test_official_galleries_need_the_right_file_and_every_image(tmp_path):
    items, file = people("sysu"), tmp_path / "perm.mat"
    write_permutations(items, file)
    fewer = items[np.arange(len(items)) != np.flatnonzero(items.cameras == 1)[0]]
    with pytest.raises(ValueError, match="complete test set"):
        sysu_protocol(fewer.identities, fewer.cameras, shots=10, permutations=file)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(ValueError, match="whole MATLAB file"):
        sysu_protocol(items.identities, items.cameras, shots=10, permutations=file)
    savemat(file, {"id": [1, 2]})
    with pytest.raises(ValueError, match="lacks rand_perm_cam"):
        sysu_protocol(items.identities, items.cameras, shots=10, permutations=file)


BOTH = ["visible", "infrared"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sysu_protocol([1, 1], [1, 3], shots=10, convention="seeded"), "no multi-shot"),
        (lambda: sysu_protocol([1, 1], [1, 3], shots=5), "shots must be one of"),
        (lambda: sysu_protocol([1, 1], [0, 2]), "1 to 6"),
        (lambda: sysu_protocol([1, 1], [4, 3], mode="indoor"), r"cameras \(1, 2\)"),
        (lambda: sysu_protocol([1, 1], [1, 3, 3]), "must hold 2 labels"),
        (lambda: sysu_protocol(["ann", "ann"], [1, 3]), "identities must be the benchmark's"),
        (lambda: llcm_protocol([1, 1], None, BOTH), "needs cameras"),
        (lambda: llcm_protocol([1], [1], BOTH), "must hold 2 labels"),
        (lambda: llcm_protocol([1, 1], [1, 1], BOTH, variant="new"), "variant must be one of"),
        (lambda: cross_modal_protocol([0, 1]), "modalities must be one of"),
        (lambda: cross_modal_protocol(["visible"] * 2), "both visible and infrared"),
        (lambda: cross_modal_protocol(BOTH, query="thermal"), "query must be one of"),
        (lambda: Protocol("standard", [True, False], ([1],)), "row numbers"),
        (lambda: Protocol("standard", [0], [1, 2]), "each of galleries"),
        (lambda: Protocol("standard", [0], ()), "got none"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
