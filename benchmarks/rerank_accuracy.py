"""Accuracy of every re-ranker, and of ours with each step switched off in turn.

Run: python benchmarks/rerank_accuracy.py [FOLDER ...]

With no folder, the cases are generated. A folder holds one case in each .npz or .mat file: a
feature file, of which the first trial is scored, or the arrays query, gallery, query_ids and
gallery_ids, with query_cameras and gallery_cameras if known. Scores are in per cent.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vireid.evaluation import choose_protocol, score
from vireid.features import FeatureSet, load_features
from vireid.protocols import Protocol
from vireid.rerank import RERANKERS, PreparedGallery, hhcr

HHCR_STEPS = ("centre", "homogeneous", "heterogeneous", "whiten", "hubs", "anchor")
PREPARED_STEPS = ("centre", "whiten", "homogeneous", "companions", "anchor")
NEED_CAMERAS = ("camera_gnn", "gcr", "ca_jaccard")


class Case(NamedTuple):
    name: str
    features: FeatureSet
    protocol: Protocol


class Method(NamedTuple):
    name: str
    rerank: Callable[..., Any]
    cameras: bool = False


def prepared(query: Any, gallery: Any, query_cameras: Any = None, **options: Any) -> Any:
    return PreparedGallery(gallery, **options).distances(query)


def methods() -> Iterator[Method]:
    for name, method, steps in (
        ("hhcr", hhcr, HHCR_STEPS),
        ("PreparedGallery", prepared, PREPARED_STEPS),
    ):
        yield Method(name, method)
        yield Method(f"{name}, with cameras", method, cameras=True)
        yield from (Method(f"{name}, {s}=False", partial(method, **{s: False})) for s in steps)
    for name, method in RERANKERS.items():
        if name != "hhcr":
            yield Method(name, method, name in NEED_CAMERAS)


def split_case(name: str, arrays: Any) -> Case:
    def both(suffix: str) -> np.ndarray:
        return np.concatenate([arrays[f"query{suffix}"], arrays[f"gallery{suffix}"]])

    is_query = np.arange(len(both("_ids"))) < len(arrays["query"])
    cameras = both("_cameras") if "query_cameras" in arrays else None
    features = FeatureSet(np.float32(both("")), both("_ids"), cameras, is_query=is_query)
    return Case(name, features, choose_protocol(features, rule="standard"))


def stored_case(file: Path) -> Case:
    if file.suffix.lower() == ".npz" and "query" in (arrays := np.load(file)):
        return split_case(file.stem, arrays)
    features = load_features(file)
    protocol = choose_protocol(features)
    return Case(file.stem, features, replace(protocol, galleries=protocol.galleries[:1]))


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


def figures(case: Case, method: Method | None = None) -> tuple[float, float]:
    """Rank-1 and mAP of a method, or of cosine distance."""
    options = {"rerank": method.rerank, "rerank_cameras": method.cameras} if method else {}
    report = score(case.features, case.protocol, **options)
    scores = report.reranked or report.plain
    return 100 * scores.cmc[0], 100 * scores.mean_ap


def print_table(title: str, cases: list[Case], each: bool) -> None:
    cosine = np.array([figures(case) for case in cases])
    print(f"{title}: {len(cases)} cases\n{'':38}{'Rank-1':>7}{'mAP':>7}  worst mAP against cosine")
    print(f"{'cosine':38}{cosine[:, 0].mean():7.1f}{cosine[:, 1].mean():7.1f}")
    for method in methods():
        if method.cameras and any(case.features.cameras is None for case in cases):
            continue
        scores = np.array([figures(case, method) for case in cases])
        gains = scores[:, 1] - cosine[:, 1]
        rows = [(method.name, scores.mean(axis=0), gains.min(), cases[gains.argmin()].name)]
        if each:
            rows += [
                (f"  {c.name}", s, g, "") for c, s, g in zip(cases, scores, gains, strict=True)
            ]
        for name, (rank1, mean_ap), gain, worst in rows:
            print(f"{name:38}{rank1:7.1f}{mean_ap:7.1f}  {gain:+5.1f} {worst}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--each", action="store_true", help="also print every case")
    flags = parser.parse_args(arguments)
    for folder in flags.folders:
        files = [file for file in folder.glob("*") if file.suffix.lower() in (".npz", ".mat")]
        if not files:
            parser.error(f"{folder} must be a folder with .npz or .mat files")
        print_table(str(folder), list(map(stored_case, sorted(files))), flags.each)
    if not flags.folders:
        print_table("generated", list(generated_cases()), flags.each)


if __name__ == "__main__":
    main()
