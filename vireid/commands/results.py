"""The commands that need no model: scoring stored features, and tabling reports."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from vireid import cli
from vireid._utils.benchmarks import BENCHMARKS


def score(parser: ArgumentParser, arguments: Any) -> None:
    """Score a feature file, in per cent."""
    add = parser.add_argument
    add("file", type=Path, help="a feature file (.npz), or a .mat file in a common layout")
    add("--dataset", choices=BENCHMARKS, help="whose protocol to use, if the file names none")
    add("--test-ids", type=Path, metavar="FILE", help="keep only the identities in this list")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    cli.add_scoring_flags(parser)
    flags = parser.parse_args(arguments)
    from vireid import evaluation
    from vireid._utils.distributed import default_device
    from vireid.features import load_features

    if flags.device == "cuda" != default_device().type:
        raise ValueError("--device cuda was asked for, but torch finds no GPU")
    options = cli.protocol_options(flags)
    features = load_features(flags.file, test_ids=flags.test_ids)
    protocol = evaluation.choose_protocol(features, dataset=flags.dataset, **options)
    how = cli.picked(flags, "rerank", "rerank_cameras", "allow_trained")
    report = evaluation.score(features, protocol, device=flags.device or default_device(), **how)
    print(report)
    if report.settings["dataset"] is None and flags.rule is None:
        print("The file names no dataset. For SYSU-MM01's or LLCM's rule, add --dataset.")
    if flags.json:
        report.save(flags.json)


def table(parser: ArgumentParser, arguments: Any) -> None:
    """Print reports as one table, with mean and deviation."""
    add = parser.add_argument
    meaning = "reports, such as 'ScRL=runs/scrl*/report.json'; those of one name are averaged"
    add("files", nargs="+", metavar="[NAME=]FILE", help=meaning)
    add("--format", choices=["markdown", "latex", "csv"], default="markdown")
    add("--columns", nargs="+", action="extend", metavar="NAME", help="default: Rank-1 mAP")
    add("--decimals", type=int, metavar="N", help="digits after the point (default: 1)")
    flags = parser.parse_args(arguments)
    from vireid.evaluation.table import matching_files, results_table

    named: dict[str, list[str]] = {}
    for argument in flags.files:
        # Names and paths may both hold "=", so the files that exist decide where the name ends.
        ends = [at for at, letter in enumerate(argument) if letter == "="]
        splits = [("", argument), *((argument[:at], argument[at + 1 :]) for at in ends)]
        name, pattern = next((one for one in splits if matching_files(one[1])), splits[-1])
        named.setdefault(name, []).append(pattern)
    if "" in named and len(named) > 1:
        raise ValueError(f"expected NAME=FILE for every file or for none, got {named[''][0]}")
    results = results_table(named, **cli.picked(flags, "columns", "decimals"))
    print(getattr(results, f"to_{flags.format}")(), end="")
