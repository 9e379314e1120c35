"""The ``vireid`` command. Each command imports torch itself, so that ``--help`` answers at once."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from vireid import __version__
from vireid.cli import run_command
from vireid.commands.pictures import check, embed, search, shapes
from vireid.commands.results import score, table
from vireid.commands.runs import evaluate, export, train

__all__ = ["main", "run"]

_COMMANDS: Any = (train, evaluate, embed, search, export, shapes, check, score, table)
COMMANDS = {function.__name__: function for function in _COMMANDS}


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
    function = COMMANDS[command]
    return function(_Parser(prog=f"vireid {command}", description=function.__doc__), arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Bad input ends in one line on stderr.

    >>> main(["table", "absent.json"])
    Traceback (most recent call last):
    SystemExit: 2
    """
    parser = _Parser(prog="vireid", description="Visible-infrared person re-identification.")
    parser.add_argument("--version", action="version", version=f"vireid {__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, function in COMMANDS.items():
        commands.add_parser(name, help=function.__doc__, add_help=False)
    chosen, rest = parser.parse_known_args(arguments)
    result = run_command(lambda: run(chosen.command, rest), parser.error)
    return result if isinstance(result, int) else 0
