"""Train one model for each of RegDB's splits; print the mean and spread in both directions.

Any other flag goes to train.py. Run the command again to go on after an interruption.
"""

import argparse
from collections.abc import Sequence

import evaluate
import train


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", required=True, help="gets one run per split, and report.json")
    parser.add_argument("--splits", type=int, nargs="+", default=range(1, 11))
    parser.add_argument("--rerank", action="append", choices=evaluate.RERANKERS, default=[])
    flags, training = parser.parse_known_args(arguments)
    if any(flag.split("=")[0] == "--split" for flag in training):
        parser.error("name the splits with --splits")

    runs = {split: f"{flags.output}/split{split}" for split in flags.splits}
    for split, run in runs.items():
        train.main(["--dataset=regdb", *training, f"--split={split}", "--output", run, "--resume"])
    rerank = [f"--rerank={name}" for name in flags.rerank]
    evaluate.main([*runs.values(), "--all", *rerank, "--json", f"{flags.output}/report.json"])


if __name__ == "__main__":
    evaluate.run_command(main)
