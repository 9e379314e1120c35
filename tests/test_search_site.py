"""What a live site asks of a gallery: learning from earlier queries, tracks, and people."""

import json

import numpy as np
import pytest

from tests.rerank.cases import people, standing_still
from vireid._utils import memory
from vireid.evaluation import score
from vireid.features import FeatureSet, load_features
from vireid.rerank import PreparedGallery
from vireid.search import Gallery

CASE, NAMES = people(100, 2, 2, pose=0.4), np.arange(100).repeat(2)


def rows(gallery, **options):
    return [
        [match.row for match in found] for found in gallery.search(CASE.query[:40], 5, **options)
    ]


@pytest.fixture
def taught():
    gallery = Gallery()
    gallery.add(FeatureSet(CASE.gallery, NAMES))
    before = rows(gallery, rerank=True)
    gallery.learn(CASE.query[100:])
    assert rows(gallery, rerank=True) != before
    return gallery


def test_what_was_learnt_is_used_and_saved_without_the_sample(taught, tmp_path):
    prepared = PreparedGallery(CASE.gallery, sample_queries=CASE.query[100:])
    taught.save(tmp_path / "gallery")
    for gallery in (taught, Gallery.load(tmp_path / "gallery")):
        assert rows(gallery, rerank=True) == prepared.topk(CASE.query[:40], 5).indices.tolist()
    stored = load_features(tmp_path / "gallery")
    lesson = stored.settings["lesson"]
    assert len(lesson["nuisances"]) <= 50  # One for every two pictures, at the very most.
    kept = np.concatenate([stored.features, lesson["offset"], lesson["nuisances"]])
    sample = CASE.query[100:] / np.linalg.norm(CASE.query[100:], axis=1, keepdims=True)
    assert (
        np.abs(kept @ sample.T) < 0.9 * np.linalg.norm(kept, axis=1, keepdims=True) + 1e-9
    ).all()


def test_what_was_learnt_outlasts_changes(taught, tmp_path):
    taught.remove(99)
    taught.add(FeatureSet(CASE.gallery[-1:], [500]))
    taught.save(tmp_path / "gallery")
    lesson = json.loads(np.load(tmp_path / "gallery")["settings"].item())["lesson"]
    assert len(lesson["hubs"]) == len(taught) == 199 and lesson["hubs"][-1] == 0
    plain = Gallery()
    plain.add(taught.to_feature_set())
    again = rows(Gallery.load(tmp_path / "gallery"), rerank=True)
    assert again == rows(taught, rerank=True) != rows(plain, rerank=True)


@pytest.mark.parametrize(
    "sample",
    [
        CASE.query[:5],
        standing_still(CASE.query[:1], 60),
        FeatureSet(CASE.query, modalities=["visible", "infrared"] * 100),
    ],
)
def test_a_sample_of_few_people_or_two_modalities_is_refused_and_nothing_is_lost(taught, sample):
    before = rows(taught, rerank=True)
    with pytest.raises(ValueError, match="one modality, and match at least 10 people"):
        taught.learn(sample)
    assert rows(taught, rerank=True) == before


def test_a_lesson_is_only_for_its_modality_and_stays_out_of_reports(tmp_path):
    gallery, kinds = Gallery(), ["visible", "infrared"] * 100
    gallery.add(FeatureSet(CASE.gallery, NAMES, modalities=kinds))
    queries = FeatureSet(CASE.query[:40], modalities=kinds[:40])
    before = gallery.search(queries, rerank=True)
    gallery.learn(FeatureSet(CASE.query[100:], modalities=["infrared"] * 100))
    after = gallery.search(queries, rerank=True)
    assert after[0::2] == before[0::2] and after[1::2] != before[1::2]
    gallery.save(tmp_path / "gallery")
    assert "lesson" not in score(load_features(tmp_path / "gallery")).settings


@pytest.mark.parametrize("block", [2**24, 2**10])
@pytest.mark.parametrize("rerank", [False, True])
def test_each_person_appears_by_their_best_item(block, rerank, monkeypatch):
    monkeypatch.setitem(memory.BLOCK, "cpu", block)
    gallery = Gallery()
    gallery.add(FeatureSet(CASE.gallery[:190], np.arange(190) % 3))
    gallery.add(FeatureSet(CASE.gallery[190:194]))
    query, options = CASE.query[:9], {"rerank": rerank}
    by_person = gallery.search(query, 10, per="person", **options)
    for found, everything in zip(by_person, gallery.search(query, 194, **options), strict=True):
        firsts = {}
        for match in everything:
            firsts.setdefault(-match.row if match.identity is None else match.identity, match)
        assert [match.row for match in found] == [match.row for match in firsts.values()]
        assert [m.similarity for m in found] == pytest.approx(
            [m.similarity for m in firsts.values()], abs=1e-6
        )


def test_a_track_is_accepted_as_often_as_a_frame_and_strangers_at_the_rate(tmp_path):
    case, names = people(1000, 8, 1, noise=0.8, camera=0), np.arange(1000).repeat(8)
    frames, gallery = FeatureSet(case.query, names), Gallery()
    gallery.add(FeatureSet(case.gallery[:200], np.arange(200)))
    gallery.calibrate(frames[800:4000], 0.05)
    gallery.save(tmp_path / "gallery")
    gallery = Gallery.load(tmp_path / "gallery")

    def accepted(part, tracks=None):
        return np.mean([bool(found) for found in gallery.search(part, 1, tracks=tracks)])

    known, strangers = frames[:800], frames[4000:]
    assert accepted(known, known.identities) >= accepted(known) > 0.5
    assert 0.02 < accepted(strangers, strangers.identities) < 0.08
    still = strangers[np.arange(0, len(strangers), 2).repeat(4)]
    assert accepted(still, np.arange(len(still)) // 4) < 0.08


@pytest.mark.parametrize("seed", range(4))
def test_people_who_stood_still_do_not_open_the_door_to_those_who_walk(seed):
    case, rng = people(600, 20, 1, noise=1.5, camera=0, seed=seed), np.random.default_rng(seed)
    gallery, frames = Gallery(), case.query + 1
    gallery.add(FeatureSet(case.gallery[:100] + 1, np.arange(100)))
    still = frames[:6000:20].repeat(4, axis=0) + 0.05 * rng.normal(size=(1200, 64))
    gallery.calibrate(FeatureSet(still, np.arange(300).repeat(4)), 0.05)
    answers = gallery.search(frames[6000:], 1, tracks=np.arange(300).repeat(20))
    assert np.mean([bool(found) for found in answers]) < 0.05
