"""Generated re-ranking problems."""

from functools import partial
from typing import NamedTuple

import numpy as np

from vireid.rerank import RERANKERS, PreparedGallery, hhcr

KS = {"k1": 14, "k2": 5, "k3": 2, "k4": 18, "k5": 7, "k6": 3}
NEED_CAMERAS = ("camera_gnn", "gcr", "ca_jaccard")


class Case(NamedTuple):
    query: np.ndarray
    gallery: np.ndarray
    same: np.ndarray
    cameras: dict

    @property
    def pair(self):
        return self.query, self.gallery

    def mean_ap(self, distances=None):
        """In per cent; of cosine distance by default."""
        if distances is None:
            distances = -self.query @ (self.gallery.T / np.linalg.norm(self.gallery, axis=1))
        hits = np.take_along_axis(self.same, np.argsort(distances, axis=1, kind="stable"), axis=1)
        hits = hits[hits.any(axis=1)]
        precision = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
        return 100 * np.mean((precision * hits).sum(axis=1) / hits.sum(axis=1))


def people(
    count, queries, items, *, noise=1.0, width=64, distractors=0, camera=0.2, pose=0, seed=0
):
    """``count`` people with that many images on each side, seen by two cameras a side.

    ``pose`` adds variation in four directions, shared by one person's images on one side.
    """
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(count + distractors, width))
    offsets, directions = rng.normal(size=(2, 4, width))
    ids = np.repeat(np.arange(count), queries), np.repeat(np.arange(len(centres)), items)
    cameras = [2 * side + rng.integers(2, size=len(own)) for side, own in enumerate(ids)]
    query, gallery = (
        (centres + pose * rng.normal(size=(len(centres), 4)) @ directions)[own]
        + camera * offsets[seen]
        + noise * rng.normal(size=(len(own), width))
        for own, seen in zip(ids, cameras, strict=True)
    )
    labels = dict(zip(("query_cameras", "gallery_cameras"), cameras, strict=True))
    return Case(np.float32(query), np.float32(gallery), ids[0][:, None] == ids[1], labels)


def uneven(case, query_counts, gallery_counts, *, frames=1, scored=None):
    """Each person's first images, as many as the counts say, each repeated as ``frames``."""
    rng = np.random.default_rng(0)
    owners = np.unique(case.same, axis=0, return_inverse=True)[1]
    firsts = np.sort(np.unique(owners, return_index=True)[1])
    q = np.concatenate([np.arange(n) + i for i, n in zip(firsts, query_counts, strict=True)])
    g = np.concatenate(
        [np.flatnonzero(case.same[i])[:n] for i, n in zip(firsts, gallery_counts, strict=True)]
    )
    q, g = q.repeat(frames), g.repeat(frames)
    query, gallery = (
        np.float32(x + 0.1 * (frames > 1) * rng.normal(size=x.shape))
        for x in (case.query[q], case.gallery[g])
    )
    same = case.same[q][:, g] & (q >= firsts[scored or 0])[:, None]
    cameras = {
        name: codes[rows] for (name, codes), rows in zip(case.cameras.items(), (q, g), strict=True)
    }
    return Case(query, gallery, same, cameras)


def standing_still(rows, frames):
    """The rows, and that many near-copies of the first."""
    noise = np.random.default_rng(0).normal(size=(frames, rows.shape[1])) * rows[0].std() / 10
    return np.float32(np.concatenate([rows, rows[0] + noise]))


def with_ties(rows, seed):
    """Rows of four ±1 among eight: cosines are exact quarters, and rows repeat."""
    rng = np.random.default_rng(seed)
    distinct = rng.permuted(np.tile([1, 1, 1, -1, 0, 0, 0, 0], (rows // 2, 1)), axis=1)
    return np.float32(distinct[rng.integers(len(distinct), size=rows)])


def with_cameras(method):
    def call(query, gallery):
        q, g = (np.arange(len(side)) % 2 for side in (query, gallery))
        return method(query, gallery, query_cameras=q, gallery_cameras=g)

    return call


# Every way to get distances, as a function of the features alone.
METHODS = RERANKERS | {
    **{name: with_cameras(RERANKERS[name]) for name in NEED_CAMERAS},
    "hhcr with cameras": with_cameras(hhcr),
    "hhcr with every k": partial(hhcr, **KS),
    "query-only k_reciprocal": partial(RERANKERS["k_reciprocal"], query_only=True),
    "prepared": lambda query, gallery: PreparedGallery(gallery).distances(query),
    "prepared with cameras": lambda query, gallery: PreparedGallery(
        gallery, gallery_cameras=np.arange(len(gallery)) % 2
    ).distances(query),
}

CROWD = people(80, 40, 40, noise=1.1)
REGULARS, ZIPF = np.where(np.arange(80) < 8, 40, 1), np.maximum(1, 40 // np.arange(1, 81))
VIDEO = uneven(CROWD, 6 * (np.arange(80) < 4), 3 * (np.arange(80) < 20), frames=20)
TRACKS = uneven(CROWD, 20 * (np.arange(80) < 20), 20 * (np.arange(80) < 20))
PAIRS = people(150, 2, 2, noise=1.2)
# Inputs on which re-ranking has little to give, or which mislead it.
HARD = {
    "one image each": people(200, 1, 1, noise=1.1),
    "two images each": people(100, 2, 2, noise=1.2),
    "few queries": people(12, 1, 5, noise=1.2, distractors=80),
    "one person's track": people(1, 80, 4, noise=1.2, distractors=80),
    "one image each, wide": people(200, 1, 1, noise=2.8, width=1024, camera=0),
    "three people's tracks": people(3, 30, 1, noise=1.1, distractors=100),
    "mostly distractors": people(20, 8, 2, noise=1.2, distractors=300),
    "clusters that are cameras": people(100, 1, 1, noise=0.9, camera=1),
    "visitors among regulars": uneven(CROWD, REGULARS, REGULARS, scored=8),
    "Zipf counts": uneven(CROWD, ZIPF, ZIPF),
    "video": VIDEO,
    "a camera per person": TRACKS._replace(
        cameras=dict.fromkeys(TRACKS.cameras, np.arange(20).repeat(20))
    ),
    "two images per camera": PAIRS._replace(
        cameras={"query_cameras": np.arange(300) // 2, "gallery_cameras": 150 + np.arange(300) // 2}
    ),
    "wide, with no main directions": people(400, 2, 2, noise=2.8, width=1024, camera=0),
}
# Very few people, and weak features.
HARD |= {
    "five people": people(5, 100, 100, noise=1.6, camera=0),
    "one person's long, noisy track": people(1, 200, 2, noise=1.3, distractors=100, camera=0),
    "a gallery of three people": people(3, 40, 40, noise=1.2, width=16, camera=0),
}
