"""The parts of a training loop: the step, the schedule, runs and several processes."""

from vireid._utils import TrainingError
from vireid._utils.distributed import World, gather, join_world
from vireid.training.run import Run
from vireid.training.settings import RunSettings
from vireid.training.start import start_run
from vireid.training.stored import load_trained
from vireid.training.trainer import Trainer, default_rates, rate_factor, worth_compiling

__all__ = [
    "Run",
    "RunSettings",
    "Trainer",
    "TrainingError",
    "World",
    "default_rates",
    "gather",
    "join_world",
    "load_trained",
    "rate_factor",
    "start_run",
    "worth_compiling",
]
