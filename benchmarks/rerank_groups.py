"""Re-ranking cases: stored ones, generated ones, and what a live site would make of either."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vireid.evaluation import choose_protocol
from vireid.features import FeatureSet, load_features
from vireid.protocols import Protocol

SITE_PEOPLE = 100


class Case(NamedTuple):
    name: str
    features: FeatureSet
    protocol: Protocol
    sample: np.ndarray | None = None  # Earlier queries.

    @property
    def sides(self) -> tuple[FeatureSet, FeatureSet]:
        query, gallery = next(self.protocol.trials())
        return self.features[query], self.features[gallery]


def pair_case(name: str, query: FeatureSet, gallery: FeatureSet, sample: Any = None) -> Case:
    columns = ([side.features, side.identities, side.cameras] for side in (query, gallery))
    both = [None if a is None else np.concatenate([a, b]) for a, b in zip(*columns, strict=True)]
    features = FeatureSet(*both, is_query=np.arange(len(both[0])) < len(query))
    return Case(name, features, choose_protocol(features, rule="standard"), sample)


def split_case(name: str, arrays: Any) -> Case:
    query, gallery = (
        FeatureSet(np.float32(arrays[side]), arrays[f"{side}_ids"], arrays.get(f"{side}_cameras"))
        for side in ("query", "gallery")
    )
    return pair_case(name, query, gallery)


def stored_case(file: Path) -> Case:
    if file.suffix.lower() == ".npz" and "query" in (arrays := np.load(file)):
        return split_case(file.stem, arrays)
    features = load_features(file)
    protocol = choose_protocol(features)
    return Case(file.stem, features, replace(protocol, galleries=protocol.galleries[:1]))


def stored_cases(folder: Path) -> list[Case]:
    files = [file for file in folder.glob("*") if file.suffix.lower() in (".npz", ".mat")]
    if not files:
        raise ValueError(f"{folder} must be a folder with .npz or .mat files")
    return list(map(stored_case, sorted(files)))


def generated_cases() -> Iterator[Case]:
    """People with a pose for each walk past a camera, a camera offset and noise."""
    rank = np.arange(1, 101)
    counts = {  # Each person's queries, gallery items, and frames of each.
        "many queries, few items": (20, 3, 1),
        "ten each": (10, 10, 1),
        "one each": (1, 1, 1),
        "visitors among regulars": (np.where(rank <= 10, 40, 1), np.where(rank <= 10, 40, 1), 1),
        "Zipf counts": (np.maximum(40 // rank, 1), np.maximum(80 // rank, 1), 1),
        "mostly distractors": (10 * (rank <= 20), 3, 1),
        "four people queried": (30 * (rank <= 4), 10, 1),
        "video": (6 * (rank <= 4), 3 * (rank <= 20), 20),
    }
    for seed, (name, (*sizes, frames)) in enumerate(counts.items()):
        rng, arrays = np.random.default_rng(seed), {}
        people, offsets, directions = (rng.normal(size=(n, 64)) for n in (100, 4, 4))
        poses = rng.normal(size=(100, 4, 4)) @ directions
        for index, (side, size) in enumerate(zip(("query", "gallery"), sizes, strict=True)):
            ids = np.repeat(rank - 1, size)
            cameras = 2 * index + rng.integers(2, size=len(ids))
            rows = people[ids] + 0.3 * poses[ids, cameras] + 0.3 * offsets[cameras]
            rows = (rows + rng.normal(size=rows.shape)).repeat(frames, axis=0)
            arrays[side] = rows + 0.1 * rng.normal(size=rows.shape)
            arrays |= {f"{side}_ids": ids.repeat(frames), f"{side}_cameras": cameras.repeat(frames)}
        yield split_case(name, arrays)


def people_of(case: Case) -> np.ndarray:
    """Those who are on both sides, in a fixed random order."""
    query, gallery = case.sides
    return np.random.default_rng(0).permutation(
        np.intersect1d(query.identities, gallery.identities)
    )


def only(side: FeatureSet, people: np.ndarray) -> FeatureSet:
    return side[np.isin(side.identities, people)]


def with_still_frames(side: FeatureSet, person: Any) -> FeatureSet:
    """Twice the rows: the new ones are one picture of that person, with a tenth of noise."""
    count, row = len(side), np.flatnonzero(side.identities == person)[0]
    longer = side[np.r_[:count, np.full(count, row)]]
    noise = np.random.default_rng(0).normal(size=side.features.shape)
    noise *= 0.1 * np.linalg.norm(np.float64(side.features[row])) / noise.shape[1] ** 0.5
    return replace(longer, features=longer.features + np.float32(np.r_[0 * noise, noise]))


def site_cases(cases: Iterable[Case]) -> Iterator[Case]:
    """Someone stands still before a tracker, and is not scored. Or else all search all."""
    for case in cases:
        still, *others = people = people_of(case)[:SITE_PEOPLE]
        query, gallery = (only(side, people) for side in case.sides)
        long_query, long_gallery = (with_still_frames(side, still) for side in (query, gallery))
        yield pair_case(f"{case.name}, still in the gallery", only(query, others), long_gallery)
        yield pair_case(f"{case.name}, still in the queries", long_query, only(gallery, others))
        pool = pair_case("", query, gallery).features
        pool = pool if pool.cameras is not None else replace(pool, cameras=np.arange(len(pool)))
        yield pair_case(f"{case.name}, all against all", pool, pool)


def few_cases(cases: Iterable[Case]) -> Iterator[Case]:
    """One, two or four people are queried, or there are five. Each has four queries or more."""
    for case in cases:
        (query, gallery), people = case.sides, people_of(case)
        seen = [person for person in people if np.sum(query.identities == person) >= 4]
        if len(seen) >= 12:
            site = only(gallery, [*seen[:7], *people[:SITE_PEOPLE]])
            for asked in (seen[:1], seen[1:3], seen[3:7]):
                yield pair_case(f"{case.name}, {len(asked)} queried", only(query, asked), site)
            yield pair_case(f"{case.name}, five", *(only(x, seen[7:12]) for x in (query, gallery)))


def single_cases(cases: Iterable[Case], *, returning: bool) -> Iterator[Case]:
    """Half of the queries came earlier: those of other people, or of people who return."""
    for case in cases:
        query, gallery = case.sides
        earlier = np.isin(query.identities, people_of(case)[::2])
        if returning:
            if len(query) < 3 * len(people_of(case)):
                continue
            earlier = np.random.default_rng(0).random(len(query)) < 0.5
        yield pair_case(case.name, query[~earlier], gallery, query[earlier].features)
