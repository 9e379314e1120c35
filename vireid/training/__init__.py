"""Training with a recipe, and its parts: the step, the schedule, runs and several processes."""

from vireid._utils import TrainingError
from vireid._utils.distributed import World, gather, join_world
from vireid.training.fit import fit
from vireid.training.recipe import RECIPES, Recipe
from vireid.training.run import Run
from vireid.training.settings import RunSettings
from vireid.training.start import start_run
from vireid.training.stored import load_trained
from vireid.training.trainer import Trainer, rate_factor, worth_compiling

__all__ = [
    "RECIPES",
    "Recipe",
    "Run",
    "RunSettings",
    "Trainer",
    "TrainingError",
    "World",
    "fit",
    "gather",
    "join_world",
    "load_trained",
    "rate_factor",
    "start_run",
    "worth_compiling",
]
