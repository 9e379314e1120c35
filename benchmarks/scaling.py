"""Time each public feature at a usual size and at ten times that, on generated inputs.

Growth is the second time over the first. A job that compares all pairs needs 100; the others, 10.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import hardware, measure, peak_bytes

from vireid import data, losses, metrics, modules, plots, rerank
from vireid.embedding import Embedder
from vireid.evaluation import score
from vireid.features import FeatureSet, load_features
from vireid.models import ScRL
from vireid.search import Gallery

Jobs = Iterator[tuple[str, Callable[[], object]]]


def people(count: int, seed: int, width: int = 512) -> FeatureSet:
    """``count`` features, ten of each person."""
    identities = np.arange(count) // 10
    centres = np.random.default_rng(0).standard_normal((count // 10, width), np.float32)
    noise = np.random.default_rng(seed).standard_normal((count, width), np.float32)
    modalities = np.resize(["visible", "infrared"], count)
    return FeatureSet(centres[identities] + 2 * noise, identities, np.arange(count) % 4, modalities)


def all_pairs(scale: int, folder: Path) -> Jobs:
    query, gallery = people(400 * scale, 1), people(800 * scale, 2)
    pair, ids = (query.features, gallery.features), (query.identities, gallery.identities)
    cameras = {"query_cameras": query.cameras, "gallery_cameras": gallery.cameras}
    for name, method in rerank.RERANKERS.items():
        yield (
            f"{name}, 400 × 800",
            partial(
                method, *pair, **cameras if name in ("camera_gnn", "gcr", "ca_jaccard") else {}
            ),
        )
    distances = -query.features @ gallery.features.T
    yield "evaluate, 400 × 800", partial(metrics.evaluate, distances, *ids)
    yield "choose_threshold, 400 × 800", partial(metrics.choose_threshold, *pair, *ids)
    yield "plot_distances, 400 × 800", partial(plots.plot_distances, distances, *ids)
    yield "score, 400 × 400", partial(score, gallery)
    yield "PreparedGallery, 800", partial(rerank.PreparedGallery, gallery.features)
    features, labels = (
        torch.randn(64 * scale, 2048, requires_grad=True),
        torch.arange(64 * scale) // 8,
    )
    for loss in (losses.wrt_loss, losses.triplet_loss):
        yield f"{loss.__name__}, 64", lambda loss=loss: loss(features, labels).backward()


def stored_features(scale: int, folder: Path) -> Jobs:
    items, gallery, file = people(10_000 * scale, 1), Gallery(), folder / "features.npz"
    yield "FeatureSet.save, 10,000", partial(items.save, file)
    yield "load_features, 10,000", partial(load_features, file)
    yield "Gallery.load, 10,000", partial(Gallery.load, file)
    gallery.add(items)
    yield "Gallery.search, 1 in 10,000", partial(gallery.search, items[:1])
    yield "Gallery.search, 100 in 10,000", partial(gallery.search, items[:100])


def pictures(scale: int, folder: Path) -> Jobs:
    dataset = data.synthetic_dataset(
        folder / "data", train_identities=40 * scale, test_identities=1
    )
    records, table = dataset.train, folder / "people.csv"
    rows = [f"{record.paths[0]},{record.identity},{record.modality}\n" for record in records]
    table.write_text("".join(["path,identity,modality\n", *rows]))
    yield (
        "read_folder, 640",
        partial(data.read_folder, folder / "data/images", folder / "data/shapes"),
    )
    yield "read_csv, 640", partial(data.read_csv, table)
    yield "check_dataset, 640", partial(data.check_dataset, dataset)
    yield "IdentitySampler.epoch, 640", partial(data.IdentitySampler(records).epoch, 0)
    pixels = torch.randint(256, (16 * scale, 4, 384, 144), dtype=torch.uint8)
    yield "augment, 16", partial(data.augment, *pixels.split(3, dim=1))
    maps = torch.randn(4 * scale, 2048, 24, 9)
    yield "AFE, 4", partial(modules.AFE(2048), maps, maps)
    yield "GeM, 4", partial(modules.GeM(), maps)
    embedder, paths = Embedder(ScRL(2, "resnet18"), (64, 32)), [r.paths[0] for r in records]
    yield (
        "Embedder.embed, 32",
        partial(embedder.embed, paths[: 32 * scale], "visible", progress=False),
    )


def main() -> None:
    print(hardware())
    for module in ("torch", "vireid.rerank"):
        command = [sys.executable, "-c", f"import {module}"]
        print(f"import {module}: {measure(partial(subprocess.run, command, check=True), 3)}")
    line = "{:32}{:>10}{:>10}{:>8}{:>14}"
    print(line.format("feature, usual size", "ms", "ms at 10×", "growth", "MB at 10×"))
    for group in (all_pairs, stored_features, pictures):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            jobs = zip(group(1, Path(first)), group(10, Path(second)), strict=True)
            for (name, small), (_, large) in jobs:
                usual, memory = measure(small, 3).median, peak_bytes(large)
                tenfold = measure(large, 1, warm_ups=0).median
                cells = (f"{1e3 * usual:.1f}", f"{1e3 * tenfold:.0f}", f"{tenfold / usual:.0f}")
                print(line.format(name, *cells, f"{memory / 1e6:.0f}"), flush=True)


if __name__ == "__main__":
    main()
