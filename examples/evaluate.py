"""``vireid evaluate``, as a script. To share the embedding among GPUs, start it with torchrun."""

from functools import partial

from vireid.cli import run_command
from vireid.commands import run

main = partial(run, "evaluate")

if __name__ == "__main__":
    run_command(main)
