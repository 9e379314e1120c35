"""Generated re-ranking problems."""

from functools import partial
from typing import NamedTuple

import numpy as np

from vireid.rerank import RERANKERS, PreparedGallery, hhcr

KS = {"k1": 14, "k2": 5, "k3": 2, "k4": 18, "k5": 7, "k6": 3}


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
    "camera_gnn": with_cameras(RERANKERS["camera_gnn"]),
    "hhcr with cameras": with_cameras(hhcr),
    "hhcr with every k": partial(hhcr, **KS),
    "query-only k_reciprocal": partial(RERANKERS["k_reciprocal"], query_only=True),
    "prepared": lambda query, gallery: PreparedGallery(gallery).distances(query),
}
