"""The command line: ``vireid score``, ``table`` and ``check``."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from vireid import __version__
from vireid._utils.benchmarks import BENCHMARKS
from vireid.cli import VALUE_RANGE, add_dataset_flags, add_scoring_flags, protocol_options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Bad input ends in one line on stderr."""
    parser = _parser()
    flags = parser.parse_args(arguments)
    try:
        return flags.run(flags)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        parser.error(str(error) or type(error).__name__)


def _parser() -> argparse.ArgumentParser:
    # The commands import torch themselves, so that --help answers at once.
    parser = _Parser(prog="vireid", description="Visible-infrared person re-identification.")
    parser.add_argument("--version", action="version", version=f"vireid {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{score,table,check}")

    score = commands.add_parser("score", help="score a feature file, in per cent")
    score.set_defaults(run=_score)
    add = score.add_argument
    add("file", type=Path, help="a feature file (.npz), or a .mat file in a common layout")
    add("--dataset", choices=BENCHMARKS, help="whose protocol to use, if the file names none")
    add("--test-ids", type=Path, metavar="FILE", help="keep only the identities in this list")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add_scoring_flags(score)

    table = commands.add_parser("table", help="print reports as one table, with mean and deviation")
    table.set_defaults(run=_table)
    add = table.add_argument
    meaning = "reports, such as 'ScRL=runs/scrl*/report.json'; those of one name are averaged"
    add("files", nargs="+", metavar="[NAME=]FILE", help=meaning)
    add("--format", choices=["markdown", "latex", "csv"], default="markdown")
    add("--columns", nargs="+", action="extend", metavar="NAME", help="default: Rank-1 mAP")
    add("--decimals", type=int, metavar="N", help="digits after the point (default: 1)")
    add("--baseline", metavar="NAME", help="add the gains over this method, with 95%% intervals")
    add("--label", help="the table's label in LaTeX")
    add("--no-bold", dest="bold", action="store_false", help="do not set the best scores in bold")
    add("--no-notes", dest="notes", action="store_false", help="keep only warnings below it")

    check = commands.add_parser("check", help="check a dataset's counts, images and shape maps")
    check.set_defaults(run=_check)
    add_dataset_flags(check)
    check.add_argument("--value-range", **VALUE_RANGE)
    return parser


def _score(flags: argparse.Namespace) -> int:
    import torch

    from vireid._utils.distributed import default_device
    from vireid.evaluation import choose_protocol, score
    from vireid.features import load_features

    if flags.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was asked for, but torch finds no GPU")
    features = load_features(flags.file, test_ids=flags.test_ids)
    protocol = choose_protocol(features, dataset=flags.dataset, **protocol_options(flags))
    report = score(
        features,
        protocol,
        rerank=flags.rerank,
        rerank_cameras=flags.rerank_cameras,
        allow_trained=flags.allow_trained,
        device=flags.device or default_device(),
    )
    print(report)
    if report.settings["dataset"] is None and flags.rule is None:
        print("The file names no dataset. For SYSU-MM01's or LLCM's rule, add --dataset.")
    if flags.json:
        report.save(flags.json)
    return 0


def _table(flags: argparse.Namespace) -> int:
    from vireid.evaluation import results_table
    from vireid.evaluation.table import matching_files

    named: dict[str, list[str]] = {}
    for argument in flags.files:
        # Names and paths may both hold "=", so the files that exist decide where the name ends.
        ends = [at for at, letter in enumerate(argument) if letter == "="]
        splits = [("", argument), *((argument[:at], argument[at + 1 :]) for at in ends)]
        name, pattern = next((one for one in splits if matching_files(one[1])), splits[-1])
        named.setdefault(name, []).append(pattern)
    if "" in named and len(named) > 1:
        raise ValueError(f"expected NAME=FILE for every file or for none, got {named[''][0]}")
    given = ("columns", "decimals", "baseline", "label", "bold", "notes")
    options = {name: value for name in given if (value := getattr(flags, name)) is not None}
    table = results_table(named, **options)
    print(getattr(table, f"to_{flags.format}")(), end="")
    return 0


def _check(flags: argparse.Namespace) -> int:
    from vireid.data import MissingFilesError, check_dataset, read_dataset

    try:
        split = {"split": flags.split, "test_fraction": flags.test_fraction}
        dataset = read_dataset(flags.dataset, flags.root, flags.shapes, **split)
    except MissingFilesError as error:
        dataset = error.dataset  # the report names every missing file, beside the other faults
    report = check_dataset(dataset, value_range=flags.value_range, progress=None)
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
