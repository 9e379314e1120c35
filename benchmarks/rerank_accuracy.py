"""Accuracy of every re-ranker, and of ours with each step switched off in turn.

Run: python benchmarks/rerank_accuracy.py [FOLDER ...]

With no folder, the cases are generated. A folder holds one case in each .npz or .mat file: a
feature file, of which the first trial is scored, or the arrays query, gallery, query_ids and
gallery_ids, with query_cameras and gallery_cameras if known. Scores are in per cent.

From a folder's cases come those of a live site: still people and all against all, very few people,
and single queries with a sample of earlier ones.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rerank_groups import Case, few_cases, generated_cases, single_cases, site_cases, stored_cases

from vireid.cli import run_command
from vireid.evaluation import score
from vireid.rerank import RERANKERS, PreparedGallery, hhcr

HHCR_STEPS = ("centre", "homogeneous", "heterogeneous", "whiten", "hubs", "anchor")
PREPARED_STEPS = ("centre", "whiten", "homogeneous", "companions", "anchor")
NEED_CAMERAS = ("camera_gnn", "gcr", "ca_jaccard")


class Method(NamedTuple):
    name: str
    rerank: Callable[..., Any]
    cameras: bool = False
    sample: bool = False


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


def figures(case: Case, method: Method | None = None) -> tuple[float, float]:
    """Rank-1 and mAP of a method, or of cosine distance."""
    options = {"rerank": method.rerank, "rerank_cameras": method.cameras} if method else {}
    if method and method.sample:
        options["rerank"] = partial(method.rerank, sample_queries=case.sample)
    report = score(case.features, case.protocol, **options)
    scores = report.reranked or report.plain
    return 100 * scores.cmc[0], 100 * scores.mean_ap


def print_table(title: str, cases: list[Case], chosen: Iterable[Method], each: bool) -> None:
    if not cases:
        return
    cosine = np.array([figures(case) for case in cases])
    print(f"{title}: {len(cases)} cases\n{'':38}{'Rank-1':>7}{'mAP':>7}  worst mAP against cosine")
    print(f"{'cosine':38}{cosine[:, 0].mean():7.1f}{cosine[:, 1].mean():7.1f}")
    for method in chosen:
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
    batch, alone = Method("hhcr", hhcr), Method("PreparedGallery", prepared)
    sampled = Method("PreparedGallery, with a sample", prepared, sample=True)
    for folder in flags.folders:
        cases = stored_cases(folder)
        groups = {
            "still people, and all against all": (site_cases(cases), [batch, alone]),
            "five people or fewer": (few_cases(cases), [batch, alone]),
            "single queries, new people": (single_cases(cases, returning=False), [alone, sampled]),
            "single queries, people return": (
                single_cases(cases, returning=True),
                [alone, sampled],
            ),
        }
        for title, (group, chosen) in groups.items():
            print_table(title, list(group), chosen, flags.each)
        print_table(str(folder), cases, methods(), flags.each)
    if not flags.folders:
        print_table("generated", list(generated_cases()), methods(), flags.each)


if __name__ == "__main__":
    run_command(main)
