from pathlib import Path

import numpy as np
import pytest
import torch

from tests.metrics.oracle import CONTAINERS
from vireid.features import FeatureSet
from vireid.search import Gallery


def gallery_of(*arguments, device=None, **fields):
    gallery = Gallery(device=device)
    gallery.add(FeatureSet(*arguments, **fields))
    return gallery


def rows(answers):
    return [[match.row for match in matches] for matches in answers]


def test_a_stranger_gets_no_match():
    gallery = gallery_of([[1, 0], [0, 1]], ["007", "bob"], paths=["a.jpg", "b.jpg"])
    known, stranger = gallery.search([[0.8, 0.6], [-1, 0]], 1, threshold=0.5)
    assert (known, stranger) == ([(0, pytest.approx(0.8), "007", "a.jpg")], [])
    assert rows(gallery.search([[0.6, 0.8]], k=10)) == [[1, 0]]
    assert Gallery().search([[1, 0]]) == [[]]


@pytest.mark.parametrize("k", [1, 4, 30, 200])
@pytest.mark.parametrize("duplicates", [False, True])
def test_blocked_search_equals_a_stable_sort(k, duplicates, device, monkeypatch):
    monkeypatch.setattr("vireid.rerank._core.blocks.BLOCK", {"cpu": 100, "cuda": 100})
    rng = np.random.default_rng(0)
    query = rng.normal(size=(9, 6))
    items = np.eye(6)[rng.integers(6, size=90)] if duplicates else rng.normal(size=(90, 6))
    gallery = Gallery(device=device)
    for part in np.split(items, [1, 2, 3, 10, 11, 70]):
        gallery.add(FeatureSet(part))
    similarities = query @ items.T / np.linalg.norm(items, axis=1)
    expected = np.argsort(-similarities, axis=1, kind="stable")[:, :k].tolist()
    assert rows(gallery.search(query, k)) == expected
    assert rows(gallery.search(query[3:4], k)) == expected[3:4]


def test_adding_one_by_one_seldom_copies():
    gallery, capacities = Gallery(), set()
    for person in range(500):
        gallery.add(FeatureSet([[1.0, person]], [person]))
        capacities.add(len(gallery._store))
    assert sum(capacities) < 5 * len(gallery)


def test_saved_reopened_and_added_to(tmp_path, device):
    gallery = gallery_of([[2, 0]], ["al"], [1], ["visible"], ["a.jpg"], "m", device=device)
    gallery.save(tmp_path / "gallery.npz")
    gallery = Gallery.load(tmp_path / "gallery.npz", device=device)
    gallery.add(FeatureSet([[0, 3]], ["a longer name"], [2], ["infrared"], ["b.jpg"], "m"))
    gallery.save(tmp_path / "gallery.npz")
    items = Gallery.load(tmp_path / "gallery.npz").to_feature_set()
    assert (items.features.tolist(), items.model) == ([[1, 0], [0, 1]], "m")
    assert (items.identities.tolist(), items.cameras.tolist()) == (["al", "a longer name"], [1, 2])


def test_the_stored_gallery_opens():
    gallery = Gallery.load(Path(__file__).parent / "fixtures/gallery-v1.npz")
    [[match]] = gallery.search(FeatureSet([[0.6, 0.8]], model="0123"), 1)
    assert match == (1, pytest.approx(0.8), "Zoë", "b.jpg")


def test_the_gallery_shares_no_memory_with_its_user():
    features = np.eye(2, dtype=np.float32)
    gallery = gallery_of(features)
    features[:] = gallery.to_feature_set().features[:] = 5
    assert gallery.to_feature_set().features.tolist() == [[1, 0], [0, 1]]


def test_items_added_in_inference_mode_can_be_joined_outside_it():
    with torch.inference_mode():
        gallery = gallery_of(torch.ones(10, 2))
        gallery.add(FeatureSet(torch.ones(1, 2)))
    gallery.add(FeatureSet([[0, 1]]))
    assert rows(gallery.search([[0, 1]], 1)) == [[11]]


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_under_autocast(container, tmp_path):
    values = np.array([[3.0, 4.0], [4.0, 3.0], [-5.0, 12.0]])
    passed = CONTAINERS[container](values, tmp_path)
    with torch.autocast("cpu"):
        matches = gallery_of(passed).search(passed)[0]
    assert [match.similarity for match in matches] == pytest.approx([1, 24 / 25, 33 / 65])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.add(FeatureSet([[1, 0]], ["b"], model="other")), "model 'm'.*model 'other'"),
        (lambda g: g.add(FeatureSet([[1, 0]], ["b"])), "different models"),
        (lambda g: g.search(FeatureSet([[1, 0]], model="other")), "different models"),
        (lambda g: g.search([[1, 0]]), "names the model"),
        (lambda g: Gallery("other").add(g.to_feature_set()), "different models"),
        (lambda g: g.add(FeatureSet([[1, 0, 0]], ["b"], model="m")), "2 wide, got 3"),
        (lambda g: g.add(FeatureSet([[1, 0], [np.nan, 0]], ["b", "c"], model="m")), "row 1"),
        (lambda g: g.add(FeatureSet([[1, 0]], [7], model="m")), "one kind"),
        (lambda g: g.add(FeatureSet([[1, 0]], model="m")), "items have .'identities'"),
        (lambda g: g.add([[1, 0]]), "must be a FeatureSet"),
        (lambda g: g.search(g.to_feature_set(), 0), "k must be at least 1"),
        (lambda g: g.search(g.to_feature_set(), threshold=50), "must be a cosine"),
        (lambda g: g.search(g.to_feature_set(), threshold=np.nan), "must be a cosine"),
        (lambda g: Gallery().save("never.npz"), "empty"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    gallery = gallery_of([[1, 0]], ["a"], model="m")
    with pytest.raises((ValueError, TypeError), match=message):
        call(gallery)
    assert gallery.to_feature_set().identities.tolist() == ["a"]
