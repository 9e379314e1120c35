"""Fit the default re-ranker's constants, and score each source with constants that never saw it.

Run: python benchmarks/rerank_constants.py FOLDER [FOLDER ...]

The folders are those of rerank_accuracy.py. A file's source is its name up to the first hyphen.
Random settings around the library's are scored once on every case. A quadratic is then fitted to
those scores, with each of the first folder's sources left out in turn, and with all of them. The
method's form, and the centre of the search, were chosen with all sources in view.
"""

import argparse
import math
from pathlib import Path
from unittest import mock

import numpy as np
from rerank_accuracy import Method, figures
from rerank_groups import (
    Case,
    few_cases,
    generated_cases,
    only,
    pair_case,
    people_of,
    site_cases,
    stored_cases,
)

from vireid.cli import run_command
from vireid.rerank import adaptive, hhcr

NAMES = [name for name, value in vars(adaptive).items() if name.isupper() and type(value) is float]
NAMES.remove("SAME_CAMERA")  # It needs cameras, which are not given here.
SPREADS = np.array(
    [0.15 if name in ("SHARPNESS", "BOLDER", "PRIOR", "CROWD") else 0.4 for name in NAMES]
)  # In logs.
MOST_ROWS = 1000  # Larger cases lose people, for speed.
HARM = 3  # How much more a loss against cosine counts than a gain.


def constants(point: np.ndarray) -> dict[str, float]:
    logs = zip(NAMES, point * SPREADS, strict=True)
    return {name: getattr(adaptive, name) * math.exp(log) for name, log in logs}


def scores(cases: list[Case], point: np.ndarray) -> np.ndarray:
    with mock.patch.multiple(adaptive, **constants(point)):
        return np.array([figures(case, Method("hhcr", hhcr))[1] for case in cases])


def shrunk(case: Case) -> Case:
    people = people_of(case)
    kept = people[: max(20, len(people) * MOST_ROWS // sum(map(len, case.sides)))]
    if len(kept) == len(people):
        return case
    return pair_case(case.name, *(only(side, kept) for side in case.sides))


def best_point(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The peak of a quadratic with no cross terms, within one spread of the centre."""
    terms = np.c_[points, points**2, np.ones(len(points))]
    slopes, bends = np.linalg.lstsq(terms, values)[0][:-1].reshape(2, -1, 1)
    steps = np.linspace(-1, 1, 21)
    return steps[(slopes * steps + bends * steps**2).argmax(axis=1)]


def source(case: Case) -> str:
    return case.name.partition(",")[0].partition("-")[0]


def main(arguments: list[str] | None = None) -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--trials", type=int, default=100, help="how many settings to score")
    flags = parser.parse_args(arguments)
    first, *others = map(stored_cases, flags.folders)
    derived = list(site_cases(first))[::4], list(few_cases(first)), list(generated_cases())
    groups = [list(map(shrunk, group)) for group in (first, *others, *derived) if group]
    cases = [case for group in groups for case in group]
    weights = np.array([1 / len(group) for group in groups for _ in group])
    weights[: len(first)] *= len(groups) - 1  # The first folder counts as much as all the rest.

    points = np.random.default_rng(0).uniform(-1.5, 1.5, (flags.trials // 2, len(NAMES)))
    points = np.r_[points, -points]  # Opposite pairs keep the cross terms out of the slopes.
    gains = np.array([scores(cases, point) for point in points]) - [figures(c)[1] for c in cases]
    values = weights * np.minimum(gains, HARM * gains)
    left_out = []
    for name in dict.fromkeys(map(source, first)):
        point = best_point(points, values[:, [source(case) != name for case in cases]].sum(axis=1))
        left_out += scores([case for case in first if source(case) == name], point).tolist()
    point = best_point(points, values.sum(axis=1))
    print(*(f"{name} = {value:.3g}" for name, value in constants(point).items()), sep="\n")
    print(f"Mean mAP on {flags.folders[0]}, with the constants")
    print(f"  of the library: {scores(first, 0 * point).mean():.1f}")
    print(f"  above: {scores(first, point).mean():.1f}")
    print(f"  fitted without each source: {np.mean(left_out):.1f}")


if __name__ == "__main__":
    run_command(main)
