"""The command line: ``python -m vireid score`` and ``python -m vireid check``."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

PROTOCOL_FLAGS = ("query", "variant", "mode", "shots", "convention", "permutations")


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
    parser = _Parser(prog="python -m vireid", description="Visible-infrared re-identification.")
    commands = parser.add_subparsers(required=True, metavar="{score,check}")

    score = commands.add_parser("score", help="score a feature file, in per cent")
    score.set_defaults(run=_score)
    add = score.add_argument
    add("file", type=Path, help="a feature file (.npz), or a .mat file in a common layout")
    add(
        "--rerank",
        action="append",
        metavar="NAME",
        help="also score this re-ranker, such as hhcr (ours) or hhcr_published (the paper's); "
        "repeat it for several",
    )
    add("--rerank-cameras", action="store_true", help="give cameras to those that can use them")
    add("--json", type=Path, metavar="FILE", help="write the report, with scores as fractions")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add = score.add_argument_group("protocol (default: that of the file's dataset)").add_argument
    add("--dataset", choices=["sysu", "llcm", "regdb", "vcm"], help="if the file names none")
    add("--rule", choices=["standard", "sysu", "llcm"], help="which items to exclude and count")
    add("--ignore-cameras", action="store_true", help="exclude no gallery item")
    add("--query", choices=["infrared", "visible"], help="the modality that searches")
    add("--test-ids", type=Path, metavar="FILE", help="keep only the identities in this list")
    add("--variant", choices=["original", "deen", "idkl"], help="LLCM's protocol")
    add("--mode", choices=["all", "indoor"], help="SYSU's gallery cameras")
    add("--shots", type=int, choices=[1, 10], help="SYSU's images per identity and camera")
    add("--convention", choices=["seeded", "official"], help="how SYSU's galleries are drawn")
    add("--permutations", type=Path, metavar="FILE", help="SYSU's rand_perm_cam.mat")

    check = commands.add_parser("check", help="check a dataset's counts, images and shape maps")
    check.set_defaults(run=_check)
    add = check.add_argument
    add("--dataset", required=True, metavar="NAME", help="sysu, regdb, llcm, vcm or folder")
    add("--root", required=True, type=Path, metavar="DIR", help="the images, or a CSV file")
    add("--shapes", type=Path, metavar="DIR", help="the shape maps")
    return parser


def _score(flags: argparse.Namespace) -> int:
    import torch

    from vireid._distributed import default_device
    from vireid.evaluation import choose_protocol, score
    from vireid.features import load_features

    if flags.json and flags.json.exists() and flags.json.suffix.lower() != ".json":
        raise ValueError(f"--json would overwrite {flags.json}, which is not a .json file")
    if flags.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was asked for, but torch finds no GPU")
    features = load_features(flags.file, test_ids=flags.test_ids)
    options = {name: value for name in PROTOCOL_FLAGS if (value := getattr(flags, name))}
    protocol = choose_protocol(features, dataset=flags.dataset, rule=flags.rule, **options)
    if flags.permutations and protocol.settings["convention"] != "official":
        raise ValueError("--permutations is only for --convention official or --shots 10")
    if flags.ignore_cameras:
        protocol = replace(protocol, use_cameras=False)
    report = score(
        features,
        protocol,
        rerank=flags.rerank,
        rerank_cameras=flags.rerank_cameras,
        device=flags.device or default_device(),
    )
    print(report)
    if report.settings["dataset"] is None and flags.rule is None:
        print("The file names no dataset. For SYSU-MM01's or LLCM's rule, add --dataset.")
    if flags.json:
        report.save(flags.json)
    return 0


def _check(flags: argparse.Namespace) -> int:
    from importlib.util import find_spec

    from vireid._checks import check_choice
    from vireid.data import READERS, MissingFilesError, check_dataset

    check_choice("--dataset", flags.dataset, READERS)
    try:
        dataset = READERS[flags.dataset](flags.root, flags.shapes)
    except MissingFilesError as error:
        dataset = error.dataset  # the report names every missing file, beside the other faults
    report = check_dataset(dataset, progress=sys.stderr.isatty() and find_spec("tqdm") is not None)
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
