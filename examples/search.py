"""``vireid search`` for a watch list: it keeps gallery.npz, and lets in a tenth of strangers."""

import sys

from vireid.cli import run_command
from vireid.commands import run

if __name__ == "__main__":
    run_command(
        lambda: run("search", ["--gallery=gallery.npz", "--false-accepts=0.1", *sys.argv[1:]])
    )
