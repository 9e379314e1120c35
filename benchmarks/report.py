"""Test and time vireid on this machine, and write a file to attach to a bug report.

Run: python benchmarks/report.py [ROW ...] [--small] [--output FILE] [--minutes N]

It runs the CUDA tests, compares fast results with plain ones, and times the main jobs. The data is
generated, and nothing is downloaded. The file holds no user name, host name or home folder. The
exit status is 1 if a row failed or ran out of time.
"""

import argparse
import getpass
import io
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path

# The functions of report_rows.py, each with the most that it may take of the time allowed.
ROWS = {
    "versions": 0.2,
    "agreement": 0.2,
    "tests": 0.35,
    "reranking": 0.2,
    "large_reranking": 0.3,
    "scoring": 0.1,
    "embedding": 0.25,
    "loading": 0.2,
    "evaluation": 0.2,
    "training": 0.6,
}


class Relay(io.TextIOBase):
    """Sends what a row prints at once, so that it outlives a crash."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    def write(self, text: str) -> int:
        self.pipe.send(text)
        return len(text)


def run_row(name: str, folder: Path) -> None:
    import report_rows  # Only the worker loads torch, so a broken install is reported too.

    getattr(report_rows, name)(folder)


def serve(pipe: Connection, run: Callable[[str, Path], None], folder: Path) -> None:
    tempfile.tempdir = str(folder)  # What a stopped row leaves behind is then removed with it.
    while name := pipe.recv():
        try:
            with redirect_stdout(Relay(pipe)):
                run(name, folder)
        except Exception:
            pipe.send(traceback.format_exc())
            pipe.send(False)
        else:
            pipe.send(True)


class Worker:
    """A process that runs rows. A failure ends it, since a CUDA error spoils all that follows."""

    def __init__(self, run: Callable[[str, Path], None], folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, run, folder))
        self.process.start()
        theirs.close()

    def run(self, name: str, seconds: float) -> tuple[str, str]:
        """How the row ended, and what it printed."""
        deadline, printed = time.monotonic() + seconds, ""
        try:
            self.pipe.send(name)
            while (left := deadline - time.monotonic()) > 0 and self.pipe.poll(left):
                if isinstance(message := self.pipe.recv(), bool):
                    return "ok" if message else "FAILED", printed
                printed += message
        except (EOFError, OSError):
            return "CRASHED", printed
        return "OUT OF TIME", printed

    def close(self) -> None:
        with suppress(OSError):
            self.pipe.send(None)
        self.process.join(3)
        self.process.kill()
        self.process.join()


def anonymous(text: str) -> str:
    """``text`` without the folders and names that would tell whose machine this is."""
    folders = {
        sys.prefix: "<environment>",
        sys.base_prefix: "<python>",
        str(Path(__file__).resolve().parents[1]): "<vireid>",
        tempfile.gettempdir(): "<temporary>",
        str(Path.home()): "<home>",
    }
    names = {platform.node(): "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for secret, mask in sorted((folders | names).items(), key=lambda pair: -len(pair[0])):
        if len(secret) > 1:
            # Windows paths come with either slash, and doubled in a repr.
            pattern = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", secret)))
            text = re.sub(rf"(?<![\w<]){pattern}(?!\w)", mask, text)
    return text


def write_report(
    rows: Mapping[str, float],
    output: Path,
    seconds: float,
    run: Callable[[str, Path], None] = run_row,
) -> bool:
    """Print each row as it ends, and add it to ``output``. Returns whether all went well."""
    deadline, failed, worker = time.monotonic() + seconds, [], None
    with (
        output.open("w", encoding="utf-8") as file,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):

        def say(text: str) -> None:
            for stream in (file, sys.stdout):
                print(anonymous(text), file=stream, flush=True)

        try:
            for name, share in rows.items():
                start, status, printed = time.monotonic(), "OUT OF TIME", ""
                if start < deadline:
                    worker = worker or Worker(run, Path(folder))
                    status, printed = worker.run(name, min(share * seconds, deadline - start))
                say(f"== {name}: {status} ({time.monotonic() - start:.0f} s)\n{printed}")
                if status != "ok":
                    failed.append(name)
                    worker = worker and worker.close()
        finally:
            if worker:
                worker.close()
        say(f"Did not pass: {', '.join(failed)}" if failed else "Every row passed.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    add("--small", action="store_true", help="only try the rows: tiny sizes, on the CPU")
    add("--output", type=Path, default=Path("vireid-report.txt"), metavar="FILE")
    add("--minutes", type=float, default=7.75, metavar="N", help="stop after this long")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(ROWS)}")
    if not flags.minutes > 0:
        parser.error(f"--minutes must be positive, got {flags.minutes}")
    if flags.output.is_dir() or not flags.output.parent.is_dir():
        parser.error(f"--output must be a file in a folder that exists, got {flags.output}")
    if flags.small:
        os.environ.update(VIREID_SMALL_BENCHMARKS="1", CUDA_VISIBLE_DEVICES="-1")
    sys.stdout.reconfigure(errors="replace")  # Not every Windows code page has "×".
    rows = dict.fromkeys(["versions", *flags.rows], 1.0) if flags.rows else ROWS
    passed = write_report(rows, flags.output, 60 * flags.minutes)
    print(f"Wrote {flags.output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
