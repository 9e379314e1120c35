"""``vireid train``, as a script. For several GPUs or machines, start it with torchrun."""

from functools import partial

from vireid.cli import run_command
from vireid.commands import run

main = partial(run, "train")

if __name__ == "__main__":
    run_command(main)
