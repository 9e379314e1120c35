"""The ``vireid`` command. Each command imports torch itself, so that ``--help`` answers at once."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from vireid import __version__
from vireid.cli import run_command
from vireid.commands import pictures, results, runs

__all__ = ["main", "run"]

COMMANDS = {
    "train": (runs.train_flags, runs.train),
    "evaluate": (runs.evaluate_flags, runs.evaluate),
    "embed": (pictures.embed_flags, pictures.embed),
    "search": (pictures.search_flags, pictures.search),
    "export": (runs.export_flags, runs.export),
    "shapes": (pictures.shapes_flags, pictures.shapes),
    "check": (pictures.check_flags, pictures.check),
    "score": (results.score_flags, results.score),
    "table": (results.table_flags, results.table),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def run(command: str, arguments: Sequence[str] | None = None) -> Any:
    """Run one command, by default with this process's arguments, and let its errors pass.

    ``train`` returns its report, and ``evaluate`` a list of them.

    >>> run("table", ["absent.json"])
    Traceback (most recent call last):
    FileNotFoundError: expected a report's file, found none at absent.json
    """
    add_flags, function = COMMANDS[command]
    add_flags(parser := _Parser(prog=f"vireid {command}", description=function.__doc__))
    return function(parser.parse_args(arguments))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Bad input ends in one line on stderr.

    >>> main(["table", "absent.json"])
    Traceback (most recent call last):
    SystemExit: 2
    """
    parser = _Parser(prog="vireid", description="Visible-infrared person re-identification.")
    parser.add_argument("--version", action="version", version=f"vireid {__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, (_, function) in COMMANDS.items():
        commands.add_parser(name, help=function.__doc__, add_help=False)
    chosen, rest = parser.parse_known_args(arguments)
    result = run_command(lambda: run(chosen.command, rest), parser.error)
    return result if isinstance(result, int) else 0
