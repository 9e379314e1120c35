import errno
import os
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.metrics.oracle import CONTAINERS
from vireid.features import FeatureSet, load_features

EXAMPLE = FeatureSet(
    np.array([[1, 0], [0.5, 0.25], [0, 2]], np.float16),
    identities=["007", "007", "Zoë"],
    cameras=torch.tensor([3, 1, 1]),
    modalities=["infrared", "visible", "visible"],
    paths=[Path("a b.jpg"), "é.jpg", "c.jpg"],
    model="0123",
    dataset="mine",
    flip=False,
    is_query=[True, False, False],
)


def assert_same(first, second):
    for field in fields(first):
        one, other = getattr(first, field.name), getattr(second, field.name)
        assert type(one) is type(other)
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("name", ["features.npz", "no suffix", "new/folder.npz"])
def test_reopens_unchanged_and_without_pickle(name, tmp_path):
    EXAMPLE.save(tmp_path / name)
    assert_same(load_features(tmp_path / name), EXAMPLE)
    with np.load(tmp_path / name, allow_pickle=False) as archive:
        assert dict(archive)["identities"].tolist() == ["007", "007", "Zoë"]


def test_who_was_trained_on_and_the_settings_survive_a_save(tmp_path):
    full = replace(EXAMPLE, trained=[False, False, True], settings={"split": 3})
    full.save(tmp_path / "saved.npz")
    assert_same(load_features(tmp_path / "saved.npz"), full)


def test_a_feature_file_opens_under_a_matlab_name(tmp_path):
    EXAMPLE.save(tmp_path / "saved.npz")
    assert_same(load_features((tmp_path / "saved.npz").rename(tmp_path / "saved.mat")), EXAMPLE)


def test_a_matlab_file_is_never_overwritten_with_another_format(tmp_path):
    with pytest.raises(ValueError, match="not MATLAB"):
        EXAMPLE.save(tmp_path / "result.mat")


def test_the_stored_file_opens():
    assert_same(load_features(Path(__file__).parents[1] / "fixtures/features-v1.npz"), EXAMPLE)


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_survives_a_save(container, tmp_path):
    values = np.arange(-3.0, 3).reshape(3, 2)
    FeatureSet(CONTAINERS[container](values, tmp_path)).save(tmp_path / "saved.npz")
    again = load_features(tmp_path / "saved.npz")
    assert (again.features.tolist(), again.identities) == (values.tolist(), None)


@pytest.mark.parametrize(
    "index", [2, -1, [2], (2,), slice(2, None), np.array([False, False, True]), torch.tensor([2])]
)
def test_indexing_keeps_the_labels_in_step(index):
    item = EXAMPLE[index]
    assert (item.features.tolist(), item.paths.tolist(), item.model) == (
        [[0, 2]],
        ["c.jpg"],
        "0123",
    )


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    EXAMPLE.save(tmp_path / "saved.npz")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*saved\.npz"):
        EXAMPLE[:1].save(tmp_path / "saved.npz")
    assert_same(load_features(tmp_path / "saved.npz"), EXAMPLE)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_cut_or_damaged_file_is_named_or_still_right(tmp_path):
    file = tmp_path / "saved.npz"
    EXAMPLE.save(file)
    whole = file.read_bytes()
    for place in range(0, len(whole), 7):
        file.write_bytes(whole[:place])
        with pytest.raises(ValueError, match=r"saved\.npz"):
            load_features(file)
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            np.testing.assert_array_equal(load_features(file).features, EXAMPLE.features)
        except ValueError as error:
            assert "saved.npz" in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 1, "identities": [1]}, "lacks features"),
        ({"features": [[1.0]]}, "lacks version"),
        ({"version": 3, "features": [[1.0]]}, "expected a format version up to 2, got 3"),
        ({"version": 2, "features": [[1.0]], "trained": [0]}, "trained must hold booleans"),
        ({"version": 2, "features": [[1.0]], "settings": "[1]"}, "settings must be a dict"),
        ({"version": 1, "features": [[1.0]], "camera": [1]}, "unknown fields .'camera'"),
        ({"version": 1, "features": [[1.0]], "paths": np.array(["a"], object)}, "pickle"),
        ({"version": 1, "features": [[1.0]], "identities": [1, 2]}, "identities must hold 1"),
        ({"version": 1, "features": [[1.0]], "modalities": [0]}, "modalities must be one of"),
        ({"version": 1, "features": [[1.0]], "is_query": [0]}, "is_query must hold booleans"),
        ({"version": 1, "features": [[1.0]], "model": 5}, "model must be a str"),
        ({"version": 1, "features": [1.0]}, "features must be a non-empty 2-D"),
    ],
)
def test_a_wrong_field_is_named(content, message, tmp_path):
    np.savez(tmp_path / "saved.npz", **content)
    with pytest.raises(ValueError, match=message):
        load_features(tmp_path / "saved.npz")
