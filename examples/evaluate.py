"""Score trained models under their dataset's protocol; several get a mean and a spread.

To share the embedding among GPUs, start it with torchrun instead of python.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from vireid.data import READERS, Dataset, synthetic_dataset
from vireid.embedding import Embedder, load_embedder
from vireid.evaluation import Report, save_reports, score, summarize
from vireid.protocols import Protocol
from vireid.rerank import RERANKERS
from vireid.training import TrainingError, join_world

HHCR = ("hhcr", "hhcr_published")
SYSU_FLAGS = ("mode", "shots", "convention")
PROTOCOL_FLAGS = {"sysu": SYSU_FLAGS, "llcm": ("query", "variant")}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="RUN_DIR", help="or exported weights, or an AGW checkpoint")
    add("--json", type=Path, metavar="FILE", help="write the report, with all its settings")
    add("--features", type=Path, metavar="FILE", help="write the test set's features")
    add("--rerank", action="append", choices=RERANKERS, default=[], help="one row for each given")
    add("--rerank-cameras", action="store_true", help="give cameras to those that can use them")
    stages = ["heterogeneous", "homogeneous", "symmetric"]
    add("--without", nargs="+", choices=stages, default=[], help="parts of HHCR to switch off")
    add("--flip", action="store_true", help="average with the mirrored image")
    add("--parts", nargs="+", metavar="BRANCH", help="such as appearance, student or shape")
    add = parser.add_argument_group("dataset (default: the run's)").add_argument
    add("--dataset", choices=[*READERS, "synthetic"])
    add("--root")
    add("--shapes", help="only for --parts shape")
    add("--split", type=int, help="RegDB's split")
    add = parser.add_argument_group("protocol (default: the headline setting)").add_argument
    add("--all", action="store_true", help="SYSU's four settings, or else both directions")
    add("--mode", choices=["all", "indoor"], help="SYSU's gallery cameras")
    add("--shots", type=int, choices=[1, 10], help="SYSU's images per identity and camera")
    add("--convention", choices=["seeded", "official"], help="how SYSU's galleries are drawn")
    add("--query", choices=["infrared", "visible"], help="the modality that searches")
    add("--variant", choices=["original", "deen", "idkl"], help="LLCM's protocol")
    flags = parser.parse_args(arguments)
    if flags.without and not set(flags.rerank) & set(HHCR):
        parser.error("--without needs --rerank hhcr or hhcr_published")
    if flags.shapes and "shape" not in (flags.parts or ()):
        parser.error("--shapes is only for --parts shape; no other branch needs shape maps")
    if flags.features and len(flags.models) > 1:
        parser.error(f"--features takes one model's features, got {len(flags.models)} models")
    for file, suffix in ((flags.json, ".json"), (flags.features, ".npz")):
        if file and file.exists() and file.suffix.lower() != suffix:
            parser.error(f"{file} would be overwritten, and is not a {suffix} file")
    return flags


def read_dataset(
    name: str | None, root: str | None, shapes: str | None, split: int | None
) -> Dataset:
    if split is not None and name != "regdb":
        raise ValueError(f"--split is for regdb, got --dataset {name}")
    if name == "synthetic":
        if root or shapes:
            raise ValueError("the synthetic dataset is generated; for --root, name your --dataset")
        return synthetic_dataset()
    if name is None or root is None:
        raise ValueError(f"expected --dataset and --root, got {name} and {root}")
    return READERS[name](root, shapes, **({} if split is None else {"split": split}))


def dataset_for(embedder: Embedder, flags: argparse.Namespace) -> Dataset:
    """The run's dataset unless the flags name another, and never one that it trained on."""
    recipe = embedder.settings.recipe if embedder.settings else {}
    name = flags.dataset or recipe.get("dataset")
    own = recipe if name == recipe.get("dataset") else {}
    root, shapes, split = (getattr(flags, n) or own.get(n) for n in ("root", "shapes", "split"))
    if name == "regdb" and embedder.settings is None and split is None:
        raise ValueError("this file does not say which RegDB split it trained on: give --split")
    if name == "regdb" and own and split not in (None, trained_split := own["split"] or 1):
        raise ValueError(
            f"the model trained on split {trained_split}, so on split {split}'s people"
        )
    dataset = read_dataset(name, root, shapes if "shape" in embedder.model.parts else None, split)
    trained = set(embedder.settings.identities) if embedder.settings and own else set()
    if leaked := sorted(trained & {record.identity for record in dataset.test}):
        raise ValueError(
            f"the model trained on {len(leaked)} test identities, such as {leaked[0]!r}"
        )
    return dataset


def protocols_for(dataset: Dataset, flags: argparse.Namespace) -> list[Protocol]:
    names = (*SYSU_FLAGS, "query", "variant")
    given = {name: getattr(flags, name) for name in names if getattr(flags, name)}
    if unused := given.keys() - PROTOCOL_FLAGS.get(dataset.name, ("query",)):
        raise ValueError(f"--{unused.pop()} does not apply to {dataset.name}")
    settings: list[dict[str, object]] = [{}]
    if flags.all and dataset.name == "sysu":
        settings = [{"mode": mode, "shots": n} for mode in ("all", "indoor") for n in (1, 10)]
    elif flags.all:
        settings = [{"query": "infrared"}, {"query": "visible"}]
    chosen = [setting for setting in settings if setting | given == given | setting]
    return [dataset.protocol(**setting | given) for setting in chosen]


def score_model(path: str, flags: argparse.Namespace) -> list[Report]:
    """One report per protocol. Each image that any trial uses is embedded once."""
    world = join_world()
    embedder = load_embedder(path, flip=flags.flip, parts=flags.parts)
    dataset = dataset_for(embedder, flags)
    protocols = protocols_for(dataset, flags)
    used = np.unique(np.concatenate([r for p in protocols for r in (p.query, *p.galleries)]))
    used = np.arange(len(dataset.test)) if flags.features else used
    records = [dataset.test[row] for row in used]
    features = embedder.embed_records(records, dataset=dataset.name, sharded=True)
    if flags.features and world.rank == 0:
        features.save(flags.features)

    off = dict.fromkeys(flags.without, False)
    names = dict.fromkeys(flags.rerank)
    rerank = [partial(RERANKERS[name], **off) if name in HHCR else name for name in names]
    reports = []
    for protocol in protocols:
        query, *galleries = (used.searchsorted(r) for r in (protocol.query, *protocol.galleries))
        settings = {**protocol.settings, "parts": embedder.model.parts}
        if embedder.settings and (recipe := embedder.settings.recipe):
            settings |= {"epochs_trained": recipe.get("finished_epochs"), "training": recipe}
        protocol = replace(protocol, query=query, galleries=tuple(galleries), settings=settings)
        options = {"rerank": rerank, "rerank_cameras": flags.rerank_cameras, "device": world.device}
        reports.append(score(features, protocol, **options))
    return reports


def main(arguments: Sequence[str] | None = None) -> list[Report]:
    flags = parse(arguments)
    by_model = [score_model(path, flags) for path in flags.models]
    reports = [report for each in by_model for report in each]
    summaries = [summarize(each) for each in zip(*by_model, strict=True)] if by_model[1:] else []
    if join_world().rank == 0:
        print(*(summaries or reports), sep="\n\n")
        if flags.json:
            save_reports(flags.json, reports, summaries)
    return reports


def run_command(command: Callable[[], object]) -> None:
    """Bad input ends in one line, not a traceback."""
    try:
        command()
    except (ValueError, OSError, ImportError, MemoryError, TrainingError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run_command(main)
