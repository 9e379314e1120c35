"""Score trained models under their dataset's protocol; several get a mean and a spread.

To share the embedding among GPUs, start it with torchrun instead of python.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from vireid.cli import (
    add_dataset_flags,
    add_model_flags,
    add_scoring_flags,
    protocol_options,
    run_command,
)
from vireid.embedding import load_embedder
from vireid.evaluation import Report, save_reports, summarize
from vireid.rerank import RERANKERS
from vireid.scoring import dataset_for, score_model
from vireid.training import join_world

HHCR = ("hhcr", "hhcr_published")
STAGES = ("heterogeneous", "homogeneous", "symmetric")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="RUN_DIR", help="or exported weights, or an AGW checkpoint")
    add("--all", action="store_true", help="SYSU-MM01's four settings, or else both directions")
    add("--features", metavar="FILE", help="write the test set's features")
    add("--flip", action="store_true", default=None, help="average with the mirrored image")
    add = partial(add, nargs="+", action="extend")
    add("--parts", metavar="BRANCH", help="such as appearance, student or shape")
    add("--without", choices=STAGES, default=[], help="parts of HHCR to switch off")
    add_model_flags(parser)
    add_scoring_flags(parser)
    add_dataset_flags(parser, "dataset (default: the run's)")
    flags = parser.parse_args(arguments)
    if flags.without and not set(flags.rerank) & set(HHCR):
        parser.error("--without needs --rerank hhcr or hhcr_published")
    if flags.features and len(flags.models) > 1:
        parser.error(f"--features takes one model's features, got {len(flags.models)} models")
    if flags.features and flags.json and flags.json.resolve() == Path(flags.features).resolve():
        parser.error("--features and --json must be different files")
    return flags


def reports_of(model: str, flags: argparse.Namespace) -> list[Report]:
    names = ("flip", "parts", "same_people", "value_range", "frames")
    how = {name: getattr(flags, name) for name in names}
    embedder = load_embedder(model, flags.builder, **how)
    split = {"split": flags.split, "test_fraction": flags.test_fraction}
    off = dict.fromkeys(flags.without, False)
    changed = {name: partial(RERANKERS[name], **off) for name in HHCR}
    return score_model(
        embedder,
        dataset_for(embedder, flags.dataset, flags.root, flags.shapes, **split),
        every_setting=flags.all,
        rerank=[changed.get(name, name) for name in flags.rerank],
        rerank_cameras=flags.rerank_cameras,
        allow_trained=flags.allow_trained,
        features=flags.features,
        **protocol_options(flags),
    )


def main(arguments: Sequence[str] | None = None) -> list[Report]:
    flags, world = parse(arguments), join_world()
    by_model = [reports_of(model, flags) for model in flags.models]
    reports = [report for each in by_model for report in each]
    summaries = [summarize(each) for each in zip(*by_model, strict=True)] if by_model[1:] else []
    if world.rank == 0:
        print(*(summaries or reports), sep="\n\n")
        if flags.json:
            save_reports(flags.json, reports, summaries)
    return reports


if __name__ == "__main__":
    run_command(main)
