"""Time a gallery of a million items against plain NumPy on the same data, or test its thresholds.

The timings need about 10 GB of memory and 5 GB of disk.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch
from timing import hardware, measure

from vireid.features import FeatureSet, load_features
from vireid.search import Gallery

MODALITIES = np.array(["visible", "infrared"])


def generated(count: int, width: int, first: int = 0) -> FeatureSet:
    rng, rows = np.random.default_rng(first), np.arange(first, first + count)
    features = rng.standard_normal((count, width), np.float32)
    names = np.char.add("person ", (rows // 10).astype(str))
    paths = np.char.add("/pictures/", np.char.add(rows.astype(str), ".jpg"))
    digests = rng.integers(2**64, size=count, dtype=np.uint64)
    return FeatureSet(features, names, None, MODALITIES[rows % 2], paths, digests=digests)


def columns(items: FeatureSet) -> dict[str, np.ndarray]:
    return {
        n: getattr(items, n) for n in ("features", "identities", "modalities", "paths", "digests")
    }


def unit(features: np.ndarray) -> np.ndarray:
    return features / np.sqrt(np.einsum("ij,ij->i", features, features))[:, None]


def compare(
    label: str, ours: Callable[[], object], plain: Callable[[], object], most: float
) -> None:
    mine, theirs = measure(ours, 3), measure(plain, 3)
    print(f"{label}: {mine} against {theirs}: {mine.median / theirs.median:.2f} (at most {most})")


def timings(count: int, width: int, folder: Path) -> None:
    items, gallery = generated(count, width), Gallery()
    compare("add all", lambda: Gallery().add(items), lambda: unit(items.features), 2)
    gallery.add(items)
    items = gallery.to_feature_set()
    arrays = columns(items)

    def plain_save() -> None:
        with (folder / "plain.npz").open("wb") as file:
            np.savez(file, **arrays)
            os.fsync(file.fileno())

    compare("save", lambda: gallery.save(folder / "gallery.npz"), plain_save, 2)
    compare(
        "open",
        lambda: Gallery.load(folder / "gallery.npz"),
        lambda: dict(np.load(folder / "plain.npz")),
        2,
    )

    held, strangers = torch.from_numpy(items.features), generated(200, width, count)
    for label, size in product(("", " with thresholds"), (1, 100)):
        if label and size == 1:
            gallery.calibrate(strangers, 0.05)
        query = strangers[::2][:size]
        rows = torch.from_numpy(unit(query.features))
        ours, plain = lambda q=query: gallery.search(q), lambda q=rows: (q @ held.T).topk(10)
        compare(f"search {size}{label}", ours, plain, 1.2)

    people, new = iter(range(4)), [generated(100, width, count * n) for n in range(2, 7)]

    def plain_remove() -> object:
        kept = items.identities != "person 0"
        return {name: column[kept] for name, column in arrays.items()}

    compare(
        "remove the first person", lambda: gallery.remove(f"person {next(people)}"), plain_remove, 2
    )
    more = columns(new.pop())
    compare(
        "add 100",
        lambda: gallery.add(new.pop()),
        lambda: [np.concatenate([arrays[n], more[n]]) for n in arrays],
        2,
    )


def rates(items: FeatureSet, draws: int = 40) -> None:
    """Enrol a third of the people, calibrate on those and another third, search with the rest."""
    rng, people, found = np.random.default_rng(0), np.unique(items.identities), {}
    for _ in range(draws):
        known, _, unseen = (
            np.isin(items.identities, part) for part in np.array_split(rng.permutation(people), 3)
        )
        for held in (["visible"], ["infrared"], ["visible", "infrared"]):
            gallery, strangers = Gallery(), items[unseen]
            gallery.add(items[known & np.isin(items.modalities, held)])
            gallery.calibrate(items[~unseen], 0.05)
            accepted = np.array(list(map(bool, gallery.search(strangers, 1))))
            for kind in MODALITIES:
                rate = 100 * accepted[strangers.modalities == kind].mean()
                found.setdefault(f"{kind} in {' and '.join(held)}", []).append(rate)
    print(f"Per cent of unseen strangers accepted at a requested 5, with {len(people)} people")
    for label, each in found.items():
        within = np.mean([3 <= rate <= 8 for rate in each])
        print(
            f"  {label}: {np.mean(each):.1f} ± {np.std(each):.1f}, 3 to 8 in {within:.0%} of draws"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--features", help="measure false accepts on this feature file instead")
    flags = parser.parse_args()
    if flags.features:
        return rates(load_features(flags.features))
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        timings(flags.items, flags.width, Path(folder))


if __name__ == "__main__":
    main()
