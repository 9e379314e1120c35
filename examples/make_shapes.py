"""``vireid shapes``, as a script."""

from vireid.cli import run_command
from vireid.commands import run

if __name__ == "__main__":
    run_command(lambda: run("shapes"))
