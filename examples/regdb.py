"""Train one model for each of RegDB's splits; print the mean and spread in both directions.

Any other flag goes to the training script. Run the command again to go on after an interruption.
"""

import argparse
import runpy
from collections.abc import Sequence
from pathlib import Path

from vireid.cli import add_builder_flag, run_command
from vireid.embedding import load_embedder
from vireid.evaluation import save_reports, summarize
from vireid.rerank import RERANKERS
from vireid.scoring import dataset_for, score_model
from vireid.training import join_world


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--root", required=True)
    add("--output", required=True, help="gets one run per split, and report.json")
    add("--splits", type=int, nargs="+", action="extend", help="default: all ten")
    add("--rerank", action="append", choices=RERANKERS, default=[])
    add("--script", default=Path(__file__).with_name("train.py"), help="the training script")
    flags, training = parser.parse_known_args(arguments)
    if any(flag.split("=")[0] == "--split" for flag in training):
        parser.error("name the splits with --splits")

    add_builder_flag(own := argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    builder = own.parse_known_args(training)[0].builder

    train, by_split = runpy.run_path(str(flags.script))["main"], []
    for split in dict.fromkeys(flags.splits or range(1, 11)):
        run, data = f"{flags.output}/split{split}", ["--root", flags.root, f"--split={split}"]
        train(["--dataset=regdb", *data, *training, "--output", run, "--resume"])
        embedder = load_embedder(run, builder)
        dataset = dataset_for(embedder, root=flags.root)
        by_split.append(score_model(embedder, dataset, every_setting=True, rerank=flags.rerank))
    summaries = [summarize(each) for each in zip(*by_split, strict=True)]
    if join_world().rank == 0:
        print(*summaries, sep="\n\n")
        reports = [report for each in by_split for report in each]
        save_reports(f"{flags.output}/report.json", reports, summaries, replace=False)


if __name__ == "__main__":
    run_command(main)
