"""The flags and error handling that the ``vireid`` command and your own scripts can share."""

import runpy
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vireid._utils import TrainingError
from vireid._utils.benchmarks import BENCHMARKS, OPTIONS, RULES

__all__ = [
    "add_builder_flag",
    "add_dataset_flags",
    "add_model_flags",
    "add_scoring_flags",
    "protocol_options",
    "run_command",
]

VALUE_RANGE: dict[str, Any] = {
    "type": float,
    "nargs": 2,
    "metavar": ("LOW", "HIGH"),
    "help": "black and white in deep thermal pictures (default: each picture's own range)",
}


def add_builder_flag(parser: ArgumentParser) -> None:
    """Add ``--builder FILE[:NAME]``, which runs a Python file and takes its function ``build``.

    >>> import argparse, pathlib
    >>> _ = pathlib.Path("mine.py").write_text("def small(classes): return 2 * classes")
    >>> add_builder_flag(parser := argparse.ArgumentParser())
    >>> parser.parse_args(["--builder", "mine.py:small"]).builder(3)
    6
    """
    meaning = "for a model of your own: a Python file with build(num_classes), or with NAME"
    parser.add_argument("--builder", type=_builder, metavar="FILE[:NAME]", help=meaning)


def add_model_flags(parser: ArgumentParser) -> None:
    """Add ``--builder``, ``--value-range``, ``--frames``, ``--same-people`` and ``--new-people``.

    >>> import argparse
    >>> add_model_flags(parser := argparse.ArgumentParser())
    >>> parser.parse_args(["--new-people"]).same_people
    False
    """
    add_builder_flag(parser)
    parser.add_argument("--value-range", **VALUE_RANGE)
    parser.add_argument("--frames", type=int, metavar="N", help="of each tracklet (default: 6)")
    add = partial(parser.add_mutually_exclusive_group().add_argument, dest="same_people")
    add("--same-people", action="store_const", const=True, help="a copy of the training pictures")
    add("--new-people", action="store_const", const=False, help="others, whatever their names")


def add_dataset_flags(parser: ArgumentParser, title: str = "dataset") -> None:
    """Add a flag for each argument of :func:`~vireid.data.read_dataset`; each defaults to None.

    >>> import argparse
    >>> add_dataset_flags(parser := argparse.ArgumentParser())
    >>> parser.parse_args(["--dataset", "folder", "--test-fraction", "0.5"]).test_fraction
    0.5
    """
    add = parser.add_argument_group(title).add_argument
    add("--dataset", choices=[*BENCHMARKS, "synthetic"])
    add("--root", metavar="DIR", help="the dataset's folder, or for 'folder' a CSV file")
    add("--shapes", metavar="DIR", help="the folder of shape maps")
    add("--split", type=int, help="RegDB's split, from 1 to 10")
    add("--test-fraction", type=float, help="the share of a folder's people to test, from 0 to 1")


def add_scoring_flags(parser: ArgumentParser) -> None:
    """Add ``--rerank``, ``--rerank-cameras``, ``--allow-trained``, ``--json`` and the protocol's.

    ``--json`` refuses an existing file that is not a report.

    >>> import argparse
    >>> add_scoring_flags(parser := argparse.ArgumentParser())
    >>> parser.parse_args(["--rerank", "hhcr", "--rerank", "gnn"]).rerank
    ['hhcr', 'gnn']
    """
    add = parser.add_argument
    meaning = "also score this re-ranker, such as hhcr (ours) or hhcr_published; may be repeated"
    add("--rerank", action="append", default=[], metavar="NAME", help=meaning)
    add("--rerank-cameras", action="store_true", help="give cameras to those that can use them")
    add("--allow-trained", action="store_true", help="score trained people too, and say so")
    add("--json", type=_report_file, metavar="FILE", help="write the report, scores as fractions")
    add = parser.add_argument_group("protocol (default: the dataset's main one)").add_argument
    for name, (values, meaning) in OPTIONS.items():
        add(f"--{name}", type=type(values[0]), choices=values, help=meaning)
    add("--permutations", metavar="FILE", help="SYSU-MM01's rand_perm_cam.mat")
    add("--rule", choices=RULES, help="which items to exclude and count")
    add("--ignore-cameras", action="store_true", help="exclude no gallery item")


def protocol_options(flags: Namespace) -> dict[str, Any]:
    """The protocol flags given, as keywords of :func:`~vireid.evaluation.choose_protocol`.

    >>> import argparse
    >>> add_scoring_flags(parser := argparse.ArgumentParser())
    >>> protocol_options(parser.parse_args(["--mode", "indoor"]))
    {'mode': 'indoor'}
    """
    given = {name: getattr(flags, name) for name in (*OPTIONS, "permutations", "rule")}
    options = {name: value for name, value in given.items() if value is not None}
    is_official = flags.convention == "official" or flags.shots == 10
    if flags.permutations and not (is_official or getattr(flags, "all", False)):
        raise ValueError("--permutations is only for --convention official or --shots 10")
    return options | ({"use_cameras": False} if flags.ignore_cameras else {})


def run_command(command: Callable[[], object]) -> None:
    """Call a script's ``main``. Bad input, or a run that fails, ends in one line on stderr.

    >>> run_command(lambda: int("ten"))
    Traceback (most recent call last):
    SystemExit: error: invalid literal for int() with base 10: 'ten'
    """
    try:
        command()
    except (ValueError, OSError, ImportError, MemoryError, TrainingError) as error:
        sys.exit(f"error: {error}")


def _builder(text: str) -> Callable[..., Any]:
    file, _, name = (text, "", "build") if Path(text).is_file() else text.rpartition(":")
    if not Path(file).is_file():
        raise ArgumentTypeError(f"expected a Python file, found none at {file or text}")
    sys.path.append(str(Path(file).absolute().parent))  # As Python does, so it finds its modules.
    if not callable(function := runpy.run_path(file).get(name)):
        raise ArgumentTypeError(f"{file} defines no function {name}")
    return function


def _report_file(name: str) -> Path:
    from vireid.evaluation import load_reports

    path = Path(name)
    try:
        if path.is_dir():
            raise IsADirectoryError
        if path.exists() and path.stat().st_size:
            load_reports(path)
    except (ValueError, OSError):
        raise ArgumentTypeError(f"would overwrite {path}, which is no report") from None
    return path
