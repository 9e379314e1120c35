import cProfile
import pstats
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.metrics.oracle import CONTAINERS
from vireid.features import FeatureSet, load_features
from vireid.rerank import PreparedGallery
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
    assert (known, stranger) == ([(0, pytest.approx(0.8), "007", str(Path.cwd() / "a.jpg"))], [])
    assert rows(gallery.search([[0.6, 0.8]], k=10)) == [[1, 0]]
    assert Gallery().search([[1, 0]]) == [[]]


@pytest.mark.parametrize("k", [1, 4, 30, 200])
@pytest.mark.parametrize("duplicates", [False, True])
def test_blocked_search_equals_a_stable_sort(k, duplicates, device, monkeypatch):
    monkeypatch.setattr("vireid._utils.memory.BLOCK", {"cpu": 100, "cuda": 100})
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
        (lambda g: g.add(FeatureSet([[1, 0]], ["b"], [1], model="m")), "items have no cameras"),
        (lambda g: g.add([[1, 0]]), "must be a FeatureSet"),
        (lambda g: g.search(g.to_feature_set(), 0), "k must be at least 1"),
        (lambda g: g.search(g.to_feature_set(), threshold=50), "must be a cosine"),
        (lambda g: g.search(g.to_feature_set(), threshold=np.nan), "must be a cosine"),
        (lambda g: g.remove("A"), "no item of this gallery matches 'A'"),
        (lambda g: g.remove(), "just one of"),
        (lambda g: g.remove(rows=[1]), "rows must be whole numbers from 0 to 0"),
        (lambda g: g.name(7, rows=[0]), "one kind"),
        (lambda g: g.calibrate(g.to_feature_set(), 0.05), "takes 20 people"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    gallery = gallery_of([[1, 0]], ["a"], model="m")
    with pytest.raises((ValueError, TypeError), match=message):
        call(gallery)
    assert gallery.to_feature_set().identities.tolist() == ["a"]


def crowd(people, each=4, seed=0):
    """Each modality has an offset, so cosines within it run higher than those across."""
    rng, offsets = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(2, 24))
    people = np.asarray(people)
    ids, night = people.repeat(2 * each), np.tile([0, 1], each * len(people))
    features = rng.normal(size=(len(people), 24)).repeat(2 * each, 0)
    features = features + (offsets * [[1.0], [0.5]])[night] + 0.5 * rng.normal(size=features.shape)
    paths = [f"pictures/{name}/{row}.jpg" for row, name in enumerate(ids)]
    return FeatureSet(features, ids, None, np.array(["visible", "infrared"])[night], paths)


def enrolled(items):
    gallery = Gallery()
    gallery.add(items)
    return gallery


@pytest.mark.parametrize("seed", range(5))
def test_any_changes_leave_what_a_plain_list_would_hold(seed, tmp_path):
    rng, gallery, kept = np.random.default_rng(seed), Gallery(), []
    for step in range(40):
        name = "n" * rng.integers(1, 6)
        if rng.random() < 0.6:
            new = rng.normal(size=(rng.integers(1, 5), 8))
            named = rng.random() < 0.7
            gallery.add(FeatureSet(new, [name] * len(new) if named else None))
            kept += [(row / np.linalg.norm(row), name if named else None) for row in new]
        elif rng.random() < 0.6:
            count = gallery.remove(name, missing_ok=True)
            assert count == sum(label == name for _, label in kept)
            kept = [item for item in kept if item[1] != name]
        elif kept:
            row = rng.integers(len(kept))
            gallery.name(name, rows=[row])
            kept[row] = (kept[row][0], name)
        if step % 7 == 0:
            gallery.save(tmp_path / "gallery.npz")
            gallery = Gallery.load(tmp_path / "gallery.npz")
        query = rng.normal(size=8)
        order = sorted(range(len(kept)), key=lambda row: -kept[row][0] @ query)
        (found,) = gallery.search([query], 200)
        assert [(m.row, m.identity) for m in found] == [(row, kept[row][1]) for row in order]
        firsts = {kept[row][1] or row: row for row in reversed(order)}
        assert rows(gallery.search([query], 3, per="person")) == [
            [row for row in order if row in firsts.values()][:3]
        ]


def test_a_removed_person_leaves_no_trace_in_the_file(tmp_path):
    items, file = crowd(["Al", "Anastasia", "Bo"]), tmp_path / "gallery.npz"
    (gallery := enrolled(items)).save(file)
    (tmp_path / ".gallery.npz.0.partial").write_bytes(file.read_bytes())
    assert gallery.remove("Anastasia") == 8
    gallery.save(file)
    enrolled(items[items.identities != "Anastasia"]).save(tmp_path / "never had her.npz")
    stored, expected = (dict(np.load(path)) for path in (file, tmp_path / "never had her.npz"))
    assert {k: v.tobytes() for k, v in stored.items()} == {
        k: v.tobytes() for k, v in expected.items()
    }
    assert sum(path.stat().st_size > 0 for path in tmp_path.iterdir()) == 2
    gallery.remove(paths="pictures")
    gallery.save(file)
    assert len(Gallery.load(file)) == 0 and file.stat().st_size < 1000


def test_the_same_picture_is_held_once_and_other_pictures_are_all_held():
    items = crowd(["a", "b"])
    gallery = enrolled(replace(items, identities=None))
    for again in (items, items[[0, 0, 1]]):
        gallery.add(again)
    assert gallery.to_feature_set().identities.tolist() == items.identities.tolist()
    gallery.add(replace(items[:2], identities=["c", "c"]))  # The same pictures under another name.
    gallery.add(
        replace(items[:2], features=-items.features[:2])
    )  # Other pictures at the same path.
    assert len(gallery) == len(items) + 4
    assert len(enrolled(replace(items, paths=None)[[0, 1, 0]])) == 2


def test_one_persons_many_items_do_not_crowd_out_the_others():
    features = np.c_[np.ones(502), np.arange(502) / 100]
    gallery = gallery_of(features, ["a"] * 500 + ["b", "c"])
    assert rows(gallery.search([[1, 0]], 3, per="person")) == [[0, 500, 501]]


def test_a_track_scores_its_frames_mean_cosine():
    items, frames = crowd(range(5)), crowd([7, 8], seed=1)
    gallery, frames = enrolled(items), frames[frames.modalities == "infrared"][[4, 0, 5, 1, 2]]
    unit = frames.features / np.linalg.norm(frames.features, axis=1, keepdims=True)
    cosines = unit @ gallery.to_feature_set().features.T
    for found, part in zip(
        gallery.search(frames, 2, tracks=frames.identities), ([0, 2], [1, 3, 4]), strict=True
    ):
        assert [m.similarity for m in found] == pytest.approx(sorted(cosines[part].mean(0))[:-3:-1])
    assert gallery.search(frames, 1, tracks=True)[0][0].row == cosines.mean(0).argmax()
    with pytest.raises(ValueError, match="one modality"):
        gallery.search(items, tracks=True)


@pytest.mark.parametrize("held", [["visible"], ["infrared"], ["visible", "infrared"]])
@pytest.mark.parametrize("rerank", [False, True])
def test_the_rate_holds_on_other_people_for_each_pairing(held, rerank, tmp_path):
    items = crowd(range(60))
    gallery = enrolled(items[np.isin(items.modalities, held)])
    results = gallery.calibrate(crowd(range(100, 900), 1, seed=1), 0.05)
    gallery.save(tmp_path / "gallery.npz")
    gallery, strangers = Gallery.load(tmp_path / "gallery.npz"), crowd(range(1000, 2500), 1, seed=2)
    accepted = np.array(list(map(bool, gallery.search(strangers, 1, rerank=rerank))))
    for kind, result in results.items():
        assert 0.045 < result.false_accept_rate <= 0.05 and list(result.thresholds) == sorted(held)
        assert 0.03 < accepted[strangers.modalities == kind].mean() < 0.08


def test_enrolled_people_play_strangers_and_trained_ones_do_not():
    items = crowd(range(60))
    gallery, night = (
        enrolled(items[items.modalities == "visible"]),
        items[items.modalities == "infrared"],
    )
    (result,) = gallery.calibrate(night, 0.1).values()
    unit = night.features / np.linalg.norm(night.features, axis=1, keepdims=True)
    held = gallery.to_feature_set()
    cosines, same = unit @ held.features.T, night.identities[:, None] == held.identities
    wrong, bar = np.where(same, -1, cosines).max(1), result.thresholds["visible"]
    right = same[np.arange(240), cosines.argmax(1)] & (cosines.max(1) >= bar)
    assert ((wrong >= bar).mean(), right.mean()) == pytest.approx((0.1, result.true_accept_rate))
    with pytest.raises(ValueError, match="0 such pictures"):
        gallery.calibrate(replace(night, trained=np.ones(240, bool)), 0.1)
    with pytest.raises(ValueError, match="not for visible ones"):
        gallery.search(items[:1])


@pytest.mark.parametrize("change", ["add", "remove", "name", "edit the file"])
def test_thresholds_do_not_outlive_their_gallery(change, tmp_path):
    items, file = crowd(range(20)), tmp_path / "gallery.npz"
    gallery = enrolled(items)
    gallery.calibrate(items, 0.1)
    gallery.add(items[:3])
    assert gallery.search(items[:1])[0][0].row == 0
    changes = {
        "add": lambda: gallery.add(crowd([30], seed=1)),
        "remove": lambda: gallery.remove(3),
        "name": lambda: gallery.name(99, rows=[0]),
    }
    changes.get(change, lambda: None)()
    gallery.save(file)
    if change == "edit the file":
        load_features(file)[:50].save(file)
    with pytest.raises(ValueError, match="calibrate again"):
        Gallery.load(file).search(items[:1])
    assert Gallery.load(file).search(items[:1], threshold=-1)[0][0].row == 0


def test_the_reranker_follows_additions_and_removals():
    gallery, query = enrolled(crowd(range(20))), crowd(range(3), seed=1)
    for change in (
        lambda: None,
        lambda: gallery.remove(4),
        lambda: gallery.add(crowd([30], seed=2)),
    ):
        change()
        expected = PreparedGallery(gallery.to_feature_set().features).topk(query.features, 5)
        assert rows(gallery.search(query, 5, rerank=True)) == expected.indices.tolist()
        assert rows(gallery.search(query, 5)) != expected.indices.tolist()


def test_a_stale_copy_cannot_bring_a_removed_person_back(tmp_path):
    enrolled(crowd(["a", "b"])).save(file := tmp_path / "gallery.npz")
    first, second = Gallery.load(file), Gallery.load(file)
    first.remove("a")
    first.save(file)
    with pytest.raises(FileExistsError, match="load it again"):
        second.save(file)


def test_sync_replaces_its_own_items_and_no_others(tmp_path):
    gallery, items = enrolled(crowd(["guest"], seed=1)), crowd(["a", "b"])
    gallery.sync(items)
    gallery.save(tmp_path / "gallery.npz")
    gallery = Gallery.load(tmp_path / "gallery.npz")
    gallery.sync(replace(items[:8], identities=["renamed"] * 8, paths=None))
    assert gallery.to_feature_set().identities.tolist() == ["guest"] * 8 + ["renamed"] * 8


def test_a_path_is_found_however_it_was_spelt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("people/Ana").mkdir(parents=True)
    Path("link").symlink_to("people")
    paths = ["./people/Ana/0", tmp_path / "people/Ana/1", "link/Ana/2", "people/Anaïs/0", ""]
    gallery = gallery_of(np.eye(5), paths=paths)
    with pytest.raises(ValueError, match='got ""'):
        gallery.remove(paths="")
    assert (gallery.remove(paths="people/../link/Ana/"), len(gallery)) == (3, 2)


def test_unnamed_items_cannot_play_their_own_strangers():
    items = crowd(range(20))
    with pytest.raises(ValueError, match="need names"):
        enrolled(replace(items, identities=None)).calibrate(items, 0.1)
    (partly := enrolled(replace(items, identities=None))).name(0, rows=[0])
    with pytest.raises(ValueError, match="need names"):
        partly.calibrate(items, 0.1)
    with pytest.raises(ValueError, match="no strangers"):
        enrolled(replace(items, identities=items.identities + 100)).calibrate(items, 0.1)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_short_watch_list_cannot_calibrate_itself(count):
    items = crowd(range(count), 40)
    with pytest.raises(ValueError, match=f"takes 20 people who were not trained on, got {count}"):
        enrolled(items[::2]).calibrate(items[1::2], 0.05)


def test_what_was_added_outlasts_a_sync_that_also_held_it():
    items, gallery = crowd(["a", "b"]), Gallery()
    gallery.sync(items)
    copy = enrolled(gallery.to_feature_set())
    gallery.add(items[:8])
    for one in (gallery, copy):
        one.sync(items[:0])
    assert (gallery.to_feature_set().identities.tolist(), len(copy)) == (["a"] * 8, 16)


def test_sync_keeps_the_names_and_thresholds_of_what_has_not_changed():
    items, gallery = replace(crowd(["a", "b"]), identities=None), Gallery()
    gallery.sync(items)
    gallery.name("Ana", paths="pictures/a")
    gallery.name("Bo", paths="pictures/b")
    gallery.calibrate(crowd(list("cdefghijklmn"), seed=1), 0.1)
    gallery.sync(items)
    assert gallery.search(items[:1], 1)[0][0].identity == "Ana"
    gallery.sync(items[4:])
    assert (gallery.remove("Ana"), len(gallery)) == (4, 8)


def test_sync_follows_a_picture_that_has_moved():
    items, gallery = replace(crowd(["a"]), digests=np.arange(1, 9, dtype="u8")), Gallery()
    gallery.sync(items)
    gallery.sync(moved := replace(items, paths=[f"/moved/{row}.jpg" for row in range(8)]))
    assert gallery.to_feature_set().paths.tolist() == moved.paths.tolist()


def reopened(gallery, file):
    gallery.save(file)
    return Gallery.load(file)


def pictures_of(name, folder):
    paths = [folder / f"{row}.jpg" for row in range(8)]
    items = replace(crowd([name or ""]), paths=paths, digests=np.arange(1, 9, dtype="u8"))
    return items if name else replace(items, identities=None)


def test_a_name_outlasts_the_same_sync_but_not_a_renaming(tmp_path):
    gallery, items = Gallery(), pictures_of("007", tmp_path)
    gallery.sync(items)
    gallery.name("Ana", paths=tmp_path)
    (gallery := reopened(gallery, tmp_path / "gallery.npz")).sync(items)
    assert gallery.to_feature_set().identities.tolist() == ["Ana"] * 8
    gallery.sync(pictures_of("Bo", tmp_path))
    assert gallery.to_feature_set().identities.tolist() == ["Bo"] * 8


@pytest.mark.parametrize("enrol", ["add", "sync"])
def test_a_picture_is_removed_by_any_of_its_paths(enrol, tmp_path):
    gallery, file = Gallery(), tmp_path / "gallery.npz"
    getattr(gallery, enrol)(ana := pictures_of("Ana", tmp_path / "people"))
    gallery.add(pictures_of(None, tmp_path / "door"))
    (gallery := reopened(gallery, file)).sync(ana[:0])
    assert (len(gallery), gallery.remove(paths=tmp_path / "door")) == (8, 8)
    gallery.save(file)
    assert not len(Gallery.load(file)) and "door".encode("utf-32-le") not in file.read_bytes()


def test_paths_mean_the_same_from_another_folder(tmp_path, monkeypatch):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    enrolled(crowd(["a"])).save("../gallery.npz")
    crowd(["a"]).save("features.npz")  # Its paths stay relative.
    monkeypatch.chdir(tmp_path / "there")
    Gallery.load("../here/features.npz").save("moved.npz")
    for file in ("../gallery.npz", "../here/features.npz", "moved.npz"):
        gallery = Gallery.load(file)
        assert gallery.remove(paths="pictures", missing_ok=True) == 0
        assert gallery.remove(paths="../here/pictures") == 8


def test_near_still_frames_are_all_held():
    frames = 1 + 1e-6 * np.random.default_rng(0).normal(size=(2000, 32))
    gallery = gallery_of(frames, ["a"] * 2000)
    gallery.add(FeatureSet(frames, ["a"] * 2000))
    assert len(gallery) == 2000


@pytest.mark.parametrize("digest_step", [0, 1], ids=["one picture", "near-still frames"])
def test_the_work_of_adding_and_naming_grows_linearly(digest_step):
    def calls(count):
        frames = 1 + 1e-6 * np.random.default_rng(0).normal(size=(count, 32))
        items = FeatureSet(frames, digests=1 + digest_step * np.arange(count, dtype="u8"))
        with cProfile.Profile() as profile:
            (gallery := enrolled(items)).add(replace(items, identities=np.arange(count)))
        assert gallery.to_feature_set().identities.tolist() == list(range(count))
        return pstats.Stats(profile).total_calls

    assert calls(2000) < 5 * calls(500)


def test_no_save_that_returned_is_lost(tmp_path):
    file = tmp_path / "gallery.npz"

    def enrol(number):
        gallery = Gallery.load(file) if file.exists() else Gallery()
        gallery.add(FeatureSet([[1.0, number]], [number]))
        try:
            gallery.save(file)
        except FileExistsError:
            return None
        return number

    with ThreadPoolExecutor(4) as pool:
        saved = set(pool.map(enrol, range(100))) - {None}
    assert saved and set(load_features(file).identities) == saved
    with pytest.raises(FileExistsError, match="overwrite"):
        Gallery().save(file)


def test_items_are_chosen_by_a_mask_or_by_paths_that_come_once():
    gallery = enrolled(items := crowd(["a", "b", "c"]))
    assert gallery.remove(rows=items.identities == "b") == 8
    assert gallery.remove(paths=map(Path, items.paths[:8]), missing_ok=True) == 8
    assert gallery.to_feature_set().identities.tolist() == ["c"] * 8


def test_no_queries_get_no_answers():
    assert enrolled(crowd(["a"])).search(np.zeros((0, 24))) == []


def test_a_test_set_opens_as_a_gallery_but_is_not_saved_over(tmp_path):
    replace(crowd(["a", "b"]), dataset="regdb").save(file := tmp_path / "features.npz")
    (gallery := Gallery.load(file)).remove("a")
    with pytest.raises(FileExistsError, match="holds a test set"):
        gallery.save(file)
    gallery.save(tmp_path / "gallery.npz")
    assert load_features(file).dataset == "regdb"


ENROLLER = """
import os, sys
from vireid.features import FeatureSet
from vireid.search import Gallery

file, start = sys.argv[1], int(sys.argv[2])
print(flush=True)
input()
for number in range(start, start + 60):
    gallery = Gallery.load(file) if os.path.exists(file) else Gallery()
    gallery.add(FeatureSet([[1.0, number]], [number]))
    try:
        gallery.save(file)
    except FileExistsError:
        continue
    print(number)
"""


def test_two_processes_lose_no_save(tmp_path):
    command = [sys.executable, "-c", ENROLLER, tmp_path / "gallery.npz"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, start], **pipes) for start in ("0", "100")]
    for process in processes:  # Both have imported torch before either starts.
        process.stdout.readline()
    with ThreadPoolExecutor(2) as pool:
        printed = " ".join(pool.map(lambda process: process.communicate("\n")[0], processes))
    assert [process.returncode for process in processes] == [0, 0]
    assert set(load_features(tmp_path / "gallery.npz").identities) == set(map(int, printed.split()))


def test_an_empty_file_is_saved_over(tmp_path):
    (file := tmp_path / "gallery.npz").touch()
    assert len(reopened(enrolled(crowd(["a"])), file)) == 8


@pytest.mark.parametrize("digests", [None, np.arange(1, 9, dtype="u8")])
def test_a_file_with_relative_paths_and_no_digests_knows_its_pictures(digests, tmp_path):
    (items := crowd(["a"])).save(tmp_path / "old.npz")
    (gallery := Gallery.load(tmp_path / "old.npz")).add(replace(items, digests=digests))
    assert len(gallery) == 8


def test_sync_follows_a_picture_into_the_other_modality(tmp_path):
    gallery, items = Gallery(), pictures_of("Ana", tmp_path)
    gallery.sync(items)
    moved = replace(items, features=-items.features, modalities=items.modalities[::-1])
    gallery.sync(moved)
    assert len(gallery) == 8 and gallery.search(moved, 1)[0][0].similarity == pytest.approx(1)


def test_sync_forgets_a_copy_that_has_gone(tmp_path):
    gallery, items = Gallery(), pictures_of("Ana", tmp_path)
    gallery.sync(replace(items[[0, 0]], paths=[items.paths[0], tmp_path / "copy.jpg"]))
    gallery.sync(items)
    assert gallery.remove(paths=tmp_path / "copy.jpg", missing_ok=True) == 0


def test_a_copy_stays_with_its_item_when_earlier_ones_go(tmp_path):
    gallery = enrolled(pictures_of("Ana", tmp_path / "people"))
    gallery.add(pictures_of(None, tmp_path / "door")[5])
    gallery.remove(rows=[0, 2])
    assert gallery.remove(paths=tmp_path / "door") == 1
    assert [Path(path).stem for path in gallery.to_feature_set().paths] == list("13467")


def test_an_unnamed_picture_that_comes_under_two_names_gets_both(tmp_path):
    gallery = enrolled(picture := pictures_of(None, tmp_path)[0])
    gallery.add(replace(picture[[0, 0]], identities=["Ana", "Bo"]))
    assert gallery.to_feature_set().identities.tolist() == ["Ana", "Bo"]
